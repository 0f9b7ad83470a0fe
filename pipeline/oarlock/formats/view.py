"""The lines of a file, or of the records that start in one byte range of it."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import IO

from oarlock.errors import InputError
from oarlock.formats.record import MAX_RECORD_BYTES, Entry, Layout
from oarlock.formats.sources import Source

OVERSIZE = "\0oversize"
"""This stands for a line over the size limit, which is never held in memory."""
BLANK = " \t\r\n\ufeff"
MOST_BLANK = 1_000_000
_HEAD_CHARACTERS = 1 << 16
_CONTEXT = 1 << 12


@dataclass(frozen=True)
class View:
    """A file, or the byte range of it from `start` to `stop`, as a reader sees it."""

    source: Source
    layout: Layout
    start: int = 0
    stop: int | None = None
    """This is None for the whole file."""
    entry: Entry = Entry.START

    def lines(self) -> Iterator[tuple[int, str]]:
        """Return the lines with their endings, numbered from 1 at the line that holds `start`."""
        return self._decoded(by_line=True) if self.stop is None else self._ranged(self.stop)

    def head(self, count: int) -> list[str]:
        """Return the first `count` lines without their endings, or fewer if they are long."""
        lines = []
        size = 0
        for _, line in islice(self.lines(), count):
            lines.append(line.rstrip("\r\n"))
            size += len(line)
            if size > _HEAD_CHARACTERS and len(lines) > 2:
                break
        return lines

    def text(self) -> Iterator[str]:
        """Return the text of the whole file, in blocks."""
        return (block for _, block in self._decoded(by_line=False))

    def line_breaks(self) -> int:
        """Return how many lines end in the range.

        The running sum over a file's ranges turns their line numbers into the file's.
        """
        assert self.stop is not None
        with self.source.open() as stream:
            stream.seek(self.start)
            sizes = [min(1 << 20, self.stop - at) for at in range(self.start, self.stop, 1 << 20)]
            return sum(stream.read(size).count(b"\n") for size in sizes)

    def rows(self, count: int) -> range:
        """Return which of `count` rows are in the range, as if spread evenly over the bytes."""
        size = max(self.source.size, 1)
        stop = size if self.stop is None else self.stop
        return range(_divide_up(self.start * count, size), _divide_up(stop * count, size))

    def _decoded(self, by_line: bool) -> Iterator[tuple[int, str]]:
        """Yield the whole file as numbered lines, or as numbered blocks of text."""
        with self.source.open() as stream:
            text = io.TextIOWrapper(stream, self.layout.encoding, "surrogateescape", newline="")
            number = blank = 0
            try:
                while True:
                    line = text.readline(MAX_RECORD_BYTES) if by_line else text.read(1 << 18)
                    if not line:
                        return
                    number += 1
                    if line.isspace():
                        blank += 1
                        if blank > MOST_BLANK:
                            self._check_filled(number, blank)
                    if len(line) == MAX_RECORD_BYTES and line[-1] not in "\r\n":
                        while (rest := text.readline(1 << 20)) and rest[-1] not in "\r\n":
                            pass
                        line = OVERSIZE
                    if by_line or number == 1:
                        line = line.removeprefix("\ufeff")
                    yield number, line
            except UnicodeError:
                raise InputError(
                    f"{self.source}, after line {number}: this is not {self.layout.encoding}. "
                    "Name the file's encoding with --encoding."
                ) from None

    def _check_filled(self, number: int, blank: int) -> None:
        """Refuse a file of nearly only blank lines: a megabyte of gzip can hold a billion."""
        if blank > 0.99 * number:
            raise InputError(
                f"{self.source}, line {number}: over {MOST_BLANK:,} lines, and 99% of all so far, "
                "are empty. Remove them."
            )

    def _ranged(self, stop: int) -> Iterator[tuple[int, str]]:
        """Yield the numbered lines of the records that start in the byte range."""
        with self.source.open() as raw_stream:
            # Remote files of fsspec have no `readline` that takes a limit.
            local = self.source.location.is_local
            stream = raw_stream if local else io.BufferedReader(raw_stream)  # type: ignore[type-var]
            position, number, in_block = self._enter(stream)
            by_block = self.entry is Entry.BLOCK
            # A block that began before the range belongs to the range in which it began.
            foreign = by_block and in_block
            while position < stop or (by_block and in_block and not foreign):
                raw, size = _read_line(stream)
                if not size:
                    return
                line = raw.decode(self.layout.encoding, "surrogateescape").removeprefix("\ufeff")
                position += size
                in_block = bool(line.strip(BLANK))
                foreign = foreign and in_block
                if not foreign:
                    yield number, line
                number += 1

    def _enter(self, stream: IO[bytes]) -> tuple[int, int, bool]:
        """Go to the first line that starts in the range.

        Return that line's position and number, and whether the line before it holds anything.
        """
        if not self.start:
            return 0, 1, False
        stream.seek(self.start - 1)
        _, size = _read_line(stream)
        position = self.start - 1 + size
        before = b""
        back = 0
        while back < position and b"\n" not in before[:-1] and not before.strip(b" \t\r\n"):
            back = min(max(back * 2, _CONTEXT), position)
            stream.seek(position - back)
            before = stream.read(back)
        stream.seek(position)
        previous = before[:-1].rpartition(b"\n")[2] + before[-1:]
        filled = previous.decode(self.layout.encoding, "surrogateescape").strip(BLANK)
        # Line 1 is the one that holds `start`, and it was skipped unless it begins there.
        number = 1 if size == 1 else 2
        return position, number, bool(filled)


def _divide_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def _read_line(stream: IO[bytes]) -> tuple[bytes, int]:
    """Return the next line, or `OVERSIZE` if it is too long, and its real size in bytes."""
    raw = stream.readline(MAX_RECORD_BYTES)
    size = len(raw)
    if size < MAX_RECORD_BYTES or raw.endswith(b"\n"):
        return raw, size
    while rest := stream.readline(1 << 20):
        size += len(rest)
        if rest.endswith(b"\n"):
            break
    return OVERSIZE.encode(), size


def blocks(view: View) -> Iterator[tuple[int, list[str]]]:
    """Yield each block of lines between blank ones, without endings, and its first line number."""
    block: list[str] = []
    first = size = 0
    for number, line in view.lines():
        if not line.strip(BLANK):
            if block:
                yield first, block
            block = []
            size = 0
            continue
        if not block:
            first = number
        size += MAX_RECORD_BYTES if line == OVERSIZE else len(line)
        if size < MAX_RECORD_BYTES:
            block.append(line.rstrip("\r\n"))
        else:
            block = [OVERSIZE]
    if block:
        yield first, block
