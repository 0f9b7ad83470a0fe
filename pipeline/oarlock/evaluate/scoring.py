"""Scores over shards that equal spaCy's scorer on all the predictions at once."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import srsly
from spacy.language import Language
from spacy.pipeline import EntityLinker
from spacy.tokens import Doc
from spacy.training import Example

from oarlock.corpus.docs import to_doc, to_row
from oarlock.evaluate.counted import Tree, add_into, counted, resolve

_SUMS = {
    *("ner_score", "entity_ruler_score", "tagger_score", "morphologizer_score", "lemmatizer_score"),
    *("senter_score", "spancat_score", "span_finder_score", "attribute_ruler_score"),
}
_CATEGORIES = {"textcat_score", "textcat_multilabel_score"}
TOKENIZER = ""


@dataclass
class Tally:
    """What a shard contributes. It holds only what msgpack can."""

    counts: Tree = field(default_factory=dict)
    pairs: list[Any] = field(default_factory=list)
    """(position, predicted, gold) for the scorers that are not sums, and only what they need."""
    words: int = 0
    seconds: float = 0.0

    def add(self, other: "Tally") -> None:
        add_into(self.counts, other.counts)
        self.pairs += other.pairs
        self.words += other.words
        self.seconds += other.seconds

    def to_bytes(self) -> bytes:
        return srsly.msgpack_dumps(vars(self))

    @classmethod
    def from_bytes(cls, data: bytes) -> "Tally":
        return cls(**srsly.msgpack_loads(data))


class Scoring:
    def __init__(self, nlp: Language, fully_parsed: bool, unscored: Iterable[str] = ()) -> None:
        """`fully_parsed`: every gold token has a head. `unscored`: entity labels to ignore."""
        self._nlp = nlp
        self._unscored = set(unscored)
        self._scorers: dict[str, Callable[[Sequence[Example]], Any]] = {}
        kinds = {}
        for name, part in [(TOKENIZER, nlp.tokenizer), *nlp.pipeline]:
            if hasattr(part, "score") and getattr(part, "scorer", True) is not None:
                self._scorers[name] = part.score
                kinds[name] = _builtin_name(part)
        # spaCy's parser score carries unannotated positions over from one document to the next.
        sums = {*_SUMS, "tokenizer", *(["parser_score"] if fully_parsed else [])}
        self._central = [name for name, kind in kinds.items() if kind not in sums]
        self._cats_only = all(kinds[name] in _CATEGORIES for name in self._central)
        # The entity linker predicts again while it scores.
        self._needs_tensor = any(isinstance(pipe, EntityLinker) for _, pipe in nlp.pipeline)

    def tally(self, examples: Sequence[Example], positions: Iterable[Any], seconds: float) -> Tally:
        """`positions` sort the examples into the order of the corpus."""
        for example in examples if self._unscored else ():
            kept = [ent for ent in example.x.ents if ent.label_ not in self._unscored]
            example.x.set_ents(kept)
        tally = Tally(words=sum(len(example.x) for example in examples), seconds=seconds)
        for name, score in self._scorers.items():
            if name not in self._central:
                tally.counts[name] = counted(score, examples)
        if self._central:
            placed = zip(positions, examples, strict=True)
            tally.pairs = [
                (position, self._pack(eg.x), self._pack(eg.y)) for position, eg in placed
            ]
        return tally

    def scores(self, total: Tally) -> dict[str, Any]:
        pairs = sorted(total.pairs, key=lambda pair: pair[0])
        examples = [Example(self._unpack(x), self._unpack(y)) for _, x, y in pairs]
        scores: dict[str, Any] = {}
        for name, score in self._scorers.items():
            central = name in self._central
            scores.update(
                _plain(score(examples)) if central else resolve(total.counts.get(name, {}))
            )
        scores["speed"] = total.words / max(total.seconds, 1e-9)
        return scores

    def _pack(self, doc: Doc) -> dict[str, Any]:
        if self._cats_only:
            return dict(doc.cats)
        return {**to_row(doc), "tensor": doc.tensor if self._needs_tensor else None}

    def _unpack(self, packed: dict[str, Any]) -> Doc:
        if not self._cats_only:
            doc = to_doc(self._nlp.vocab, packed)
            doc.tensor = doc.tensor if packed["tensor"] is None else packed["tensor"]
            return doc
        doc = Doc(self._nlp.vocab)
        doc.cats = packed
        return doc


def _builtin_name(part: Any) -> str | None:
    """The name of a part's scoring function, if both it and the part are spaCy's own."""
    if not type(part).__module__.startswith("spacy."):
        return None
    if not hasattr(part, "scorer"):
        return "tokenizer" if type(part).__name__.endswith("Tokenizer") else None
    if getattr(part.scorer, "__module__", "").startswith("spacy.pipeline."):
        return getattr(part.scorer, "__name__", None)
    return None


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items()}
    return value.item() if isinstance(value, numpy.generic) else value
