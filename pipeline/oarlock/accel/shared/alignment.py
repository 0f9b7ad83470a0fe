"""Examples whose tokens and gold no longer change, so that each is aligned once."""

import operator
from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache, partial
from typing import Any

from spacy.tokens import Doc, Span, Token
from spacy.training import Alignment, Example

from oarlock.accel import Accelerator, Target
from oarlock.patches.internals import words_of

_OUTSIDE = Token.iob_strings().index("O")


class AlignedExample(Example):
    """An `Example` that remembers spaCy's answers. Only spaCy's own components should get one."""

    def __init__(self, predicted: Doc, reference: Doc) -> None:
        super().__init__(predicted, reference)
        self._known: dict[Hashable, Any] = {}
        self._has_same_words = operator.eq(*words_of(self))

    def predicted_as(self, doc: Doc) -> "AlignedExample":
        """Pair the same gold with a prediction that was made on a copy of this one's tokens."""
        other = AlignedExample(doc, self.y)
        if words_of(other)[0] == words_of(self)[0]:
            other._known["alignment"] = self.alignment
        return other

    @property
    def alignment(self) -> Alignment:
        """The alignment of the predicted and the gold tokens."""
        return self.once("alignment", self._align)

    def get_aligned(self, field: Any, as_string: bool = False) -> list:
        """Return the gold value of an attribute for each predicted token."""
        return list(self.once((field, as_string), partial(self._aligned, field, as_string)))

    def get_aligned_ents_and_ner(self) -> tuple[list, ...]:  # type: ignore[override]
        """Return the gold entities on the predicted tokens, and their BILUO tags."""
        return tuple(map(list, self.once("entities", self._entities)))

    def get_aligned_parse(self, projectivize: bool = True) -> tuple[list, ...]:
        """Return the gold head and dependency label of each predicted token."""
        compute = partial(super().get_aligned_parse, projectivize)
        return tuple(map(list, self.once(("parse", projectivize), compute)))

    def get_aligned_spans_x2y(self, x_spans: Iterable[Span], allow_overlap: bool = False) -> list:
        """Return the gold document's spans that match these predicted ones.

        Only the answer for the whole document is remembered. The NER asks for it at every update.
        """
        spans = list(x_spans)
        compute = partial(super().get_aligned_spans_x2y, spans, allow_overlap)
        is_whole = len(spans) == 1 and len(spans[0]) == len(self) and not spans[0].label
        if not is_whole:
            return compute()
        if self._has_same_words:
            return [self.y[:]]
        return list(self.once("whole", compute))

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """Return what `compute` has returned when it was first called for this key."""
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def _align(self) -> Alignment:
        return _one_to_one(len(self)) if self._has_same_words else super().alignment

    def _entities(self) -> tuple[list, list]:
        has_same_tokens = self._has_same_words and _spaces(self.x) == _spaces(self.y)
        if not (has_same_tokens and self.y.has_annotation("ENT_IOB")):
            return super().get_aligned_ents_and_ner()
        tags = [
            "O" if iob == _OUTSIDE or self.x[index].is_space else None
            for index, iob in enumerate(self.y.to_array("ENT_IOB").tolist())
        ]
        ents = [Span(self.x, ent.start, ent.end, ent.label) for ent in self.y.ents]
        for ent in ents:
            places = "U" if len(ent) == 1 else "B" + "I" * (len(ent) - 2) + "L"
            tags[ent.start : ent.end] = [f"{place}-{ent.label_}" for place in places]
        return ents, tags

    def _aligned(self, field: Any, as_string: bool) -> list:
        if not self._has_same_words:
            return super().get_aligned(field, as_string)
        values = self.y.to_array([field]).tolist()
        if as_string and field not in ("ENT_IOB", "SENT_START"):
            strings = self.y.vocab.strings
            return [strings[value] for value in values]
        return values


def _spaces(doc: Doc) -> bytes:
    return doc.to_array("SPACY").tobytes()


@lru_cache(512)
def _one_to_one(length: int) -> Alignment:
    indices = [[index] for index in range(length)]
    return Alignment.from_indices(indices, indices)


def _take_over(target: Target, _: Any) -> None:
    target.example = AlignedExample


ALIGNMENT = Accelerator("aligning gold once", lambda target: [target], _take_over)
