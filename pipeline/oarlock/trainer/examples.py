"""Where a rank's examples come from."""

import os
import random
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from itertools import islice
from typing import Any, Protocol

import numpy
import pyarrow as pa
from spacy.language import Language
from spacy.training import Example

from oarlock.accel.alignment import AlignedExample
from oarlock.collective.interface import Collective
from oarlock.corpus.docs import to_doc
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.reader import examples_of
from oarlock.corpus.schema import DOC_COLUMNS, SCHEMA
from oarlock.model.loading import NEW_STRINGS
from oarlock.trainer.batches import Stub

KEPT_TOKENS = 200_000
"""Examples are kept between epochs up to this many tokens. The rest are built for each use."""


class Examples(Protocol):
    def scan(self, nlp: Language) -> Iterator[Example]:
        """Every example in the corpus's order, as initialisation needs them."""

    def epoch(self, nlp: Language, shuffle: bool) -> Iterable[Sized]:
        """Items for the batcher: examples, or stubs of them."""

    def example(self, nlp: Language, item: Any) -> Example: ...

    def is_built_on_demand(self, item: Any) -> bool: ...


class ReaderExamples:
    """The general path, for custom readers, augmenters and batchers: each rank reads all."""

    def __init__(
        self, reader: Callable[[Language], Iterable[Example]], tick: Callable[[], None]
    ) -> None:
        self._reader = reader
        self._tick = tick
        self._all: list[Example] | None = None

    def scan(self, nlp: Language) -> Iterator[Example]:
        for example in self._reader(nlp):
            self._tick()
            yield example

    def epoch(self, nlp: Language, shuffle: bool) -> Iterable[Example]:
        if not shuffle:
            return self.scan(nlp)
        if self._all is None:
            self._all = list(self.scan(nlp))
        random.shuffle(self._all)
        return self._all

    def example(self, nlp: Language, item: Example) -> Example:
        return item

    def is_built_on_demand(self, item: Example) -> bool:
        return False


class TableExamples:
    """The fast path: the batcher sees lengths, and Docs are built only for this rank's shares."""

    def __init__(
        self,
        table: pa.Table,
        reading: dict[str, Any],
        blank: Callable[[], Language] | None,
        tick: Callable[[], None],
    ) -> None:
        """`reading` is the corpus's block of the config. `blank` makes a bare tokenizer."""
        self._table = table.slice(0, reading["limit"]) if reading.get("limit", 0) >= 1 else table
        self._rules = reading.get("gold_preproc", False), reading.get("max_length", 0)
        self._blank = blank
        self._tick = tick
        self._kept: list[tuple[int, int, Example]] = []
        self._kept_rows = self._kept_tokens = 0
        # For each example: its row, its place among that row's examples, and its length.
        self._index: tuple[array, array, array] | None = None

    def scan(self, nlp: Language) -> Iterator[Example]:
        index = array("q"), array("i"), array("i")
        for row, place, example in self._numbered(nlp):
            if self._index is None:
                for column, value in zip(index, (row, place, len(example)), strict=True):
                    column.append(value)
            yield example
        self._index = self._index or index

    def epoch(self, nlp: Language, shuffle: bool) -> Iterator[Stub]:
        if self._index is None:
            for _ in self.scan(nlp):
                pass
        assert self._index
        lengths = self._index[2]
        order = numpy.random.permutation(len(lengths)) if shuffle else range(len(lengths))
        return (Stub(int(index), lengths[index]) for index in order)

    def example(self, nlp: Language, item: Stub) -> Example:
        if item.index < len(self._kept):
            return self._kept[item.index][2]
        assert self._index
        row, place = self._index[0][item.index], self._index[1][item.index]
        return next(islice(self._build(nlp, self._table.slice(row, 1).to_pylist()[0]), place, None))

    def is_built_on_demand(self, item: Stub) -> bool:
        return item.index >= len(self._kept)

    def _build(self, nlp: Language, row: dict[str, Any]) -> Iterator[Example]:
        examples = examples_of(nlp, [to_doc(nlp.vocab, row)], *self._rules)
        # Custom components may change the examples that they are shown.
        return (AlignedExample(eg.x, eg.y) for eg in examples) if self._blank else examples

    def _numbered(self, nlp: Language) -> Iterator[tuple[int, int, Example]]:
        number, maker = self._kept_rows, nlp
        for row, place, example in self._kept[:]:
            self._tick()
            yield row, place, example
        for batch in self._table.slice(number).to_batches(256):
            for values in batch.to_pylist():
                self._tick()
                keep = number == self._kept_rows and self._kept_tokens < KEPT_TOKENS
                # The pipeline's own vocabulary would remember every word of the corpus for good.
                stale = maker is nlp or len(maker.vocab.strings) > NEW_STRINGS // 2
                if not keep and self._blank and stale:
                    maker = self._blank()
                examples = list(self._build(maker, values))
                if keep:
                    self._kept += [(number, *placed) for placed in enumerate(examples)]
                    self._kept_tokens += sum(map(len, examples))
                    self._kept_rows += 1
                for place, example in enumerate(examples):
                    yield number, place, example
                number += 1


def staged(corpus: Corpus, name: str, group: Collective, tick: Callable[[], None]) -> pa.Table:
    """`name` is unique to this group, and cannot be guessed by other users of the host."""
    path = os.path.join(tempfile.gettempdir(), f"oarlock-{name}.arrow")
    try:
        with suppress(FileExistsError):
            handle = os.open(
                path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o600
            )
            schema = pa.schema([SCHEMA.field(column) for column in DOC_COLUMNS])
            with open(handle, "wb") as file, pa.ipc.new_file(file, schema) as writer:
                for table in corpus.tables():
                    writer.write_table(table.cast(schema))
                    tick()
        group.barrier()
        table = pa.ipc.open_file(pa.memory_map(path)).read_all()
        group.barrier()
    finally:
        # The mapping outlives the name, and so nothing is left behind by a kill.
        with suppress(OSError):
            os.unlink(path)
    return table.select([column for column in DOC_COLUMNS if table[column].null_count < len(table)])
