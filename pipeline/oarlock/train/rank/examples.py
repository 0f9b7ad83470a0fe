"""A rank's examples: from the config's reader, or built from a corpus as they are needed."""

import itertools
import os
import random
import tempfile
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy
import pyarrow as pa
from spacy.language import Language
from spacy.training import Example

from oarlock.collective.interface import Collective
from oarlock.corpus.docs import to_doc, unannotated_doc
from oarlock.corpus.reader import examples_of
from oarlock.corpus.schema import DOC_COLUMNS, SCHEMA, TOKEN_COLUMNS, Row, completed, to_batch
from oarlock.corpus.views import SOURCE_COLUMNS, CorpusView, in_real_text, join_rows
from oarlock.model.loading import NEW_STRINGS
from oarlock.train.rank.arrays import KeptArrays
from oarlock.train.rank.data import Stub

if TYPE_CHECKING:
    from oarlock.accel.arrays.pipeline import ArrayUpdater

KEPT_TOKENS = 200_000
"""Examples are kept between epochs up to this many tokens. The rest are built for each use."""
MEASURED_DOCS = 200
"""Each rank finds the lengths of this many documents at a time, ahead of the batcher."""
_OF_TEXT = ("words", "spaces", *SOURCE_COLUMNS)
_OF_TOKENS = pa.schema(map(SCHEMA.field, TOKEN_COLUMNS))


class ReaderExamples:
    """The general path, for custom readers, augmenters and batchers: each rank reads all."""

    def __init__(
        self, reader: Callable[[Language], Iterable[Example]], tick: Callable[[], None]
    ) -> None:
        self._reader = reader
        self._tick = tick
        self._all: list[Example] | None = None

    def scan(self, nlp: Language) -> Iterator[Example]:
        """Yield every example in the corpus's order, as initialisation needs them."""
        for example in self._reader(nlp):
            self._tick()
            yield example

    def epoch(self, nlp: Language, shuffle: bool) -> Iterable[Any]:
        """Return an epoch's items for the batcher, which are the examples themselves."""
        if not shuffle:
            return self.scan(nlp)
        if self._all is None:
            self._all = list(self.scan(nlp))
        random.shuffle(self._all)
        return self._all

    def example(self, nlp: Language, item: Any) -> Example:
        """Return the item, which is an example already."""
        return item

    def is_built_on_demand(self, item: Any) -> bool:
        """Return False, because the reader has built every example before it is batched."""
        return False


class StagedRows:
    """A staged corpus's documents by number, as the config's view of it joins them."""

    def __init__(self, table: pa.Table, sentences: int, limit: int = 0) -> None:
        self.table = table
        self._batches = table.to_batches()
        self._starts = list(itertools.accumulate(map(len, self._batches), initial=0))
        self._offsets = list(itertools.accumulate(range(sentences + 1)))
        cycles, rest = divmod(len(table), self._offsets[-1])
        count = cycles * sentences + bisect_left(self._offsets, rest)
        self.count = min(count, limit) if limit >= 1 else count

    def number_of(self, row: int) -> int:
        """Return the number of the document that holds a row of the table."""
        cycles, rest = divmod(row, self._offsets[-1])
        return cycles * (len(self._offsets) - 1) + bisect_right(self._offsets, rest) - 1

    def take(self, numbers: Sequence[int]) -> pa.Table:
        """Return the numbered documents as a table of their words and annotation."""
        if len(self._offsets) > 2 or "source_text" in self.table.column_names:
            rows = [row for number in numbers for row in self.read(number, number + 1)]
            return pa.Table.from_batches([to_batch(rows, _OF_TOKENS)])
        # Arrow's own `take` would first join all of the table's batches.
        batch_of = numpy.searchsorted(self._starts, numbers, "right") - 1
        taken = [
            self._batches[batch].take(
                numpy.compress(batch_of == batch, numbers) - self._starts[batch]
            )
            for batch in numpy.unique(batch_of)
        ]
        order = batch_of.argsort(kind="stable").argsort()
        return completed(pa.Table.from_batches(taken).take(order), _OF_TOKENS.names)

    def _first_row(self, number: int) -> int:
        cycles, place = divmod(number, len(self._offsets) - 1)
        return min(cycles * self._offsets[-1] + self._offsets[place], len(self.table))

    def read(self, start: int, stop: int, columns: Sequence[str] = ()) -> Iterator[Row]:
        """Return the documents from number `start` up to `stop`, each joined into one row."""
        edges = list(map(self._first_row, range(start, min(stop, self.count) + 1)))
        rows: list[Row] = []
        while edges and edges[0] + len(rows) < edges[-1]:
            at = edges[0] + len(rows)
            number = bisect_right(self._starts, at) - 1
            batch = self._batches[number].slice(at - self._starts[number], edges[-1] - at)
            rows += (batch.select(columns) if columns else batch).to_pylist()
        real = map(in_real_text, rows)
        return (join_rows(list(islice(real, b - a))) for a, b in itertools.pairwise(edges))


