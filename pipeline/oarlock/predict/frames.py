"""`annotate` of a frame with no output: the same frame, with the predictions as further columns."""

import atexit
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from typing import Any

import orjson
import pyarrow as pa

from oarlock import log, spec
from oarlock.corpus.marks import ENTS, span_marks
from oarlock.errors import InputError, OarlockError
from oarlock.formats.in_memory import Staging, as_table, kind_of, own_client
from oarlock.formats.keys import TEXT_KEYS, listed
from oarlock.formats.record import Record, Rejected
from oarlock.formats.tools import class_columns, input_name, span_records
from oarlock.model.loading import ModelSpec
from oarlock.predict.columns import EXTENSION, check_columns, columns_for, drop_unsure
from oarlock.predict.predictor import Predictor
from oarlock.preprocess.convert import check_runs, text_of
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.dispatch import Pass, collect_partitions
from oarlock.runtime.graph import Graph
from oarlock.runtime.partitions import Chunk, Partition
from oarlock.runtime.workers import Gpus

BLOCK_CHARACTERS = 40_000
_PLACE = [("start", pa.int64()), ("end", pa.int64()), ("label", pa.string())]
_ENTS = pa.list_(pa.struct([*_PLACE, ("text", pa.string()), ("score", pa.float64())]))
_PREDICTING = Pass("predict", "Predicting", "blocks", predicts=True, kind="evaluating")


def annotate_frame(given: Mapping[str, Any]) -> Any:
    """Return the frame in `given["inputs"]` with a model's predictions as further columns.

    A Dask frame stays lazy, and is annotated when it is computed.
    """
    if not (kind := kind_of(given["inputs"])):
        raise InputError("Give an output. Only a frame is annotated without one.")
    frame = as_table(given["inputs"])
    client = own_client(given) if kind == "dask" else None
    with ExitStack() as stack:
        staging = Staging({**given, "client": client or given.get("client")}, stack)
        saved = staging.path_of("model", given["model"])
        options = spec.checked(spec.Annotate, {**given, "model": saved, "inputs": "frame"})
        _refuse_unused(options)
        model = ModelSpec.of(options.model, options)
        task = TextTask(model, _schema(model, options.columns), options.min_score, options.columns)
        names = list(frame.columns if kind in ("pandas", "dask") else frame.column_names)
        column = _text_column(names, options.text_column)
        if kind == "dask":
            atexit.register(stack.pop_all().close)  # The graph may be computed at any time.
            return _lazily(frame, column, task, options, client)
        with log.Reporter(options.debug), Cluster.of(options) as cluster:
            texts = _texts(frame[column])
            table = cluster.retrying(lambda: task.table(texts, cluster), 0)
    return _with_columns(frame, table, kind)


def _refuse_unused(options: spec.Annotate) -> None:
    """Raise if an option is given that applies only to files."""
    reading = [option.name for option in fields(spec.Texts) if option.name != "text_column"]
    writing = [option.name for option in fields(options) if option.name in ("to", "pick")]
    for name in reading + writing:
        if getattr(options, name):
            raise InputError(f"{name} has no effect on a frame. Give an output, or leave it out.")


def _schema(model: ModelSpec, further: Sequence[str]) -> pa.Schema:
    """Return the columns that a model adds.

    They come from its config, since a lazy graph must know them before any model is loaded.
    """
    factories = set(re.findall(r'(?m)^factory = "(.*)"', model.config()))
    classifiers = factories & {"textcat", "textcat_multilabel"}
    others = factories - classifiers - {"tok2vec", "transformer"}
    columns = {}
    if others or not classifiers:
        columns[ENTS] = _ENTS
    if classifiers == {"textcat"}:
        columns.update(label=pa.string(), score=pa.float64())
    elif classifiers:
        columns.update(label=pa.list_(pa.string()), score=pa.list_(pa.float64()))
    check_columns(further)
    for name in further:  # An extension may hold anything, and is given as JSON.
        columns[name] = pa.string() if name.startswith(EXTENSION) else pa.list_(pa.string())
    return pa.schema(columns)


def _text_column(names: list[Any], wanted: str | None) -> Any:
    """Return the first column with the wanted name in any case, or else with a usual name."""
    by_key = {str(name).strip().lower(): name for name in reversed(names)}
    keys = [wanted.strip().lower()] if wanted else TEXT_KEYS
    for key in keys:
        if key in by_key:
            return by_key[key]
    raise InputError(
        f"The frame has no column {wanted or 'text'!r}, only {listed(names)}. Give text_column."
    )


def _texts(column: Any) -> list[Any]:
    """Return a column's cells as a list, with None for those that are missing."""
    if hasattr(column, "isna"):
        return column.astype(object).where(column.notna(), None).tolist()
    return column.to_pylist() if hasattr(column, "to_pylist") else list(column)


def _with_columns(frame: Any, table: pa.Table, kind: str) -> Any:
    """Return the frame with the table's columns. A column in their way becomes `input_NAME`."""
    names = list(frame.columns if kind == "pandas" else frame.column_names)
    renamed = {name: input_name(name, names) for name in table.column_names if name in names}
    if kind == "pandas":
        import pandas

        types = {pa.string(): pandas.StringDtype(), pa.float64(): float}
        added = {
            name: pandas.Series(column.to_pylist(), frame.index, types.get(column.type, object))
            for name, column in zip(table.column_names, table.columns, strict=True)
        }
        return frame.rename(columns=renamed).assign(**added)
    frame = frame.rename_columns(renamed) if renamed else frame
    for name, column in zip(table.column_names, table.columns, strict=True):
        add_column = frame.append_column if kind == "arrow" else frame.add_column
        frame = add_column(name, column.combine_chunks())
    return frame


