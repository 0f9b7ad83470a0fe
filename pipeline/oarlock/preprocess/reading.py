"""The main pass: chunks of files to pieces."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, Protocol

from oarlock.corpus.schema import Row
from oarlock.formats.detect import READERS, detect
from oarlock.formats.record import (
    NOT_ACCEPTED,
    Dropped,
    Entry,
    Layout,
    NotAnnotations,
    Problem,
    ReadOptions,
    Record,
    Rejected,
    Remark,
)
from oarlock.formats.view import View
from oarlock.model.device import Device
from oarlock.patches.imports import keep_pandas_unloaded
from oarlock.preprocess.pieces import (
    PieceWriter,
    key_of,
    new_piece,
    rare_collections,
)
from oarlock.preprocess.survey import Item, entry_of, surveyed
from oarlock.runtime.journal import Segment, Segments, noted, piece_name
from oarlock.runtime.partitions import Chunk, Partition
from oarlock.storage.location import Location

CHARACTERS_PER_TOKEN = 10
"""About twice the usual, so that a group of rows fills two of a model's batches."""


class Conversion(Protocol):
    """What a record becomes: a row with its own annotation, or with a model's."""

    @property
    def isolation(self) -> str:
        """The name of the user's code that it loads. See `Task.isolation`."""

    @property
    def digest(self) -> str:
        """A fingerprint of the settings that decide which rows a record gives."""

    def describe(self) -> dict[str, Any]:
        """Return the entries that it adds to the manifest."""

    def prepare(self, needs_tokens: bool) -> None:
        """Load what is needed. `needs_tokens` says that some files come without tokens."""

    def convert(self, record: Record) -> list[Row]:
        """Return a record's rows, which are none if it is dropped, or raise `Rejected`."""

    def finish(self, rows: list[Row]) -> list[Row]:
        """Do the work that is faster on several rows at once, and return a row for each."""


@dataclass(frozen=True)
class ReadTask:
    """Reads chunks of files. Its inputs are the surveys of the large ones among them."""

    folder: Location
    mark: str
    options: ReadOptions
    conversion: Conversion
    needs_tokens: bool
    predicts: bool = False
    """Whether a model runs. Its garbage may be large, so collections must not be put off."""

    @property
    def isolation(self) -> str:
        """The name of the user's code that the conversion loads. See `Task.isolation`."""
        return self.conversion.isolation

    def prepare(self) -> None:
        """Prepare the conversion and, unless a model runs, keep Arrow from loading pandas."""
        self.conversion.prepare(self.needs_tokens)
        if not self.predicts:
            keep_pandas_unloaded()

    def run(self, partition: Partition, *surveys: list[Segment]) -> list[Segment]:
        """Write the partition's piece, and return a segment for each chunk."""
        with nullcontext() if self.predicts else rare_collections():
            return self._piece(partition, surveys, None)

    def give_up(self, chunk: Chunk, cause: str, *surveys: list[Segment]) -> list[Segment]:
        """Write a piece in which the chunk's record is rejected."""
        detail = f"the process that read this record {cause}, twice"
        return self._piece([chunk], surveys, Problem("crash", detail))

    def _piece(
        self, partition: Partition, surveys: Iterable[list[Segment]], crash: Problem | None
    ) -> list[Segment]:
        name = piece_name(self.mark, partition)
        survey_segments = Segments(chain(*surveys))
        if finished := noted(self.folder, name):
            return finished
        with new_piece(self.folder, name) as piece:
            return [
                self._read(surveyed(chunk.item, survey_segments, self.folder), chunk, piece, crash)
                for chunk in partition
            ]

    def _read(self, item: Item, chunk: Chunk, piece: PieceWriter, crash: Problem | None) -> Segment:
        tally = _Tally(piece, self.conversion, str(item.source))
        facts: dict[str, Any] = {}
        try:
            layout = item.layout or detect(item.source, self.options)
        except NotAnnotations as error:
            if item.source.named:
                raise
            facts["skipped"] = str(error)
        else:
            view = _view(item, layout, chunk)
            parse = READERS[layout.format].parse
            for line, raw in _raw_records(item, view, chunk):
                if crash:
                    tally.reject(line, crash)
                else:
                    tally.add(line, parse, raw, layout)
            tally.flush()
            facts.update(
                format=layout.format, notes=layout.notes, categories=sorted(tally.categories)
            )
            if view.entry in (Entry.LINE, Entry.BLOCK):
                facts["lines"] = view.line_breaks()
        facts["edited"] = sorted(tally.edited)
        facts.update(tally.counts, problems=[tally.first_problem, len(piece.problems)])
        rows = len(piece.keys) - tally.first_row
        return Segment(item.key, chunk.start, chunk.stop, piece.name, tally.first_row, rows, facts)