class TableExamples:
    """The fast path: the batcher sees lengths, and Docs are built only for this rank's shares."""

    def __init__(
        self,
        rows: StagedRows,
        reading: dict[str, Any],
        blank: Callable[[], Language] | None,
        tick: Callable[[], None],
        kind: type[Example] = Example,
        collective: Collective | None = None,
    ) -> None:
        """`reading` is the corpus's block of the config, and `blank` makes a bare tokenizer."""
        self.rows = rows
        self._kind = kind
        self._rules = reading.get("gold_preproc", False), reading.get("max_length", 0)
        self.is_one_to_one = not any(self._rules) and blank is not None
        """Whether each document is one example, so that none need be looked at before its batch."""
        self.arrays: KeptArrays | None = None
        """The examples as arrays, if the pipeline can learn from those."""
        self._blank = blank
        self._bare: Language | None = None
        self._most_strings = 0
        self._tick = tick
        self._collective = collective
        self._kept: list[tuple[int, int, Example]] = []
        self._kept_rows = self._kept_tokens = 0
        # For each example: its row, its place among that row's examples, and its length, or 0.
        self._index: tuple[Sequence[int], Sequence[int], Any] | None = None

    def use_arrays(self, nlp: Language, updater: "ArrayUpdater") -> None:
        """Provide the examples as `arrays` too, if each is one document."""

        def example(number: int) -> Example:
            if number < len(self._kept):
                return self._kept[number][2]
            (made,) = self.some(self._maker(nlp), [number])
            return made

        if self.is_one_to_one:
            self.arrays = KeptArrays(updater, self.rows.take, example)

    def scan(self, nlp: Language) -> Iterator[Example]:
        """Yield every example in the corpus's order. The first whole scan also indexes them."""
        index = array("q"), array("i"), array("i")
        for row, place, example in self._numbered(nlp):
            if self._index is None:
                for column, value in zip(index, (row, place, len(example)), strict=True):
                    column.append(value)
            yield example
        self._index = self._index or index

    def some(self, nlp: Language, numbers: Iterable[int]) -> Iterator[Example]:
        """Yield the examples of the numbered documents."""
        for number in numbers:
            yield from self._build(nlp, *self.rows.read(number, number + 1))

    def epoch(self, nlp: Language, shuffle: bool) -> Iterator[Stub]:
        """Return an epoch's items for the batcher, which are a `Stub` for each example."""
        if self._index is None and not self.is_one_to_one:
            for _ in self.scan(nlp):  # A whole scan makes the index.
                pass
        elif self._index is None and not self.arrays:
            for row, _, _ in self._numbered(nlp):  # This keeps the first examples.
                if row >= self._kept_rows:
                    break
        if self._index is None:
            count = self.rows.count
            known = numpy.zeros(count, "int32")
            known[: len(self._kept)] = [len(example) for *_, example in self._kept]
            self._index = range(count), bytes(count), known
        lengths = self._index[2]
        order = numpy.random.permutation(len(lengths)) if shuffle else numpy.arange(len(lengths))
        return self._stubs(nlp, order, lengths)

    def _stubs(self, nlp: Language, order: numpy.ndarray, lengths: Any) -> Iterator[Stub]:
        """Yield the stubs in this order, and find their lengths where those are unknown.

        Ranks go through the batches together, and so share the tokenizing of what is next.
        """
        group = self._collective
        rank, size = (group.rank, group.size) if group else (0, 1)
        for start in range(0, len(order), MEASURED_DOCS * size):
            ahead = order[start : start + MEASURED_DOCS * size].tolist()
            unknown = [index for index in ahead if not lengths[index]]
            if unknown and self.arrays:
                lengths[unknown] = self.arrays.lengths(unknown)
                self._tick()
            elif unknown:
                measured = (self._length(nlp, index) for index in unknown[rank::size])
                own = array("i", measured).tobytes()
                everyone = group.allgather(own) if group else [own]
                for other, data in enumerate(everyone):
                    lengths[unknown[other::size]] = numpy.frombuffer(data, "int32")
            yield from (Stub(index, int(lengths[index])) for index in ahead)

    def _length(self, nlp: Language, number: int) -> int:
        self._tick()
        columns = [name for name in _OF_TEXT if name in self.rows.table.column_names]
        (row,) = self.rows.read(number, number + 1, columns)
        return len(unannotated_doc(self._maker(nlp), row) if row.get("spaces") else row["words"])

    def example(self, nlp: Language, item: Any) -> Example:
        """Return a stub's example, which is built now unless it is one of those kept."""
        if item.index < len(self._kept):
            return self._kept[item.index][2]
        assert self._index
        row, place = self._index[0][item.index], self._index[1][item.index]
        return next(islice(self._build(nlp, *self.rows.read(row, row + 1)), place, None))

    def is_built_on_demand(self, item: Any) -> bool:
        """Say whether a stub's example is built for each use, rather than kept."""
        return item.index >= len(self._kept)

    def _build(self, nlp: Language, row: Row) -> Iterator[Example]:
        examples = examples_of(nlp, [to_doc(nlp.vocab, row)], *self._rules)
        return examples if self._kind is Example else (self._kind(eg.x, eg.y) for eg in examples)

    def _maker(self, nlp: Language) -> Language:
        """Return the pipeline for Docs that are not kept, which is a bare one if possible.

        The trained pipeline's own vocabulary would remember every word of the corpus for good.
        """
        if self._blank and (not self._bare or len(self._bare.vocab.strings) > self._most_strings):
            self._bare = self._blank()
            self._most_strings = len(self._bare.vocab.strings) + NEW_STRINGS // 2
        return self._bare or nlp

    def _numbered(self, nlp: Language) -> Iterator[tuple[int, int, Example]]:
        first = self._kept_rows
        for row, place, example in self._kept[:]:
            self._tick()
            yield row, place, example
        for start in range(first, self.rows.count, 128):
            for number, values in enumerate(self.rows.read(start, start + 128), start):
                self._tick()
                keep = number == self._kept_rows and self._kept_tokens < KEPT_TOKENS
                examples = list(self._build(nlp if keep else self._maker(nlp), values))
                if keep:
                    self._kept += [(number, *placed) for placed in enumerate(examples)]
                    self._kept_tokens += sum(map(len, examples))
                    self._kept_rows += 1
                for place, example in enumerate(examples):
                    yield number, place, example


Examples = ReaderExamples | TableExamples


def staged(
    view: CorpusView, name: str, collective: Collective, tick: Callable[[], None]
) -> pa.Table:
    """Return the corpus as a table that is mapped from one file for each host's ranks.

    `name` is unique to this group, and cannot be guessed by other users of the host.
    """
    path = os.path.join(tempfile.gettempdir(), f"oarlock-{name}.arrow")
    columns = list(DOC_COLUMNS)
    if view.real_text:
        columns += SOURCE_COLUMNS
    try:
        with suppress(FileExistsError):
            handle = os.open(
                path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o600
            )
            schema = pa.schema([SCHEMA.field(column) for column in columns])
            with open(handle, "wb") as file, pa.ipc.new_file(file, schema) as writer:
                for table in view.corpus.tables(columns):
                    writer.write_table(table.cast(schema))
                    tick()
        collective.barrier()
        table = pa.ipc.open_file(pa.memory_map(path)).read_all()
        collective.barrier()
    finally:
        # The mapping outlives the name, and so nothing is left behind by a kill.
        with suppress(OSError):
            os.unlink(path)
    return table.select([column for column in columns if table[column].null_count < len(table)])
