"""A corpus's labels, found in Arrow, so that initialising need not build every Doc."""

from collections import Counter
from itertools import zip_longest

import numpy
import pyarrow as pa
import pyarrow.compute as pc
from spacy import util
from thinc.api import Config

from oarlock.corpus.manifest import Corpus
from oarlock.patches import internals
from oarlock.train.rank.examples import StagedRows

_LABELS = "oarlock.Labels.v1"
_BY_FIRST_USE = {
    "ner": ["ents"],
    "tagger": ["tags"],
    "morphologizer": ["pos", "morphs"],
    "textcat": ["cats"],
    "textcat_multilabel": ["cats"],
    "spancat": ["spans"],
    "spancat_singlelabel": ["spans"],
    **{name: [] for name in ("tok2vec", "transformer", "senter", "sentencizer", "span_finder")},
    **{name: [] for name in ("attribute_ruler", "entity_ruler", "span_ruler", "lemmatizer")},
}
"""The columns in which each kind of component finds its labels. The parser and the trainable
lemmatizer are not here: they count what they derive from each example."""


def first_uses(config: Config, corpus: Corpus, rows: StagedRows) -> list[int] | None:
    """The documents that bring a new label. None if a component has to see them all."""
    parts, table = config["components"], rows.table
    factories = [parts[name].get("factory") for name in config["nlp"]["pipeline"]]
    is_odd = "textcat" in factories and not corpus.manifest["exclusive_cats"]  # spaCy will say.
    if is_odd or "source_text" in table.column_names or not set(factories) <= _BY_FIRST_USE.keys():
        return None
    found = set[int]()
    for names in {tuple(_BY_FIRST_USE[factory]) for factory in factories}:
        seen, start = pa.array([], pa.string()), 0
        used = table.select([name for name in names if name in table.column_names])
        for batch in used.to_batches() if used.num_columns else ():
            labels, owners = _labels(batch)
            if len(new := pc.filter(own := labels.unique(), pc.invert(pc.is_in(own, seen)))):
                found.update((start + owners[pc.index_in(new, labels).to_numpy()]).tolist())
                seen = pa.concat_arrays([seen, new])
            start += len(batch)
    return sorted(set(map(rows.number_of, found)))


def _labels(batch: pa.RecordBatch) -> tuple[pa.Array, numpy.ndarray]:
    """Each label with its row. Parts of speech and morphology count together."""
    first = batch.column(0)
    values, owners = first.flatten(), pc.list_parent_indices(first).to_numpy()
    if batch.column_names == ["spans"]:
        inner = pc.list_parent_indices(values.field("spans"))
        groups, labels = (
            values.field("name").take(inner),
            values.field("spans").flatten().field("label"),
        )
        return pc.binary_join_element_wise(groups, labels, "\t"), owners[inner.to_numpy()]
    if batch.num_columns > 1:
        lists = zip(*(column.to_pylist() for column in batch.columns), strict=True)
        pairs = [
            (at, str(one))
            for at, (a, b) in enumerate(lists)
            for one in dict.fromkeys(zip_longest(a or (), b or ()))
        ]
        return pa.array([one for _, one in pairs], pa.string()), numpy.array(
            [at for at, _ in pairs], int
        )
    return (values.field("label") if batch.column_names == ["cats"] else values).fill_null(
        ""
    ), owners


def with_moves(config: Config, rows: StagedRows) -> Config:
    """An NER orders its moves by the number of tokens that each label has."""
    tokens = Counter[str]()
    for chunk in rows.table["ents"].chunks if "ents" in rows.table.column_names else ():
        for tag, count in zip(*pc.value_counts(chunk.flatten().drop_null()).flatten(), strict=True):
            tokens[tag.as_py()[2:]] += count.as_py()
    del tokens[""]
    moves = internals.entity_moves(list(tokens))
    counted = {
        move: {n: tokens[n] or count for n, count in own.items()} for move, own in moves.items()
    }
    util.registry.misc.register(_LABELS, func=lambda: counted)
    config = config.copy()
    for name in config["nlp"]["pipeline"]:
        if config["components"][name]["factory"] == "ner":
            own = config["initialize"]["components"].setdefault(name, {})
            own["labels"] = own.get("labels") or {"@misc": _LABELS}
    return config
