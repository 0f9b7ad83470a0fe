"""Pairs a document's gold annotation with the predictions, for the mistakes that are shown."""

from collections.abc import Iterable, Iterator

from spacy.tokens import Span
from spacy.training import Example

from oarlock.scoring.mistakes import Outcome

_TOKEN_TASKS = {"TAG": "Tags", "POS": "Parts of speech"}
_UNSCORED_DEPS = ("", "p", "punct")

Labelled = tuple[int, int, str]


def outcomes(example: Example) -> Iterator[Outcome]:
    """Of what both documents have. As in spaCy's scores, missing annotation is not a mistake."""
    predicted, gold = example.x, example.y
    if predicted.has_annotation("ENT_IOB") and gold.has_annotation("ENT_IOB"):
        judged = [ent for ent in predicted.ents if _is_annotated(example, ent)]
        yield from _paired("Entities", gold.ents, judged)
    for key in predicted.spans:
        if key in gold.spans:
            yield from _paired(f"Spans ({key})", gold.spans[key], predicted.spans[key])
    for attribute, task in _TOKEN_TASKS.items():
        if predicted.has_annotation(attribute) and gold.has_annotation(attribute):
            wanted = example.get_aligned(attribute, as_string=True)
            for token, label in zip(predicted, wanted, strict=True):
                if label:
                    place = token.idx, token.idx + len(token)
                    yield Outcome(
                        task, label, getattr(token, f"{attribute.lower()}_"), place, place
                    )
    if predicted.has_annotation("DEP") and gold.has_annotation("DEP"):
        heads, labels = example.get_aligned_parse(projectivize=False)
        for token, head, label in zip(predicted, heads, labels, strict=True):
            if head is not None and (label or "").lower() not in _UNSCORED_DEPS:
                place = token.idx, token.idx + len(token)
                yield Outcome("Dependencies", label, token.dep_, place, place, token.head.i != head)


def _is_annotated(example: Example, span: Span) -> bool:
    indices = example.alignment.x2y[span.start : span.end]
    return len(indices) > 0 and all(t.ent_iob for t in example.y[indices[0] : indices[-1] + 1])


def _paired(task: str, gold: Iterable[Span], predicted: Iterable[Span]) -> Iterator[Outcome]:
    """Equal spans first, then those in the same place, then those that overlap."""
    wanted, found = (
        {(span.start_char, span.end_char, span.label_ or "span") for span in spans}
        for spans in (gold, predicted)
    )
    for start, end, label in wanted & found:
        yield Outcome(task, label, label, (start, end), (start, end))
    missed, extra = sorted(wanted - found), sorted(found - wanted)
    for fits in (_same_place, _overlaps_alike, _overlaps):
        for one in missed[:]:
            if other := next((other for other in extra if fits(one, other)), None):
                missed.remove(one)
                extra.remove(other)
                yield Outcome(task, one[2], other[2], one[:2], other[:2])
    yield from (Outcome(task, one[2], "", one[:2]) for one in missed)
    yield from (Outcome(task, "", one[2], None, one[:2]) for one in extra)


def _same_place(one: Labelled, other: Labelled) -> bool:
    return one[:2] == other[:2]


def _overlaps(one: Labelled, other: Labelled) -> bool:
    return one[0] < other[1] and other[0] < one[1]


def _overlaps_alike(one: Labelled, other: Labelled) -> bool:
    return one[2] == other[2] and _overlaps(one, other)
