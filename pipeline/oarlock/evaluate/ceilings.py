"""The most recall that a pipeline's tokenizer and span suggester allow, whatever it learns."""

from collections import Counter
from collections.abc import Iterable

from spacy.language import Language
from spacy.tokens import Doc, Span
from thinc.api import NumpyOps

LOW = 0.95
_OF_TOKENS = {"tagger", "morphologizer", "trainable_lemmatizer", "parser"}

Reach = Counter[tuple[str, bool]]
"""For entities, spans and tokens, how many of the gold ones can and cannot be predicted."""


def reach(nlp: Language, pairs: Iterable[tuple[Doc, Doc]]) -> Reach:
    """Each pair is a Doc as the tokenizer has made it, and its gold."""
    found: Reach = Counter()
    factories = {nlp.get_pipe_meta(name).factory: pipe for name, pipe in nlp.pipeline}
    spancat = factories.get("spancat") or factories.get("spancat_singlelabel")
    for own, gold in pairs:
        is_same = own.to_array("ORTH").tobytes() == gold.to_array("ORTH").tobytes()
        wanted = {
            "tokens": [] if is_same else [gold[i : i + 1] for i in range(len(gold))],
            "entities": gold.ents if "ner" in factories else (),
            "spans": gold.spans.get(spancat.key, ()) if spancat else (),  # type: ignore[attr-defined]
        }
        if not factories.keys() & _OF_TOKENS:
            del wanted["tokens"]
        elif is_same:
            found["tokens", True] += len(gold)
        for kind, spans in wanted.items():
            places = [(s.start, s.end) if is_same else _place(own, s) for s in spans]
            if kind == "spans" and places:
                suggested = spancat.suggester([own], ops=NumpyOps()).dataXd  # type: ignore[union-attr]
                possible = set(map(tuple, suggested.tolist()))
                found.update((kind, place in possible) for place in places)
            else:
                sizes = (place and place[1] - place[0] for place in places)
                found.update(
                    (kind, size == 1 if kind == "tokens" else bool(size)) for size in sizes
                )
    return found


def _place(own: Doc, span: Span) -> tuple[int, int] | None:
    same = own.char_span(span.start_char, span.end_char)
    return None if same is None else (same.start, same.end)


def ceilings(found: Reach) -> dict[str, float]:
    """Those that are low."""
    kinds = sorted({kind for kind, _ in +found})
    shares = {kind: found[kind, True] / (found[kind, True] + found[kind, False]) for kind in kinds}
    return {kind: share for kind, share in shares.items() if share < LOW}


def described(kind: str, share: float) -> str:
    makers = "tokenizer and the suggester" if kind == "spans" else "tokenizer"
    return (
        f"The {makers} can produce only {share:.1%} of the gold {kind}, so recall cannot be higher."
    )
