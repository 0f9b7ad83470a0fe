"""What of the test data a model has met in training, which would flatter its scores."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy

from oarlock import log
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.marks import marks_of, phrase_hash, span_marks
from oarlock.corpus.passages import find_seen
from oarlock.corpus.schema import SPANS_KEY, Row
from oarlock.evaluate.counts import GroupedCounts
from oarlock.evaluate.evaluation import Evaluation
from oarlock.evaluate.slices import SLICE_GROUPS, groups_of

if TYPE_CHECKING:
    from spacy.training import Example

MENTIONS = "mentions"


@dataclass(frozen=True, eq=False)
class TrainOverlap:
    """What the training data has in common with the test data. It is a `Slicing` of that."""

    name = "texts"
    values = ("seen", "unseen")

    mentions: numpy.ndarray
    """The sorted hashes of the phrases that are labelled in the training data."""
    near_duplicates: numpy.ndarray
    """Positions of the test documents that have a near duplicate there."""
    copies: int
    """The number of test documents whose very text is there."""

    @classmethod
    def of(cls, test: Corpus, train: Corpus) -> "TrainOverlap":
        """List the training mentions, and find the test documents that training data repeats."""
        mentions = set[int]()
        if train.manifest["annotated"].keys() & {"ents", "spans"}:
            with log.phase("Listing the training mentions", train.docs, "documents") as shown:
                for row in train.rows(["text", "words", "spaces", "ents", "spans"]):
                    marks = span_marks(marks_of(row))
                    mentions.update(
                        phrase_hash(row["text"][mark.start : mark.end]) for mark in marks
                    )
                    shown.done += 1
        copies = test.copies_in(train)
        ordered = numpy.array(sorted(mentions), "uint64")
        return cls(ordered, find_seen(test, train), copies)

    def numbers(self, rows: Iterable[Row], positions: Sequence[int]) -> numpy.ndarray:
        """Return 0 for each document that has a near duplicate in training, and 1 for another."""
        return numpy.isin(positions, self.near_duplicates, invert=True).astype(int)

    def count_mentions(
        self, examples: Iterable["Example"], groups: numpy.ndarray, counts: GroupedCounts
    ) -> None:
        """Count each gold mention as found or missed, in the slice of seen or of unseen ones."""
        if not len(self.mentions):
            return
        hashes, is_found, own_groups = [], [], []
        for example, group in zip(examples, groups.tolist(), strict=True):
            x, y = example.x, example.y
            if x.has_annotation("ENT_IOB"):
                predicted_spans, gold_spans = x.ents, y.ents
            elif SPANS_KEY in x.spans:
                predicted_spans, gold_spans = x.spans[SPANS_KEY], y.spans.get(SPANS_KEY, ())
            else:
                continue
            predicted = {(span.start_char, span.end_char, span.label) for span in predicted_spans}
            for span in gold_spans:
                hashes.append(phrase_hash(span.text))
                is_found.append((span.start_char, span.end_char, span.label) in predicted)
                own_groups.append(group)
        wanted, found = numpy.array(hashes, "uint64"), numpy.array(is_found, int)
        is_new = self.mentions.take(self.mentions.searchsorted(wanted), mode="clip") != wanted
        in_slices = groups_of(is_new, own_groups)
        numpy.add.at(counts.docs, in_slices, 1)
        outcomes = numpy.column_stack([found, 0 * found, 1 - found])
        counts.count_all("recall", "recall", in_slices, outcomes)

    def summary(self, counts: GroupedCounts | None, texts: dict[str, Evaluation]) -> dict[str, Any]:
        """Return the recall of seen and unseen mentions, and the scores without repeated texts."""
        mentions = {}
        for name, part in zip(
            self.values, counts.parts(SLICE_GROUPS) if counts else (), strict=False
        ):
            if recall := part.estimates().get("recall"):
                gold, interval = int(part.docs.sum()), list(recall.interval)
                mentions[name] = {"gold": gold, "recall": recall.value, "interval": interval}
        rest = texts["unseen"].headlines if len(texts) > 1 else {}
        return {
            "mentions": mentions,
            "copies": self.copies,
            "twins": len(self.near_duplicates),
            # Sentence F may be that of runs of documents, which the near duplicates are part of.
            "without_twins": {
                name: one.value for name, one in rest.items() if name not in ("sents_f", "token_f")
            },
        }
