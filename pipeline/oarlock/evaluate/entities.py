"""The counts of spaCy's scorers for tokens and entities, taken from arrays."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import pyarrow as pa

from oarlock.accel.arrays.entities import (
    Entities,
    gold_entities,
    has_all_entities,
    on_predicted_tokens,
)
from oarlock.accel.arrays.tokens import Tokenized
from oarlock.corpus.marks import ENTS
from oarlock.evaluate import calibration
from oarlock.evaluate.ceilings import Reachable
from oarlock.evaluate.counts import SEPARATOR, CountTree, GroupedCounts, Tally
from oarlock.evaluate.scoring import TOKENIZER, Scoring
from oarlock.evaluate.slices import is_counted_in_slices
from oarlock.predict.predictor import Predictor

_MEASURES = {"p": "precision", "r": "recall", "f": "fscore"}


@dataclass(frozen=True)
class Block:
    """Some documents with all that is known of them before they are predicted."""

    tokens: Tokenized
    gold: Entities
    token_counts: dict[str, numpy.ndarray]
    """For each of the tokenizer's scores, a row of counts for each document."""
    reach: Reachable


@dataclass(frozen=True)
class EntityCounter:
    """Predicts and counts the plain documents of blocks, for a pipeline that is only an NER."""

    predictor: Predictor
    scoring: Scoring

    @classmethod
    def of(cls, predictor: Predictor, scoring: Scoring) -> "EntityCounter | None":
        """Return a counter, or None if the pipeline or its scorers need Docs."""
        return (
            cls(predictor, scoring)
            if predictor.array_recognizer and scoring.entity_scorer
            else None
        )

    def prepared(self, table: pa.Table, is_kept: Any = True) -> Block:
        """Return a block of the table's plain documents whose entities are all annotated."""
        assert self.predictor.array_recognizer
        tokenize = self.predictor.array_recognizer.tok2vec.tokenize
        tokens = tokenize(table, has_all_entities(table) & is_kept)
        gold = gold_entities(tokens)
        _, fits = on_predicted_tokens(gold, tokens)
        reach = Counter(("entities", fit) for fit in fits.tolist())
        return Block(tokens, gold, _token_counts(tokens), reach)

    def tally(
        self,
        block: Block,
        grouped: Sequence[tuple[GroupedCounts, numpy.ndarray]] = (),
        with_confidence: bool = False,
    ) -> Tally:
        """Predict a block and return its tally.

        `grouped` has the counts of the whole and of each slicing, with each document's group there.
        """
        tokens, name = block.tokens, self.scoring.entity_scorer
        if not len(tokens.ends):
            return Tally()
        assert self.predictor.array_recognizer and name
        began = time.perf_counter()
        found, probabilities = self.predictor.array_recognizer(tokens.features, tokens.ends)
        tally = Tally(words=len(tokens.features), seconds=time.perf_counter() - began)
        is_scored = numpy.array([label not in self.scoring.unscored for label in found.names])
        found = found.only(is_scored[found.labels])
        by_label = _entity_counts(found, block.gold, tokens)
        all_labels = sum(by_label.values(), numpy.zeros((len(tokens.ends), 3), "int64"))
        own = {f"ents_{letter}": all_labels for letter in _MEASURES}
        tally.counts[TOKENIZER] = _tree(block.token_counts)
        tally.counts[name] = _tree(own)
        tally.counts[name]["ents_per_type"] = {
            label: _tree(dict.fromkeys(_MEASURES, counts)) for label, counts in by_label.items()
        }
        for number, (total, groups) in enumerate(grouped):
            for key, counts in (block.token_counts | own).items():
                if number == 0 or is_counted_in_slices(key):
                    total.count_all(key, _measure_of(key), groups, counts)
            for label, counts in by_label.items() if number == 0 else ():
                total.count_all(f"ents_per_type{SEPARATOR}{label}", "fscore", groups, counts)
        if with_confidence:
            tally.confidence[ENTS] = self._histogram(found, probabilities, block)
        return tally

    def _histogram(self, found: Entities, probabilities: Any, block: Block) -> numpy.ndarray:
        """Count the wrong and right entities of each score, as `calibration.count` does."""
        tokens, listed = block.tokens, probabilities.tolist()
        docs = tokens.ends.searchsorted(found.starts, "right")
        firsts = numpy.maximum(found.starts - 1, numpy.append(0, tokens.ends)[docs])
        stops = numpy.minimum(found.stops + 1, tokens.ends[docs])
        scores = [
            self.predictor.confidence.calibrated(ENTS, math.prod(listed[first:stop]))
            for first, stop in zip(firsts.tolist(), stops.tolist(), strict=True)
        ]
        placed, fits = on_predicted_tokens(block.gold, tokens)
        is_right = _matches(found, placed.only(fits)) >= 0
        return calibration.histogram_of(scores, is_right, len(block.gold.starts))


