"""Frames, Docs, a `Language` and a `Config` become files, which every worker can read."""

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from typing import Any

from oarlock import log
from oarlock.errors import InputError, describe
from oarlock.storage.location import Location, copy_folder, unique_name

_DATA = (
    *("train", "dev", "test", "unlabelled", "corrections"),
    *("inputs", "data", "paths.train", "paths.dev"),
)
_MODELS = ("model", "model_a", "model_b", "base", "teacher")
_FRAME_CLASSES = {
    "pandas": {"pandas.DataFrame", "pandas.Series"},
    "dask": {"dask.DataFrame", "dask.Series"},
    "arrow": {"pyarrow.Table", "pyarrow.RecordBatch"},
    "datasets": {"datasets.Dataset"},
}
BATCH_ROWS = 5000


def kind_of(value: Any) -> str | None:
    """Return the library of a frame, or None if the value is no frame. No library is imported."""
    names = {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in type(value).__mro__}
    return next((kind for kind, classes in _FRAME_CLASSES.items() if names & classes), None)


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Say whether the value is of a module's class, without importing the module."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def as_table(frame: Any) -> Any:
    """Return a frame as it is, and a series as a frame with the one column `text`."""
    return frame.to_frame("text") if getattr(frame, "ndim", 2) == 1 else frame


def own_client(options: Mapping[str, Any]) -> Any:
    """Return the client to compute a Dask frame on, or None if there is none.

    It is the client in the options or, unless they name a cluster, Dask's default client.
    """
    if options.get("client") or options.get("cluster") or "distributed" not in sys.modules:
        return options.get("client")
    try:
        return sys.modules["distributed"].default_client()
    except ValueError:
        return None


