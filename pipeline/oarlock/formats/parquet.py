"""Parquet tables, Hugging Face's among them, and the parts of another corpus."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from oarlock.corpus.manifest import row_range, to_rows
from oarlock.corpus.schema import FIRST_COLUMNS
from oarlock.errors import InputError, machine_fault
from oarlock.formats.keys import LABEL_KEYS
from oarlock.formats.record import Entry, Layout, ReadOptions, Record
from oarlock.formats.sources import Source
from oarlock.formats.view import View

ENTRY = Entry.ROW
OPTIONS = ()
MAGIC = b"PAR1"


@contextmanager
def _opened(source: Source) -> Iterator[pq.ParquetFile]:
    try:
        with source.open() as stream:
            yield pq.ParquetFile(stream if stream.seekable() else io.BytesIO(stream.read()))
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise machine_fault(error) or InputError(
            f"{source} is not a whole Parquet file ({error}). Copy it again."
        ) from None


def is_corpus_part(source: Source) -> bool:
    """Say whether a Parquet file is a part of an Oarlock corpus."""
    with _opened(source) as file:
        return file.schema_arrow.names[: len(FIRST_COLUMNS)] == FIRST_COLUMNS


def settle(source: Source, layout: Layout, options: ReadOptions) -> Layout:
    """Note that the file is a corpus's part, or else find any names of its class numbers."""
    if is_corpus_part(source):
        return replace(layout, details={"corpus": True})
    with _opened(source) as file:
        schema = file.schema_arrow
    chosen = [name.lower() for name in options.label_columns]
    names = _class_names(schema, chosen or ["ner_tags", "ner", "tags", *LABEL_KEYS])
    return replace(layout, details={"names": names})


def _class_names(schema: pa.Schema, columns: list[str]) -> list[str]:
    """Return the class names that Hugging Face stores for the first of these columns it has."""
    try:
        features = orjson.loads(schema.metadata[b"huggingface"])["info"]["features"]
        by_name = {name.lower(): feature for name, feature in features.items()}
        feature = next(by_name[column] for column in columns if column in by_name)
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return [str(name) for name in feature["names"]]
    except (TypeError, LookupError, ValueError, StopIteration, AttributeError):
        return []


def scan(view: View) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row in the view. A row's number stands in for its line."""
    with _opened(view.source) as file:
        wanted = view.rows(file.metadata.num_rows)
        number = wanted.start
        for table in row_range(file, wanted.start, wanted.stop):
            for batch in table.to_batches(1024):
                for row in to_rows(batch):
                    number += 1
                    yield number, row


def load(raw: dict[str, Any], layout: Layout) -> Any:
    """Return a corpus's row as a finished record, and any other row as it is."""
    if layout.details.get("corpus"):
        row = {name: value for name, value in raw.items() if value is not None}
        return Record(text=raw["text"], row=row)
    return raw
