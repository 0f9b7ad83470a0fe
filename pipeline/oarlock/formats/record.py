"""What every reader yields, and what it is told about a file."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from oarlock.errors import InputError

MAX_RECORD_BYTES = 16 << 20
TOO_LARGE = f"the record is over {MAX_RECORD_BYTES >> 20} MB. Split it into smaller ones"
NESTED = "lies inside another. Both are kept as spans, and the longer one is the entity"
NOT_ACCEPTED = "not-accepted"
"""The kind of problem of a record that an annotator has rejected or passed over."""


class Entry(Enum):
    """The places at which a worker can start to read a file of some format."""

    LINE = "at any line"
    BLOCK = "after a blank line"
    ROW = "at any row, by its number"
    START = "only from its start"


@dataclass(frozen=True)
class ReadOptions:
    """The user's options for reading files. Whatever they leave open is detected."""

    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    text_column: str | None = None
    label_columns: tuple[str, ...] = ()
    label_names: tuple[str, ...] = ()
    text_only: bool = False
    """Read no labels from objects and tables: they are columns to keep, like any other."""


@dataclass(frozen=True)
class Layout:
    """How one file is read: its format, its encoding, and what its reader has settled.

    It holds only what JSON can, because it is stored with the finished ranges.
    """

    format: str
    encoding: str = "utf-8"
    seekable: bool = False
    """A byte offset leads to a line if the file is not compressed or UTF-16, and has LF endings."""
    details: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class Problem(NamedTuple):
    """Something that is wrong with a record, as a short kind and a description for the user."""

    kind: str
    detail: str


class Remark(Problem):
    """Something that is worth knowing of a record, though nothing of it is lost or changed."""


class CharSpan(NamedTuple):
    """A labelled span, by its character offsets in a record's text."""

    start: int
    end: int
    label: str
    quote: str | None = None
    """The span's text, where the file repeats it."""
    kb_id: str | None = None


@dataclass(slots=True)
class Record:
    """One document as its file gives it, before it is tokenized and its spans are aligned."""

    text: str | None = None
    row: dict[str, Any] = field(default_factory=dict)
    """Corpus columns that the file gives directly. With `words`, the record needs no tokenizer."""
    tokens: list[tuple[int, int]] | None = None
    """The file's own tokens, as offsets into `text`."""
    spans: list[CharSpan] | None = None
    groups: dict[str, list[CharSpan]] | None = None
    unknown: list[tuple[int, int]] = field(default_factory=list)
    """The character ranges in which entities are not annotated."""
    cats: dict[str, float] | None = None
    only_positive: bool = False
    """`cats` lists the labels that apply, so every other label of the corpus does not."""
    counts_utf16: bool = False
    """Whether it has the shape of doccano's records, whose offsets count UTF-16 units."""
    is_submitted: bool = False
    """Whether the file says that someone has finished it, if only without any label."""
    problems: list[Problem] = field(default_factory=list)
    edited: frozenset[str] = frozenset()
    """The record's labels that an option has renamed or dropped."""


class Rejected(Exception):
    """The record is left out, and reported."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(kind, detail)
        self.problem = Problem(kind, detail)


class Declined(Rejected):
    """An annotator has rejected the record. As a correction, that removes it from the data."""

    def __init__(self, record: Record) -> None:
        super().__init__(NOT_ACCEPTED, "the annotator answered 'reject'")
        self.record = record


class Dropped(Rejected):
    """The record is left out because the user has asked for that."""


class NotAnnotations(InputError):
    """The file is in no format that Oarlock reads. Inside a folder it is skipped and reported."""


def shown(value: Any) -> str:
    """Return the `repr` of a value from a file, cut short enough for a message."""
    try:
        text = repr(value)
    except (RecursionError, ValueError):
        return "a value too large to show"
    return text if len(text) <= 60 else f"{text[:57]}..."