def _token_counts(tokens: Tokenized) -> dict[str, numpy.ndarray]:
    """Count the tokens of the documents whose text is known."""
    first, last = tokens.overlapping
    is_inside = first == last
    is_same = is_inside & (numpy.diff(tokens.edges) == numpy.diff(tokens.gold_edges)[first])
    sizes, gold_sizes = (numpy.diff(ends, prepend=0) for ends in (tokens.ends, tokens.gold_ends))
    inside, same = (
        numpy.diff(one.cumsum()[tokens.ends - 1], prepend=0) for one in (is_inside, is_same)
    )
    is_known = tokens.table["spaces"].is_valid().to_numpy()[:, None]
    accuracy = numpy.column_stack([inside, sizes - inside, 0 * sizes]) * is_known
    matches = numpy.column_stack([same, sizes - same, gold_sizes - same]) * is_known
    return {"token_acc": accuracy, **{f"token_{letter}": matches for letter in _MEASURES}}


def _entity_counts(found: Entities, gold: Entities, tokens: Tokenized) -> dict[str, numpy.ndarray]:
    """Return each label's true positives, false positives and false negatives in each document.

    As in spaCy, an entity stands for all the gold tokens that it overlaps.
    """
    first, last = tokens.overlapping
    widened = Entities(first[found.starts], last[found.stops - 1] + 1, found.labels, found.names)
    is_found = numpy.zeros(len(gold.starts) + 1, bool)
    is_found[_matches(widened, gold)] = True
    found_docs = tokens.ends.searchsorted(found.starts, "right")
    gold_docs = tokens.gold_ends.searchsorted(gold.starts, "right")
    counts: dict[str, numpy.ndarray] = {}

    def add(entities: Entities, docs: Any, chosen: Any, change: tuple[int, int, int]) -> None:
        for label in numpy.unique(entities.labels[chosen]).tolist():
            in_docs = numpy.bincount(
                docs[chosen & (entities.labels == label)], None, len(tokens.ends)
            )
            name = entities.names[label]
            counts[name] = counts.get(name, 0) + numpy.outer(in_docs, change)

    # Every prediction counts as false, until a gold entity takes one back.
    add(found, found_docs, numpy.ones(len(found_docs), bool), (0, 1, 0))
    add(gold, gold_docs, is_found[:-1], (1, -1, 0))
    add(gold, gold_docs, ~is_found[:-1], (0, 0, 1))
    return counts


def _matches(found: Entities, gold: Entities) -> numpy.ndarray:
    """Return for each found entity the number of the gold one that equals it, or else -1."""
    if not len(gold.starts):
        return numpy.full(len(found.starts), -1)
    as_gold = numpy.array([gold.names.index(n) if n in gold.names else -1 for n in found.names])
    at = numpy.minimum(gold.starts.searchsorted(found.starts), len(gold.starts) - 1)
    is_same = (gold.starts[at] == found.starts) & (gold.stops[at] == found.stops)
    return numpy.where(is_same & (gold.labels[at] == as_gold[found.labels]), at, -1)


def _measure_of(key: str) -> str:
    """Return the measure of a score by the end of its name. The tokens' accuracy is a precision."""
    return _MEASURES.get(key.rpartition("_")[2], "precision")


def _tree(by_document: dict[str, numpy.ndarray]) -> CountTree:
    return {
        key: [_measure_of(key), *rows.sum(axis=0).tolist()] for key, rows in by_document.items()
    }
