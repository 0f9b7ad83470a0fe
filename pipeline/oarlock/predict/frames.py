"""`annotate` of a frame with no output: the same frame, with the predictions as further columns."""

import atexit
import re
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from typing import Any

import pyarrow as pa

from oarlock import log, spec
from oarlock.corpus.marks import ENTS, span_marks
from oarlock.errors import InputError, OarlockError
from oarlock.formats.in_memory import Staging, as_table, kind_of, own_client
from oarlock.formats.keys import TEXT_KEYS, listed
from oarlock.formats.record import Record, Rejected
from oarlock.formats.tools import class_columns, input_name, span_records
from oarlock.model.loading import ModelSpec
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
    if not (kind := kind_of(given["inputs"])):
        raise InputError("Give an output. Only a frame is annotated without one.")
    frame, client = as_table(given["inputs"]), own_client(given) if kind == "dask" else None
    with ExitStack() as stack:
        saved = Staging({**given, "client": client or given.get("client")}, stack).path_of(
            "model", given["model"]
        )
        options = spec.checked(spec.Annotate, {**given, "model": saved, "inputs": "frame"})
        unused = [
            *fields(spec.Texts),
            *(one for one in fields(options) if one.name in ("to", "pick")),
        ]
        for one in unused:
            if one.name != "text_column" and getattr(options, one.name):
                raise InputError(
                    f"{one.name} has no effect on a frame. Give an output, or leave it out."
                )
        task = TextTask(model := ModelSpec.of(options.model, options), _schema(model))
        names = list(frame.columns if kind in ("pandas", "dask") else frame.column_names)
        column = _text_column(names, options.text_column)
        if kind == "dask":
            atexit.register(stack.pop_all().close)  # The graph may be computed at any time.
            return _lazily(frame, column, task, options, client)
        with log.Reporter(options.debug), Cluster.of(options) as cluster:
            texts = _texts(frame[column])
            table = cluster.retrying(lambda: task.table(texts, cluster), 0)
    return _with_columns(frame, table, kind)


def _schema(model: ModelSpec) -> pa.Schema:
    """From its config, since a lazy graph must know its columns before any model is loaded."""
    factories = set(re.findall(r'(?m)^factory = "(.*)"', model.config()))
    columns = {ENTS: _ENTS}
    if classifiers := factories & {"textcat", "textcat_multilabel"}:
        columns = columns if factories - classifiers - {"tok2vec", "transformer"} else {}
        wrap = (lambda one: one) if classifiers == {"textcat"} else pa.list_
        columns.update(label=wrap(pa.string()), score=wrap(pa.float64()))
    return pa.schema(columns)


def _text_column(names: list[Any], wanted: str | None) -> Any:
    by_key = {str(name).strip().lower(): name for name in reversed(names)}
    for key in [wanted.strip().lower()] if wanted else TEXT_KEYS:
        if key in by_key:
            return by_key[key]
    raise InputError(
        f"The frame has no column {wanted or 'text'!r}, only {listed(names)}. Give text_column."
    )


def _texts(column: Any) -> list[Any]:
    if hasattr(column, "isna"):
        return column.astype(object).where(column.notna(), None).tolist()
    return column.to_pylist() if hasattr(column, "to_pylist") else list(column)


def _with_columns(frame: Any, table: pa.Table, kind: str) -> Any:
    """A column of the frame whose name is needed becomes `input_NAME`."""
    names = list(frame.columns if kind == "pandas" else frame.column_names)
    renamed = {name: input_name(name, names) for name in table.column_names if name in names}
    if kind == "pandas":
        import pandas

        types = {pa.string(): pandas.StringDtype(), pa.float64(): float}
        added = {
            name: pandas.Series(one.to_pylist(), frame.index, types.get(one.type, object))
            for name, one in zip(table.column_names, table.columns, strict=True)
        }
        return frame.rename(columns=renamed).assign(**added)
    frame = frame.rename_columns(renamed) if renamed else frame
    for name, one in zip(table.column_names, table.columns, strict=True):
        frame = (frame.append_column if kind == "arrow" else frame.add_column)(
            name, one.combine_chunks()
        )
    return frame


def _lazily(frame: Any, column: Any, task: "TextTask", options: spec.Annotate, client: Any) -> Any:
    import pandas

    if options.workers or options.dashboard or not options.cluster.is_local:
        raise InputError(
            "A Dask frame is annotated where it is computed. Leave out workers, cluster and "
            "dashboard."
        )
    if (gpus := Gpus.of(options)).count and client is None:
        raise InputError("For GPUs, connect a Client to a cluster with GPU workers first.")
    meta = _with_columns(frame._meta, task.schema.empty_table(), "pandas")
    # `to_parquet` takes its schema from this. The cells stay lists: pandas cannot read back others.
    lists = {one.name: pandas.ArrowDtype(one.type) for one in task.schema if one.type.num_fields}
    meta = meta.astype(lists)
    return frame.map_partitions(
        _annotate_partition, column, task, replace(gpus, count=min(gpus.count, 1)), meta=meta
    )


def _annotate_partition(frame: Any, column: Any, task: "TextTask", gpus: Gpus) -> Any:
    """The model runs in a child of this worker, or of a GPU's, and stays loaded there."""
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
    first: int
    texts: list[Any]

    def __str__(self) -> str:
        return f"the rows from position {self.first}"


@dataclass(frozen=True)
class TextTask:
    model: ModelSpec
    schema: pa.Schema

    @property
    def isolation(self) -> str:
        return self.model.isolation

    def table(self, texts: list[Any], cluster: Cluster) -> pa.Table:
        cluster.check_visible(self.model.locations, cluster.has_gpus)
        blocks, size, found = list[TextBlock](), 0, dict[int, pa.Table]()
        for position, text in enumerate(texts):
            if not blocks or size > BLOCK_CHARACTERS:
                blocks.append(TextBlock(position, []))
                size = 0
            blocks[-1].texts.append(text)
            size += len(text) if isinstance(text, str) else 1
        work = [Chunk(block, 0, 1) for block in blocks]
        with Graph(cluster, "annotate") as graph:
            collect_partitions(self, work, graph, _PREDICTING, found.update)
        return pa.concat_tables([self.schema.empty_table(), *map(found.get, sorted(found))])

    def prepare(self) -> None:
        Predictor.of(self.model).announce(scores=True)

    def run(self, partition: Partition) -> dict[int, pa.Table]:
        return {chunk.item.first: self._predicted(chunk.item) for chunk in partition}

    def _predicted(self, block: TextBlock) -> pa.Table:
        """A missing text has missing predictions, and a blank one no entity and no class."""
        predictor, texts = Predictor.of(self.model), {}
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
        _, doc_scores = predictor.predict_with_scores(
            list(map(predictor.nlp.make_doc, texts.values()))
        )
        is_exclusive = (
            "label" in self.schema.names and self.schema.field("label").type == pa.string()
        )
        for (at, text), scored in zip(texts.items(), doc_scores, strict=True):
            rows[at] = class_columns(scored.marks, is_exclusive)
            rows[at][ENTS] = span_records(text, span_marks(scored.marks))
        return pa.Table.from_pylist(rows, self.schema)

    def give_up(self, chunk: Chunk, cause: str) -> None:
        raise OarlockError(
            f"The model's process {cause}, twice, on {chunk.item}. Shorten long texts."
        )
