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
FEWEST_PER_KIND = 2
MOST_PER_KIND = 100
CONTEXT = 90
LONGEST = 160
MISSED = "missed"
SPURIOUS = "spurious"
WRONG_LABEL = "wrong label"
WRONG_BOUNDARY = "wrong boundary"
WRONG_HEAD = "wrong head"
BOUNDARY = "\0boundary"
"""In the confusion counts, this stands for the predicted label if the boundary is wrong."""

Range = tuple[int, int]
_TOKEN_TASKS = {"TAG": "Tags", "POS": "Parts of speech"}
_UNSCORED_DEPS = ("", "p", "punct")

Labelled = tuple[int, int, str]


@dataclass(frozen=True)
class Outcome:
    """A gold annotation, a prediction, or a pair of them. Ranges count characters."""

    task: str
    gold: str
    predicted: str
    gold_range: Range | None = None
    predicted_range: Range | None = None
    head_is_wrong: bool = False

    @property
    def kind(self) -> str | None:
        """The kind of mistake, or None if the prediction is right."""
        if not self.gold or not self.predicted:
            return MISSED if self.gold else SPURIOUS
        if self.gold_range != self.predicted_range:
            return WRONG_BOUNDARY
        if self.gold != self.predicted:
            return WRONG_LABEL
        return WRONG_HEAD if self.head_is_wrong else None


@dataclass(frozen=True, order=True)
class Mistake:
    """A wrong outcome, with its file and line and the text around it."""

    sample_key: tuple[int, int, int]
    """Its place in the draw, which does not depend on workers or partitions."""
    task: str
    kind: str
    gold: str
    predicted: str
    place: str
    parts: list[tuple[str, bool, bool]] = field(compare=False)
    """The text around it in parts, each with whether the gold and the prediction cover it."""

    @property
    def text(self) -> str:
        """The text that the gold or the prediction covers. It is empty for a category."""
        return "".join(text for text, *covered in self.parts if any(covered))


def highlighted(text: str, outcome: Outcome) -> list[tuple[str, bool, bool]]:
    """Return the text around an outcome in parts, as `Mistake.parts` holds it."""
    edges = sorted({*(outcome.gold_range or ()), *(outcome.predicted_range or ())})
    if not edges:
        return [(shortened(text, 2 * LONGEST), False, False)]
    gold_start, gold_end = outcome.gold_range or (0, 0)
    predicted_start, predicted_end = outcome.predicted_range or (0, 0)
    before = text[max(edges[0] - CONTEXT, 0) : edges[0]]
    if edges[0] > CONTEXT:
        before = "…" + before
    after = text[edges[-1] :][:CONTEXT]
    if edges[-1] + CONTEXT < len(text):
        after += "…"
    parts = [(before, False, False)]
    for start, end in pairwise(edges):
        in_gold = gold_start <= start and end <= gold_end
        in_predicted = predicted_start <= start and end <= predicted_end
        parts.append((shortened(text[start:end], LONGEST), in_gold, in_predicted))
    parts.append((after, False, False))
    return parts


def shortened(text: str, most: int) -> str:
    """Return the text, with an ellipsis for its middle if it is over `most` characters long."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-most // 2 :]}"


@dataclass
class Mistakes:
    """The counts of all outcomes, and a bounded sample of the mistakes among them."""

    confusion: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    """The outcomes by task, gold label and predicted label, which may be `BOUNDARY`."""
    totals: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The number of mistakes by task and kind."""
    _kept: dict[tuple[str, str, str], list[Mistake]] = field(default_factory=dict)

    def note(self, outcome: Outcome, mistake: Mistake | None) -> None:
        """Count an outcome, and keep its mistake if it is one."""
        shifted = mistake is not None and mistake.kind == WRONG_BOUNDARY
        self.confusion[outcome.task, outcome.gold, BOUNDARY if shifted else outcome.predicted] += 1
        if mistake:
            self.totals[mistake.task, mistake.kind] += 1
            key = mistake.task, mistake.gold or mistake.predicted, mistake.kind
            self._kept.setdefault(key, []).append(mistake)

    def add(self, other: "Mistakes") -> None:
        """Add the counts and the sample of other documents to these."""
        self.confusion.update(other.confusion)
        self.totals.update(other.totals)
        for key, mistakes in other._kept.items():
            self._kept.setdefault(key, []).extend(mistakes)
        self.trim()

    def trim(self) -> None:
        """Keep equally many mistakes at most for each task, label and kind, by their lots."""
        room = min(max(MOST_KEPT // max(len(self._kept), 1), FEWEST_PER_KIND), MOST_PER_KIND)
        self._kept = {key: sorted(mistakes)[:room] for key, mistakes in self._kept.items()}

    def sample(self) -> list[Mistake]:
        """Return the mistakes to show. Every label and kind gets one before any gets a second."""
        self.trim()
        turns = [turn for mistakes in self._kept.values() for turn in enumerate(mistakes)]
        return [mistake for _, mistake in sorted(turns)[:MOST_KEPT]]


def span_outcomes(example: "Example") -> Iterator[Outcome]:
    """Yield the outcomes of the entities and span groups that both documents have.

    As in spaCy's scores, missing annotation is not a mistake.
    """
    predicted, gold = example.x, example.y
    if predicted.has_annotation("ENT_IOB") and gold.has_annotation("ENT_IOB"):
        scored = [ent for ent in predicted.ents if is_annotated(example, ent)]
        yield from _paired("Entities", gold.ents, scored)
    for key in predicted.spans:
        if key in gold.spans:
            yield from _paired(f"Spans ({key})", gold.spans[key], predicted.spans[key])


def outcomes(example: "Example") -> Iterator[Outcome]:
    """Yield the outcomes of an example's entities, spans, tags and dependencies."""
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
    """Say whether the gold has an entity tag, even "O", for all tokens of a predicted span."""
    indices = example.alignment.x2y[span.start : span.end]
    return len(indices) > 0 and all(t.ent_iob for t in example.y[indices[0] : indices[-1] + 1])


def _paired(task: str, gold: Iterable["Span"], predicted: Iterable["Span"]) -> Iterator[Outcome]:
    """Pair gold and predicted spans, and yield the outcome of each pair or lone span.

    Equal spans are paired first, then those in the same place, and then those that overlap.
    """
    gold_set, predicted_set = (
        {(span.start_char, span.end_char, span.label_ or "span") for span in spans}
        for spans in (gold, predicted)
    )
    for start, end, label in gold_set & predicted_set:
        yield Outcome(task, label, label, (start, end), (start, end))
    missed = sorted(gold_set - predicted_set)
    extra = sorted(predicted_set - gold_set)
    for fits in (_same_place, _overlaps_alike, _overlaps):
        for wanted in missed[:]:
            if match := next((span for span in extra if fits(wanted, span)), None):
                missed.remove(wanted)
                extra.remove(match)
                yield Outcome(task, wanted[2], match[2], wanted[:2], match[:2])
    for start, end, label in missed:
        yield Outcome(task, label, "", (start, end))
    for start, end, label in extra:
        yield Outcome(task, "", label, None, (start, end))


def _same_place(one: Labelled, other: Labelled) -> bool:
    return one[:2] == other[:2]


def _overlaps(one: Labelled, other: Labelled) -> bool:
    return one[0] < other[1] and other[0] < one[1]


def _overlaps_alike(one: Labelled, other: Labelled) -> bool:
    return one[2] == other[2] and _overlaps(one, other)
