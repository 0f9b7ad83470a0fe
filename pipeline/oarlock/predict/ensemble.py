"""Several models that vote. The first is a plain spaCy model, and holds the others in a folder."""

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import srsly

from oarlock.accel import Target
from oarlock.corpus.schema import Row, entities
from oarlock.model.device import Device
from oarlock.model.loading import ModelSpec
from oarlock.predict.confidence import DocScores
from oarlock.predict.predictor import Predictor

if TYPE_CHECKING:
    from spacy.language import Language
    from spacy.tokens import Doc

_BY_TOKEN = ("tags", "pos", "morphs", "lemmas")
_PARSE = ("heads", "deps", "sent_starts")


class Ensemble(Predictor):
    """A predictor that gives what most of its members find. Their share is its confidence."""

    def __init__(self, model: ModelSpec, first: "Language") -> None:
        device = Device.current()
        super().__init__(Target(first), device, is_saved=True)
        others = (replace(model, name=place.url).build() for place in model.members)
        self._members = [
            Predictor(Target(nlp, remembered={}), device, is_saved=True) for nlp in (first, *others)
        ]
        for member in self._members:
            member.accelerate(model.options)
        self.accelerated = self._members[0].accelerated
        self.confidence.fits = {}  # The first member's calibration is not that of the votes.

    def predict_batch(
        self, docs: list["Doc"], doc_scores: list[DocScores] | None = None
    ) -> list["Doc"]:
        """Return the Docs that the members' votes make. `doc_scores` are filled in."""
        from oarlock.corpus.docs import to_doc, to_row

        blanks = list(map(to_row, docs))
        by_member = []
        for member in self._members:
            with member.nlp.memory_zone():
                copies = [to_doc(member.nlp.vocab, row) for row in blanks]
                by_member.append(list(map(to_row, member.predict_batch(copies))))
        predicted = []
        for at, rows in enumerate(zip(*by_member, strict=True)):
            row, shares = voted(rows)
            predicted.append(doc := to_doc(self.nlp.vocab, row))
            if doc_scores:
                for ent in doc.ents:
                    place = ent.start_char, ent.end_char, ent.label_
                    doc_scores[at].probabilities[place] = shares[ent.start, ent.end, ent.label_]
                self.confidence.finish(doc, doc_scores[at])
        return predicted


def voted(rows: tuple[Row, ...]) -> tuple[Row, dict[tuple[int, int, str], float]]:
    """Return what most of some predictions of one text have, and each entity's share of them."""
    row = dict(rows[0])
    for column in _BY_TOKEN:
        if all(column in one for one in rows):
            values = zip(*(one[column] for one in rows), strict=True)
            row[column] = [Counter(ones).most_common(1)[0][0] for ones in values]
    # Votes on single arcs need not make a tree, so the parse that is most like the others is taken.
    for column in _PARSE:
        row.pop(column, None)
    typical = max(rows, key=lambda one: sum(_agreement(one, other) for other in rows))
    row.update({column: typical[column] for column in _PARSE if column in typical})
    shares = _majority([entities(one.get("ents") or []) for one in rows])
    if "ents" in row:
        # Two entities that most members have found cannot overlap, as one member has both.
        row["ents"] = ["O"] * len(row["words"])
        for start, end, label in shares:
            row["ents"][start:end] = [f"B-{label}", *[f"I-{label}"] * (end - start - 1)]
    if "spans" in row:
        groups = zip(*(one["spans"] for one in rows), strict=True)
        row["spans"] = list(map(_voted_group, groups))
    if "cats" in row:
        row["cats"] = [
            {"label": ones[0]["label"], "value": sum(one["value"] for one in ones) / len(ones)}
            for ones in zip(*(one["cats"] for one in rows), strict=True)
        ]
    return row, shares


def _agreement(one: Row, other: Row) -> int:
    columns = (name for name in _PARSE if name in one and name in other)
    return sum(a == b for name in columns for a, b in zip(one[name], other[name], strict=True))


def _majority(found: list[list[Any]]) -> dict[Any, float]:
    """Return each thing that over half of the members have found, with their share."""
    votes = Counter(thing for things in found for thing in set(things))
    return {thing: n / len(found) for thing, n in sorted(votes.items()) if 2 * n > len(found)}


def _voted_group(groups: tuple[Row, ...]) -> Row:
    keys = "start", "end", "label"
    shares = _majority([[tuple(map(one.get, keys)) for one in group["spans"]] for group in groups])
    spans = [dict(zip(keys, place, strict=True)) for place in shares]
    attrs = srsly.msgpack_dumps({"scores": list(shares.values())})
    return {"name": groups[0]["name"], "spans": spans, "attrs": attrs}