def _lazily(frame: Any, column: Any, task: "TextTask", options: spec.Annotate, client: Any) -> Any:
    """Return a Dask frame that annotates each of its partitions when it is computed."""
    import pandas

    if options.workers or options.dashboard or not options.cluster.is_local:
        raise InputError(
            "A Dask frame is annotated where it is computed. Leave out workers, cluster and "
            "dashboard."
        )
    gpus = Gpus.of(options)
    if gpus.count and client is None:
        raise InputError("For GPUs, connect a Client to a cluster with GPU workers first.")
    meta = _with_columns(frame._meta, task.schema.empty_table(), "pandas")
    # `to_parquet` takes its schema from this. The cells stay lists: pandas cannot read back others.
    lists = [field for field in task.schema if field.type.num_fields]
    meta = meta.astype({field.name: pandas.ArrowDtype(field.type) for field in lists})
    partition_gpus = replace(gpus, count=min(gpus.count, 1))
    return frame.map_partitions(_annotate_partition, column, task, partition_gpus, meta=meta)


def _annotate_partition(frame: Any, column: Any, task: "TextTask", gpus: Gpus) -> Any:
    """Annotate one partition of a Dask frame.

    The model runs in a child of this worker, or of a GPU's worker, and stays loaded there.
    """
    with ExitStack() as stack:
        client = None
        if gpus.count:
            from distributed import worker_client

            client = stack.enter_context(worker_client())
        stack.enter_context(log.Reporter(is_shown=False))
        cluster = stack.enter_context(Cluster(spec.ClusterOptions(workers=1), gpus, client))
        return _with_columns(frame, task.table(_texts(frame[column]), cluster), "pandas")


@dataclass(frozen=True)
class TextBlock:
    """Consecutive texts of a frame, of which the first is at the position `first`."""

    first: int
    texts: list[Any]

    def __str__(self) -> str:
        return f"the rows from position {self.first}"


@dataclass(frozen=True)
class TextTask:
    """The task that predicts blocks of texts, and returns a table of `schema` for each."""

    model: ModelSpec
    schema: pa.Schema
    min_score: float | None = None
    columns: Sequence[str] = ()

    @property
    def isolation(self) -> str:
        """The name of the processes that can run the model."""
        return self.model.isolation

    def table(self, texts: list[Any], cluster: Cluster) -> pa.Table:
        """Predict the texts on the cluster, and return a table with a row for each, in order."""
        cluster.check_visible(self.model.locations, cluster.has_gpus)
        blocks: list[TextBlock] = []
        size = 0
        for position, text in enumerate(texts):
            if not blocks or size > BLOCK_CHARACTERS:
                blocks.append(TextBlock(position, []))
                size = 0
            blocks[-1].texts.append(text)
            size += len(text) if isinstance(text, str) else 1
        work = [Chunk(block, 0, 1) for block in blocks]
        tables: dict[int, pa.Table] = {}
        with Graph(cluster, "annotate") as graph:
            collect_partitions(self, work, graph, _PREDICTING, tables.update)
        in_order = [tables[first] for first in sorted(tables)]
        return pa.concat_tables([self.schema.empty_table(), *in_order])

    def prepare(self) -> None:
        """Load the model, and log how it predicts."""
        Predictor.of(self.model).announce(scores=True)

    def run(self, partition: Partition) -> dict[int, pa.Table]:
        """Return the predictions of each block, under the position of its first text."""
        return {chunk.item.first: self._predicted(chunk.item) for chunk in partition}

    def _predicted(self, block: TextBlock) -> pa.Table:
        """Return a block's predictions.

        A missing text has missing predictions, and a blank one has no entity and no class.
        """
        predictor = Predictor.of(self.model)
        texts = {}
        for at, text in enumerate(block.texts):
            try:
                if not isinstance(text, str | None):
                    raise Rejected("bad-record", f"it is a {type(text).__name__}, not a string")
                if text and not text.isspace():
                    texts[at] = text_of(Record(text), predictor.nlp.max_length)
                    check_runs(text, self.model)
            except Rejected as rejection:
                cause = rejection.problem.detail.partition(". ")[0]
                raise InputError(
                    f"The text at position {block.first + at}: {cause}. Mend or drop its row."
                ) from None
        rows: list[dict[str, Any]] = [{} if text is None else {ENTS: []} for text in block.texts]
        docs = [predictor.nlp.make_doc(text) for text in texts.values()]
        predicted, doc_scores = predictor.predict_with_scores(docs)
        is_exclusive = (
            "label" in self.schema.names and self.schema.field("label").type == pa.string()
        )
        for (at, text), doc, scored in zip(texts.items(), predicted, doc_scores, strict=True):
            if self.min_score:
                drop_unsure(doc, scored, self.min_score)
            rows[at] = class_columns(scored.marks, is_exclusive)
            rows[at][ENTS] = span_records(text, span_marks(scored.marks))
            for name, value in columns_for(doc, self.columns).items():
                rows[at][name] = (
                    orjson.dumps(value).decode() if name.startswith(EXTENSION) else value
                )
        return pa.Table.from_pylist(rows, self.schema)

    def give_up(self, chunk: Chunk, cause: str) -> None:
        """Raise an error about a block that has killed the model's process twice."""
        raise OarlockError(
            f"The model's process {cause}, twice, on {chunk.item}. Shorten long texts."
        )
