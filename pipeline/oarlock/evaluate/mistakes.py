"""A model's mistakes: all of them counted, and a bounded sample kept in their text."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from spacy.tokens import Span
    from spacy.training import Example

MOST_KEPT = 1500
FEWEST_PER_KIND, MOST_PER_KIND = 2, 100
CONTEXT = 90
LONGEST = 160
MISSED, SPURIOUS, WRONG_LABEL = "missed", "spurious", "wrong label"
WRONG_BOUNDARY, WRONG_HEAD = "wrong boundary", "wrong head"
BOUNDARY = "\0boundary"
"""In the confusion counts, in place of a predicted label."""

Range = tuple[int, int]
_TOKEN_TASKS = {"TAG": "Tags", "POS": "Parts of speech"}
_UNSCORED_DEPS = ("", "p", "punct")

Labelled = tuple[int, int, str]


@dataclass(frozen=True)
class Outcome:
    """One gold or predicted thing, or a pair of them. Ranges are of characters."""

    task: str
    gold: str
    predicted: str
    gold_range: Range | None = None
    predicted_range: Range | None = None
    head_is_wrong: bool = False

    @property
    def kind(self) -> str | None:
        """None if it is right."""
        if not self.gold or not self.predicted:
            return MISSED if self.gold else SPURIOUS
        if self.gold_range != self.predicted_range:
            return WRONG_BOUNDARY
        if self.gold != self.predicted:
            return WRONG_LABEL
        return WRONG_HEAD if self.head_is_wrong else None


@dataclass(frozen=True, order=True)
class Mistake:
    lot: tuple[int, int, int]
    """Its place in the draw, which does not depend on workers or partitions."""
    task: str
    kind: str
    gold: str
    predicted: str
    place: str
    pieces: list[tuple[str, bool, bool]] = field(compare=False)
    """The text around it, each piece with whether the gold and the prediction cover it."""

    @property
    def text(self) -> str:
        return "".join(text for text, *covered in self.pieces if any(covered))


def highlighted(text: str, outcome: Outcome) -> list[tuple[str, bool, bool]]:
    ranges = outcome.gold_range or (0, 0), outcome.predicted_range or (0, 0)
    edges = sorted(
        {edge for one in (outcome.gold_range, outcome.predicted_range) for edge in one or ()}
    )
    if not edges:
        return [(shortened(text, 2 * LONGEST), False, False)]
    pieces = [
        (shortened(text[a:b], LONGEST), *(start <= a and b <= end for start, end in ranges))
        for a, b in pairwise(edges)
    ]
    before, after = text[max(edges[0] - CONTEXT, 0) : edges[0]], text[edges[-1] :][:CONTEXT]
    before = "…" * (edges[0] > CONTEXT) + before
    after += "…" * (edges[-1] + CONTEXT < len(text))
    return [(before, False, False), *pieces, (after, False, False)]  # type: ignore[list-item]


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-most // 2 :]}"


@dataclass
class Mistakes:
    confusion: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    """By task, gold label and predicted label. A wrong boundary counts as its own prediction."""
    totals: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By task and kind."""
    _kept: dict[tuple[str, str, str], list[Mistake]] = field(default_factory=dict)

    def note(self, outcome: Outcome, mistake: Mistake | None) -> None:
        shifted = mistake is not None and mistake.kind == WRONG_BOUNDARY
        self.confusion[outcome.task, outcome.gold, BOUNDARY if shifted else outcome.predicted] += 1
        if mistake:
            self.totals[mistake.task, mistake.kind] += 1
            key = mistake.task, mistake.gold or mistake.predicted, mistake.kind
            self._kept.setdefault(key, []).append(mistake)

    def add(self, other: "Mistakes") -> None:
        self.confusion.update(other.confusion)
        self.totals.update(other.totals)
        for key, mistakes in other._kept.items():
            self._kept.setdefault(key, []).extend(mistakes)
        self.trim()

    def trim(self) -> None:
        room = min(max(MOST_KEPT // max(len(self._kept), 1), FEWEST_PER_KIND), MOST_PER_KIND)
        self._kept = {key: sorted(mistakes)[:room] for key, mistakes in self._kept.items()}

    def sample(self) -> list[Mistake]:
        """Every label and kind gets its turn before any gets a second."""
        self.trim()
        turns = [turn for mistakes in self._kept.values() for turn in enumerate(mistakes)]
        return [mistake for _, mistake in sorted(turns)[:MOST_KEPT]]


def span_outcomes(example: "Example") -> Iterator[Outcome]:
    """Of what both documents have. As in spaCy's scores, missing annotation is not a mistake."""
    predicted, gold = example.x, example.y
    if predicted.has_annotation("ENT_IOB") and gold.has_annotation("ENT_IOB"):
        scored = [ent for ent in predicted.ents if is_annotated(example, ent)]
        yield from _paired("Entities", gold.ents, scored)
    for key in predicted.spans:
        if key in gold.spans:
            yield from _paired(f"Spans ({key})", gold.spans[key], predicted.spans[key])


def outcomes(example: "Example") -> Iterator[Outcome]:
    yield from span_outcomes(example)
    predicted, gold = example.x, example.y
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


def is_annotated(example: "Example", span: "Span") -> bool:
    indices = example.alignment.x2y[span.start : span.end]
    return len(indices) > 0 and all(t.ent_iob for t in example.y[indices[0] : indices[-1] + 1])


def _paired(task: str, gold: Iterable["Span"], predicted: Iterable["Span"]) -> Iterator[Outcome]:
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
