"""A corpus as an uncompressed Arrow file, written once on each host and mapped by its ranks."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress

import pyarrow as pa

from oarlock.collective.interface import Collective
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.schema import DOC_COLUMNS, SCHEMA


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