@contextmanager
def as_files(options: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the options with paths in place of objects. The files last as long as the block."""
    with ExitStack() as stack:
        staging = Staging(options, stack)
        staged = {name: staging.path_of(name, value) for name, value in options.items()}
        if staging.client:
            staged["client"] = staging.client
        yield staged


class Staging:
    """A temporary folder for the objects among a call's options, deleted when `stack` closes."""

    def __init__(self, options: Mapping[str, Any], stack: ExitStack) -> None:
        self.client = None
        self._options = options
        self._stack = stack
        self._folder: Location | None = None

    def path_of(self, name: str, value: Any) -> Any:
        """Save an option's object and return its path. Any other value is returned as it is."""
        if (
            name in ("data", "overrides")
            and isinstance(value, dict)
            and not _is_instance(value, "datasets", "DatasetDict")
        ):
            return {key: self.path_of(key, inner) for key, inner in value.items()}
        if name == "config" and isinstance(value, dict):
            from thinc.api import Config

            file = self.place("config.cfg")
            config = value if isinstance(value, Config) else Config(value)
            file.write(config.to_str().encode())
            return file.url
        if name in _MODELS and _is_instance(value, "spacy.language", "Language"):
            with log.phase("Saving the model"), tempfile.TemporaryDirectory() as draft:
                value.to_disk(draft)
                folder = self.place(name)
                copy_folder(Location.of(draft), folder)
            return folder.url
        if (
            name in _DATA
            and (kind_of(value) or isinstance(value, Iterable))
            and not isinstance(value, str)
        ):
            return self._data(name.removeprefix("paths."), value)
        return value

    def place(self, name: str) -> Location:
        """Return the location for a staged file or folder of this name.

        If the call has an output, it is beside that and the same each time, so that work is reused.
        """
        if self._folder is None:
            is_shared = self.client or self._options.get("client") or self._options.get("cluster")
            if output := self._options.get("output"):
                location = Location.of(output)
                self._folder = location.parent / f".{location.name}.inputs"
            else:
                parent = Location.of(os.getcwd() if is_shared else tempfile.gettempdir())
                self._folder = parent / f".oarlock-{unique_name()}"
            self._folder.remove()
            self._stack.callback(self._folder.remove)
        return self._folder / name

    def _data(self, name: str, value: Any) -> Any:
        """Save a frame or Docs and return the path. Paths are returned as a list."""
        if kind := kind_of(value):
            with log.phase(f"Reading the {name} frame"):
                return self._frame(name, kind, as_table(value))
        if isinstance(value, Mapping) or _is_instance(value, "spacy.tokens", "Doc"):
            raise InputError(
                f"{name} is a {type(value).__name__}. Give one frame, or a list of Docs."
            )
        items = iter(value)
        first = list(islice(items, 1))
        if first and _is_instance(first[0], "spacy.tokens", "Doc"):
            return self._docs(name, chain(first, items))
        if first and not isinstance(first[0], str | os.PathLike):
            raise InputError(
                f"{name} holds a {type(first[0]).__name__}. Give paths, Docs or one frame."
            )
        return [*first, *items]

    def _frame(self, name: str, kind: str, frame: Any) -> str:
        if kind == "dask":
            import dask

            self.client = own_client(self._options)
            target = self.place(name)
            write = dask.delayed(_write_lines)
            writes = [
                write(partition, target / f"{number:06}.jsonl")
                for number, partition in enumerate(frame.to_delayed())
            ]
            settings = {"scheduler": self.client} if self.client else {}
            rows = sum(dask.compute(*writes, **settings))
        elif kind == "pandas":
            target = self.place(f"{name}.jsonl")
            rows = _write_lines(frame, target)
        else:
            import pyarrow as pa
            import pyarrow.parquet as pq

            target = self.place(f"{name}.parquet")
            with target.writing(durable=False) as stream:
                if kind == "datasets":  # Its own writer keeps the names of the classes.
                    frame.to_parquet(stream)
                else:
                    pq.write_table(pa.table(frame), stream, row_group_size=BATCH_ROWS)
            rows = len(frame)
        if not rows:
            raise InputError(f"The {name} frame has no rows.")
        return target.url

    def _docs(self, name: str, docs: Iterator[Any]) -> str:
        from spacy.tokens import DocBin

        folder = self.place(name)
        with log.phase(f"Reading the {name} Docs", unit="documents") as progress:
            while batch := DocBin(store_user_data=True, docs=islice(docs, BATCH_ROWS)):
                try:
                    (folder / f"{progress.done:010}.spacy").write(batch.to_bytes())
                except TypeError as error:
                    raise InputError(
                        f"spaCy cannot save the {name} Docs: {describe(error)}"
                    ) from None
                progress.done += len(batch)
        return folder.url


def _write_lines(frame: Any, file: Location) -> int:
    """Write each row of a pandas frame as a line of JSON, and return the number of rows.

    JSON is used because Arrow has no type for a span such as `[0, 3, "PER"]`.
    """
    if not frame.columns.is_unique:
        raise InputError("Two columns of the frame have one name. Rename or drop one.")
    if named := [name for name in frame.index.names if name and name not in frame.columns]:
        frame = frame.reset_index(named)
    if len(frame):
        settings = {"date_format": "iso", "double_precision": 15, "default_handler": _plain}
        with file.writing(durable=False) as stream:
            for start in range(0, len(frame), BATCH_ROWS):
                batch = frame.iloc[start : start + BATCH_ROWS]
                stream.write(batch.to_json(orient="records", lines=True, **settings).encode())
    return len(frame)


def _plain(value: Any) -> Any:
    """Return what JSON can hold for a value that pandas cannot write, such as NumPy's strings."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return sorted(value, key=str) if isinstance(value, set | frozenset) else str(value)


@contextmanager
def mappable(source: Any, output: Any, client: Any) -> Iterator[Any]:
    """Yield the source in a form that `map` takes: an Arrow table, or Parquet files."""
    import pyarrow as pa

    with ExitStack() as stack:
        if (kind := kind_of(source)) == "dask":
            folder = Staging({"output": output}, stack).place("source")
            as_table(source).to_parquet(
                folder.url,
                write_index=False,
                name_function="{:06}.parquet".format,
                compute_kwargs={"scheduler": client} if client else None,
            )
            source = folder.url
        elif kind == "pandas":
            source = pa.Table.from_pandas(as_table(source), preserve_index=False)
        elif kind == "datasets":
            source = source.with_format("arrow")[:]
        yield source
