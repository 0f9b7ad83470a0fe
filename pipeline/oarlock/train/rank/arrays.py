"""A rank's training documents as arrays, which are made when they are first needed."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from spacy.training import Example

if TYPE_CHECKING:
    from oarlock.accel.arrays.pipeline import ArrayExample, ArrayUpdater

KEPT_TOKENS = 1_000_000
"""Documents are kept between epochs up to this many tokens. The rest are made for each use."""
DOC_TOKENS = 10
"""A document's own objects take as much memory as this many tokens."""


class KeptArrays:
    """The documents by their numbers. One is None if only spaCy's own update can learn from it."""

    def __init__(
        self,
        updater: "ArrayUpdater",
        take: Callable[[Sequence[int]], pa.Table],
        example: Callable[[int], Example],
    ) -> None:
        self.updater = updater
        self._take = take
        self._example = example
        self._kept: dict[int, ArrayExample | None] = {}
        self._latest: list[dict[int, ArrayExample | None]] = [{}, {}]
        """Once no more are kept, those whose lengths were asked for last are about to be used."""
        self._tokens = 0

    def lengths(self, numbers: list[int]) -> list[int]:
        """Return the documents' numbers of tokens."""
        made, lengths = self._make(numbers)
        self._latest = [self._latest[1], made]
        return lengths

    def of(self, items: Sequence[Any]) -> "list[ArrayExample] | None":
        """Return the documents of a batch's stubs, or None if any of them cannot be arrays."""
        found = {}
        for known in (*self._latest, self._kept):
            found.update({item.index: known[item.index] for item in items if item.index in known})
        if missing := [item.index for item in items if item.index not in found]:
            found.update(self._make(missing)[0])
        examples = [one for item in items if (one := found[item.index]) is not None]
        return examples if len(examples) == len(items) else None

    def _make(self, numbers: list[int]) -> tuple[dict[int, "ArrayExample | None"], list[int]]:
        made, lengths = {}, []
        read: list[ArrayExample | None] = [None] * len(numbers)
        if self.updater.reads_columns:
            read = self.updater.examples_in(self._take(numbers))
        for number, arrays in zip(numbers, read, strict=True):
            if arrays is None:
                example = self._example(number)
                arrays = self.updater.example_of(example)
                lengths.append(len(example))
            else:
                lengths.append(len(arrays[0]))
            made[number] = arrays
        if self._tokens < KEPT_TOKENS:
            self._kept.update(made)
            self._tokens += sum(lengths) + DOC_TOKENS * len(lengths)
        return made, lengths