def _view(item: Item, layout: Layout, chunk: Chunk) -> View:
    entry = entry_of(layout)
    if entry is Entry.START:
        return View(item.source, layout)
    return View(item.source, layout, chunk.start, chunk.stop, entry)


def _raw_records(item: Item, view: View, chunk: Chunk) -> Iterator[tuple[int, Any]]:
    scan = READERS[view.layout.format].scan
    if item.spool is not None:
        with item.spool.open() as spool:
            spool.seek(max(chunk.start - 1, 0))
            if chunk.start:
                spool.readline()
            while spool.tell() < chunk.stop:
                yield json.loads(spool.readline())
    elif view.entry is Entry.START:
        # The file is small and was not spooled: its nth record counts as starting at byte n.
        last = item.whole.stop - 1
        for position, record in enumerate(scan(view)):
            if chunk.start <= min(position, last) < chunk.stop:
                yield record
    else:
        yield from scan(view)


@dataclass
class _Tally:
    """Takes the records of one chunk, and accounts for each."""

    piece: PieceWriter
    conversion: Conversion
    file: str
    counts: Counter[str] = field(default_factory=Counter)
    categories: set[str] = field(default_factory=set)
    edited: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.first_row = len(self.piece.keys)
        self.first_problem = len(self.piece.problems)
        self._group: list[tuple[int, list[Row], list[Problem]]] = []
        self._characters = 0
        self._group_characters = CHARACTERS_PER_TOKEN * Device.current().batch_tokens

    def add(self, line: int, parse: Any, raw: Any, layout: Layout) -> None:
        try:
            record = parse(raw, layout)
            rows = self.conversion.convert(record)
        except Dropped as dropping:
            self._drop(line, dropping.problem)
            return
        except Rejected as rejection:
            self.reject(line, rejection.problem)
            return
        self.edited |= record.edited
        if record.spans:
            self.counts["spans"] += len(record.spans)
        if not rows:
            self._drop(line, Problem("unlabelled", "the record has no labels"))
            return
        self._group.append((line, rows, record.problems))
        for row in rows:
            self._characters += len(row["text"])
        if self._characters > self._group_characters:
            self.flush()

    def reject(self, line: int, problem: Problem) -> None:
        self.counts.update(("records", "rejected"))
        if problem.kind != NOT_ACCEPTED:
            self.counts["unusable"] += 1
        self._note(line, "rejected", problem)

    def _drop(self, line: int, problem: Problem) -> None:
        self.counts.update(("records", "dropped"))
        self._note(line, "dropped", problem)

    def flush(self) -> None:
        finished = iter(self.conversion.finish([row for _, rows, _ in self._group for row in rows]))
        for line, unfinished, problems in self._group:
            rows = list(islice(finished, len(unfinished)))
            try:
                keys = list(map(key_of, rows))
            except Rejected as rejection:
                self.reject(line, rejection.problem)
                continue
            for row, key in zip(rows, keys, strict=True):
                row["file"] = self.file
                for category in row.get("cats") or ():
                    self.categories.add(category["label"])
                if row.get("cats") and not row.get("only_positive"):
                    self.counts["partial_cats"] += 1
                self.piece.add(row, key, line)
            self.counts["records"] += 1
            if problems:
                self.counts["repaired"] += 1
                if all(isinstance(problem, Remark) for problem in problems):
                    self.counts["nested"] += 1
            for problem in problems:
                self._note(line, "kept" if isinstance(problem, Remark) else "repaired", problem)
        self._group = []
        self._characters = 0

    def _note(self, line: int, action: str, problem: Problem) -> None:
        detail = problem.detail.encode(errors="backslashreplace").decode()
        entry = {"line": line, "kind": problem.kind, "action": action, "detail": detail}
        self.piece.problems.append(entry)
