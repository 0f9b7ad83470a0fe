"""What of the test data a model has met in training, which would flatter its scores."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy

from oarlock import log
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.marks import marks_of, phrase_hash, span_marks
from oarlock.corpus.near_duplicates import find_near_duplicates
from oarlock.corpus.schema import SPANS_KEY

if TYPE_CHECKING:
    from spacy.training import Example


@dataclass(frozen=True, eq=False)
class TrainOverlap:
    mentions: numpy.ndarray
    """The sorted hashes of the phrases that are labelled in the training data."""
    near_duplicates: numpy.ndarray
    """Positions of the test documents that have a near duplicate there."""
    copies: int
    """Test documents whose very text is there."""

    @classmethod
    def of(cls, test: Corpus, train: Corpus) -> "TrainOverlap":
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
        return cls(ordered, find_near_duplicates(test, train).positions, copies)

    def recalled(self, examples: Iterable["Example"]) -> Counter[tuple[bool, bool]]:
        """Gold mentions, by whether they were seen in training and whether they were found."""
        hashes, found = [], []
        for example in examples if len(self.mentions) else ():
            has_ents = example.x.has_annotation("ENT_IOB")
            x, y = (
                d.ents if has_ents else d.spans.get(SPANS_KEY, ()) for d in (example.x, example.y)
            )
            predicted = {(span.start_char, span.end_char, span.label) for span in x}
            for span in y if has_ents or SPANS_KEY in example.x.spans else ():
                hashes.append(phrase_hash(span.text))
                found.append((span.start_char, span.end_char, span.label) in predicted)
        wanted = numpy.array(hashes, "uint64")
        seen = (
            self.mentions.take(self.mentions.searchsorted(wanted), mode="clip") == wanted
            if hashes
            else wanted
        )
        return Counter(zip(seen.tolist(), found, strict=True))

    def summary(
        self, recalled: Counter[tuple[bool, bool]], scores: dict[str, Any]
    ) -> dict[str, Any]:
        """`scores` are those without the near duplicates."""
        mentions = {
            name: {"gold": gold, "recall": recalled[seen, True] / gold}
            for name, seen in (("seen", True), ("unseen", False))
            if (gold := recalled[seen, True] + recalled[seen, False])
        }
        twins = {"copies": self.copies, "twins": len(self.near_duplicates), "without_twins": scores}
        return {"mentions": mentions, **twins}
