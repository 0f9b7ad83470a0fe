"""The most recall that a pipeline's tokenizer and span suggester allow, whatever it learns."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from spacy.language import Language
from spacy.tokens import Doc, Span
from thinc.api import NumpyOps

LOW = 0.95
_OF_TOKENS = {"tagger", "morphologizer", "trainable_lemmatizer", "parser", "beam_parser"}
_OF_ENTITIES = {"ner", "beam_ner"}
_OF_SPANS = {"spancat", "spancat_singlelabel"}
_NGRAMS = ("spacy.ngram_suggester.v1", "spacy.ngram_range_suggester.v1")

Reachable = Counter[tuple[str, bool]]
"""For entities, spans and tokens, how many of the gold ones can and cannot be predicted."""


def reach(nlp: Language, pairs: Iterable[tuple[Doc, Doc]]) -> Reachable:
    """Count the gold annotations that the pipeline can and cannot predict.

    Each pair is a Doc as the tokenizer has made it, and its gold.
    """
    counts: Reachable = Counter()
    factories = {name: nlp.get_pipe_meta(name).factory for name in nlp.pipe_names}
    needs_tokens = not _OF_TOKENS.isdisjoint(factories.values())
    needs_entities = not _OF_ENTITIES.isdisjoint(factories.values())
    suggesters = _suggesters(nlp, factories)
    for doc, gold in pairs:
        is_same = doc.to_array("ORTH").tobytes() == gold.to_array("ORTH").tobytes()
        if needs_tokens and is_same:
            counts["tokens", True] += len(gold)
        elif needs_tokens:
            for place in _places(doc, (gold[i : i + 1] for i in range(len(gold))), is_same):
                counts["tokens", place is not None and place[1] - place[0] == 1] += 1
        if needs_entities:
            places = _places(doc, gold.ents, is_same)
            counts.update(("entities", place is not None) for place in places)
        for key, suggester in suggesters.items():
            places = _places(doc, gold.spans.get(key, ()), is_same)
            possible = set(places) - {None}
            if suggester and places:
                possible = set(map(tuple, suggester([doc], ops=NumpyOps()).dataXd.tolist()))
            counts.update(("spans", place in possible) for place in places)
    return counts


def _suggesters(nlp: Language, factories: dict[str, str]) -> dict[str, Callable | None]:
    """Return the suggester for each key of spans, or None if it may need earlier annotation."""
    suggesters = {}
    is_annotated = False
    for name, factory in factories.items():
        if factory in _OF_SPANS:
            pipe: Any = nlp.get_pipe(name)
            block = nlp.get_pipe_config(name).get("suggester")
            takes_ngrams = isinstance(block, dict) and block.get("@misc") in _NGRAMS
            suggesters[pipe.key] = pipe.suggester if takes_ngrams or not is_annotated else None
        if factory not in ("tok2vec", "transformer"):
            is_annotated = True
    return suggesters


def _places(doc: Doc, spans: Iterable[Span], is_same: bool) -> list[tuple[int, int] | None]:
    """Return where gold spans lie among the Doc's tokens. `is_same` says that those are gold."""
    return [(span.start, span.end) if is_same else _place(doc, span) for span in spans]


def _place(doc: Doc, span: Span) -> tuple[int, int] | None:
    same = doc.char_span(span.start_char, span.end_char)
    return None if same is None else (same.start, same.end)


def ceilings(counts: Reachable) -> dict[str, float]:
    """Return the highest possible recall of each kind for which that is low."""
    kinds = sorted({kind for (kind, _), count in counts.items() if count > 0})
    shares = {
        kind: counts[kind, True] / (counts[kind, True] + counts[kind, False]) for kind in kinds
    }
    return {kind: share for kind, share in shares.items() if share < LOW}


def described(kind: str, share: float) -> str:
    """Return the warning that recall of this kind cannot be above `share`."""
    makers = "tokenizer and the suggester" if kind == "spans" else "tokenizer"
    return (
        f"The {makers} can produce only {share:.1%} of the gold {kind}, so recall cannot be higher."
    )
