"""The stage in which the teacher labels the text, and the student's corpus is put together.

read and label, for each partition of the files -> the teacher's corpus -> gold and labelled text
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy
import orjson
import pyarrow as pa
import srsly

from oarlock import log
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.schema import LABELLED_BY, TOKEN_COLUMNS, Row
from oarlock.formats.tools import columns_of
from oarlock.predict.annotate import Annotator, needs_all_workers
from oarlock.preprocess.derived import Everything, concatenated
from oarlock.preprocess.splits import Without
from oarlock.preprocess.stage import make_corpus
from oarlock.preprocess.unlabelled import Passages
from oarlock.recipe.teachers import Lessons
from oarlock.run.data import Corpora, Teacher
from oarlock.run.opening import Run
from oarlock.storage.fingerprint import fingerprint

GOLD_SHARE = 0.25
"""The gold is repeated until it is about this share of a network's training tokens."""
MOST_REPEATS = 10
_COLUMNS = {"pos": ("pos", "morphs"), "deps": ("deps", "heads", "sent_starts")}
"""The columns of the kinds of annotation that have several."""


def label(run: Run, data: Corpora, teacher: Teacher | None) -> Corpora:
    """Return the data with the teacher's labels added. Only new files are labelled."""
    return run.retrying(lambda: _label(run, data, teacher)) if teacher else data


def _label(run: Run, data: Corpora, teacher: Teacher) -> Corpora:
    layout, cluster, text, gold = run.folder.layout, run.cluster, data.unlabelled, teacher.gold
    assert text
    passages = text.reading.conversion
    assert isinstance(passages, Passages)
    labeller = Labeller(teacher.model, teacher.name, teacher.lessons)
    reading = replace(text.reading, conversion=replace(passages, inner=labeller), predicts=True)
    cluster.check_visible(teacher.model.locations, cluster.has_gpus)
    cluster.has_children |= needs_all_workers(teacher.model, text.files, cluster)
    make_corpus(text.files, layout.teacher_labels, reading, cluster)
    labelled = Corpus.open(layout.teacher_labels)

    repeats = 1
    if not teacher.lessons.is_for_solver:  # A solver weighs its rows.
        tokens = labelled.tokens * text.docs / text.corpus.docs
        due = tokens * GOLD_SHARE / (1 - GOLD_SHARE) / gold.tokens
        repeats = min(max(round(due), 1), MOST_REPEATS)
    sources = [*[(gold, _Gold())] * repeats, (labelled, Without(text.left_out))]
    noted = {"teacher": teacher.name, "model": labelled.manifest["model"]}
    name = "Joining the gold and the teacher's labels"
    train = concatenated(sources, layout.corpus("student"), cluster, name, noted)
    often = f", {repeats} times over," if repeats > 1 else ""
    log.info(
        f"The student learns from {log.plural(gold.docs, 'document')} that people have "
        f"labelled{often} and {train.docs - repeats * gold.docs:,} that are model-labelled."
    )
    return replace(data, by_role={**data.by_role, "train": train}, teacher=teacher)


class _Gold(Everything):
    """In a student's corpus, only the teacher's documents have a doubt."""

    def apply(self, table: pa.Table) -> pa.Table:
        doubts = pa.nulls(len(table), pa.float64())
        return table.set_column(table.schema.get_field_index("doubt"), "doubt", doubts)


@dataclass(frozen=True)
class Labeller(Annotator):
    """The conversion of texts to rows with those of a teacher's predictions that are taught."""

    name: str
    lessons: Lessons

    @property
    def digest(self) -> str:
        """A fingerprint of the teacher, and of what it teaches."""
        return fingerprint(super().digest, self.name, self.lessons)

    def finish(self, rows: list[Row]) -> list[Row]:
        """Label the rows, and mark them as a model's work in a way that exports keep."""
        mark = {LABELLED_BY: f"model: {self.name}"}
        labels = self.lessons.labels
        taught = {column for kind in labels for column in _COLUMNS.get(kind, (kind,))}
        untaught = {*TOKEN_COLUMNS, "cats"} - {"words", "spaces"} - taught
        for row in super().finish(rows):
            for column in untaught & row.keys():
                del row[column]
            row["meta"] = orjson.dumps(columns_of(row) | mark).decode()
            row["user_data"] = srsly.msgpack_dumps(mark)
            row["predictions"] = [
                one for one in row["predictions"] if one["label"] in labels.get(one["kind"], ())
            ]
            if "ents" in row:
                known = labels["ents"]
                row["ents"] = [tag if tag and tag[2:] in known else "O" for tag in row["ents"]]
            groups = (self._taught_spans(group) for group in row.get("spans", ()))
            row["spans"] = list(filter(None, groups)) or None
            row["doubt"] = self._settle_categories(row) if "cats" in row else round(row["doubt"], 1)
        return rows

    def _taught_spans(self, group: Row) -> dict[str, Any] | None:
        if (labels := self.lessons.labels.get(f"spans.{group['name']}")) is None:
            return None
        return {"name": group["name"], "spans": [s for s in group["spans"] if s["label"] in labels]}

    def _settle_categories(self, row: Row) -> float:
        """Turn a row's probabilities into decisions, and return the teacher's doubt of those.

        The doubt is coarse, so that a batch's rounding does not change the student.
        """
        cats = [cat for cat in row["cats"] if cat["label"] in self.lessons.labels["cats"]]
        values = numpy.array([cat["value"] for cat in cats])
        if self.lessons.has_one_class:
            applies, doubt = numpy.arange(len(cats)) == values.argmax(), 1 - values.max()
        else:
            applies, doubt = values >= 0.5, numpy.minimum(values, 1 - values).max()
        row["cats"] = [
            {**cat, "value": float(is_on)} for cat, is_on in zip(cats, applies, strict=True)
        ]
        return min(round(float(doubt), 1), 0.9)
