"""The most recall that a pipeline's tokenizer and span suggester allow, whatever it learns."""

from collections import Counter
from collections.abc import Iterable

from spacy.language import Language
from spacy.tokens import Doc, Span
from thinc.api import NumpyOps

LOW = 0.95
_OF_TOKENS = {"tagger", "morphologizer", "trainable_lemmatizer", "parser"}

Reachable = Counter[tuple[str, bool]]
"""For entities, spans and tokens, how many of the gold ones can and cannot be predicted."""


def reach(nlp: Language, pairs: Iterable[tuple[Doc, Doc]]) -> Reachable:
    """Count the gold annotations that the pipeline can and cannot predict.

    Each pair is a Doc as the tokenizer has made it, and its gold.
    """
    counts: Reachable = Counter()
    factories = {nlp.get_pipe_meta(name).factory: pipe for name, pipe in nlp.pipeline}
    spancat = factories.get("spancat") or factories.get("spancat_singlelabel")
    for doc, gold in pairs:
        is_same = doc.to_array("ORTH").tobytes() == gold.to_array("ORTH").tobytes()
        wanted = {
            "tokens": [] if is_same else [gold[i : i + 1] for i in range(len(gold))],
            "entities": gold.ents if "ner" in factories else (),
            "spans": gold.spans.get(spancat.key, ()) if spancat else (),  # type: ignore[attr-defined]
        }
        if not factories.keys() & _OF_TOKENS:
            del wanted["tokens"]
        elif is_same:
            counts["tokens", True] += len(gold)
        for kind, spans in wanted.items():
            places = [(s.start, s.end) if is_same else _place(doc, s) for s in spans]
            if kind == "spans" and places:
                suggested = spancat.suggester([doc], ops=NumpyOps()).dataXd  # type: ignore[union-attr]
                possible = set(map(tuple, suggested.tolist()))
                counts.update((kind, place in possible) for place in places)
            else:
                sizes = (place[1] - place[0] if place else 0 for place in places)
                if kind == "tokens":
                    counts.update((kind, size == 1) for size in sizes)
                else:
                    counts.update((kind, size > 0) for size in sizes)
    return counts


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
