"""What of the test data a model has met in training, which would flatter its scores."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy

from oarlock import log
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.marks import marks_of, phrase_hash, span_marks
from oarlock.corpus.passages import find_seen
from oarlock.corpus.schema import SPANS_KEY

if TYPE_CHECKING:
    from spacy.training import Example


@dataclass(frozen=True, eq=False)
class TrainOverlap:
    """What the training data has in common with the test data."""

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

    def recalled(self, examples: Iterable["Example"]) -> Counter[tuple[bool, bool]]:
        """Count gold mentions by whether they were seen in training, and whether found."""
        if not len(self.mentions):
            return Counter()
        hashes = []
        is_found = []
        for example in examples:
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
        if not hashes:
            return Counter()
        wanted = numpy.array(hashes, "uint64")
        is_seen = self.mentions.take(self.mentions.searchsorted(wanted), mode="clip") == wanted
        return Counter(zip(is_seen.tolist(), is_found, strict=True))

    def summary(
        self, recalled: Counter[tuple[bool, bool]], scores: dict[str, Any]
    ) -> dict[str, Any]:
        """Return the recall of seen and unseen mentions, and the counts of repeated texts.

        `scores` are the model's scores without the near duplicates.
        """
        mentions = {}
        for name, seen in (("seen", True), ("unseen", False)):
            if gold := recalled[seen, True] + recalled[seen, False]:
                mentions[name] = {"gold": gold, "recall": recalled[seen, True] / gold}
        return {
            "mentions": mentions,
            "copies": self.copies,
            "twins": len(self.near_duplicates),
            "without_twins": scores,
        }
