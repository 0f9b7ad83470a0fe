"""The columns of a corpus. A null, of a whole column or of one token, means "not annotated"."""

from collections.abc import Sequence
from hashlib import blake2b
from itertools import accumulate, repeat
from operator import add
from typing import Any

import pyarrow as pa

Row = dict[str, Any]

_STRINGS = pa.list_(pa.string())
_PLACE = [("start", pa.int32()), ("end", pa.int32()), ("label", pa.string())]
_SPAN = pa.struct([*_PLACE, ("kb_id", pa.string()), ("id", pa.string())])
_GROUP = pa.struct([("name", pa.string()), ("spans", pa.list_(_SPAN)), ("attrs", pa.binary())])
_CATEGORY = pa.struct([("label", pa.string()), ("value", pa.float64())])
_PREDICTION = pa.struct([("kind", pa.string()), *_PLACE, ("score", pa.float64())])

SCHEMA = pa.schema(
    [
        ("text", pa.string()),
        ("words", _STRINGS),
        ("spaces", pa.list_(pa.bool_())),
        ("ents", _STRINGS),
        ("ent_kb_ids", _STRINGS),
        ("ent_ids", _STRINGS),
        ("tags", _STRINGS),
        ("pos", _STRINGS),
        ("morphs", _STRINGS),
        ("lemmas", _STRINGS),
        ("norms", _STRINGS),
        ("heads", pa.list_(pa.int32())),
        ("deps", _STRINGS),
        ("sent_starts", pa.list_(pa.bool_())),
        ("spans", pa.list_(_GROUP)),
        ("cats", pa.list_(_CATEGORY)),
        ("user_data", pa.binary()),
        ("id", pa.string()),
        ("meta", pa.string()),
        ("file", pa.string()),
        ("line", pa.int64()),
        ("text_hash", pa.uint64()),
        ("document_hash", pa.uint64()),
        ("source_text", pa.string()),
        ("source_starts", pa.list_(pa.int32())),
        ("predictions", pa.list_(_PREDICTION)),
        ("doubt", pa.float64()),
    ]
)
FIRST_COLUMNS = SCHEMA.names[: SCHEMA.names.index("text_hash") + 1]
"""Every corpus has these columns. A later column that is missing counts as null throughout."""

TOKEN_COLUMNS = SCHEMA.names[1 : SCHEMA.names.index("spans")]
DOC_COLUMNS = SCHEMA.names[: SCHEMA.names.index("id")]
"""A spaCy Doc is built from these columns."""
ANNOTATIONS = ("ents", "spans", "cats", "tags", "pos", "morphs", "lemmas", "deps", "sent_starts")
SPANS_KEY = "sc"
LABELLED_BY = "labelled_by"
"""The key, in a row's `meta` and `user_data`, that names the teacher whose labels the row has."""


def hash_of(data: bytes) -> int:
    """Return a 64-bit hash that is the same in every process."""
    return int.from_bytes(blake2b(data, digest_size=8).digest(), "little")


def entities(tags: list[str | None]) -> list[tuple[int, int, str]]:
    """Return the start, end and label of each entity in a row's IOB2 tags, counting tokens."""
    spans: list[tuple[int, int, str]] = []
    for index, tag in enumerate(tags):
        if tag is None or len(tag) < 3:
            continue
        if tag[0] == "I" and spans and spans[-1][1:] == (index, tag[2:]):
            spans[-1] = (spans[-1][0], index + 1, tag[2:])
        else:
            spans.append((index, index + 1, tag[2:]))
    return spans


def joined(words: list[str], spaces: list[bool] | None) -> str:
    """Return the text of the words. If `spaces` is None, a space stands between every two."""
    if spaces is None:
        return " ".join(words)
    return "".join([w + " " if space else w for w, space in zip(words, spaces, strict=True)])


def token_starts(row: Row) -> list[int]:
    """Return the offset in the text at which each word starts."""
    # A word's width includes the space after it, for which True counts as 1.
    widths = map(add, map(len, row["words"]), row.get("spaces") or repeat(1))
    starts = list(accumulate(widths, initial=0))
    del starts[-1]
    return starts


def offsets(row: Row) -> tuple[list[int], list[int]]:
    """Return the offsets in the text at which the words start, and those at which they end."""
    starts = token_starts(row)
    return starts, list(map(add, starts, map(len, row["words"])))


def to_batch(rows: list[Row], schema: pa.Schema = SCHEMA) -> pa.RecordBatch:
    """Return the rows as an Arrow batch, with nulls for the columns that a row lacks."""
    present = set().union(*rows)
    columns = []
    for field in schema:
        if field.name in present:
            values = list(map(dict.get, rows, repeat(field.name)))
            columns.append(pa.array(values, field.type))
        else:
            columns.append(pa.nulls(len(rows), field.type))
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def completed(table: pa.Table, columns: Sequence[str]) -> pa.Table:
    """Return exactly these columns of a table, with nulls for any that it lacks."""
    for name in columns:
        if name not in table.column_names:
            field = SCHEMA.field(name)
            table = table.append_column(field, pa.nulls(len(table), field.type))
    return table.select(columns)
