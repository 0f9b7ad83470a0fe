"""Costs that a process which only converts records can do without."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

OBJECTS_BETWEEN_COLLECTIONS = 50_000


class _WithoutPandas:
    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def keep_pandas_unloaded() -> None:
    """Arrow's first array loads pandas, for 40 MB, only to ask whether it was given a Series.

    It asks once. Whatever needs pandas later, such as `to_pandas`, still imports it.
    """
    absent = _WithoutPandas()
    sys.meta_path.insert(0, absent)
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(absent)


@contextmanager
def rare_collections() -> Iterator[None]:
    """Rows hold no cycles, but live long enough to make Python search all its objects for some."""
    before = gc.get_threshold()
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*before)
