"""A corpus's labels, found in Arrow, so that initialising need not build every Doc."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice, zip_longest

import numpy
import pyarrow as pa
import pyarrow.compute as pc
from spacy import util
from spacy.tokens import Doc
from spacy.training import Example
from thinc.api import Config

from oarlock.corpus.manifest import Corpus
from oarlock.patches import internals
from oarlock.train.rank.examples import StagedRows

SAMPLED = 10
"""spaCy infers shapes by running each layer on the first so many examples, again and again."""
SAMPLED_TOKENS = 1000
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
    """Return the numbers of the documents that bring a new label.

    Return None if initialisation has to see all the documents.
    """
    parts = config["components"]
    table = rows.table
    factories = [parts[name].get("factory") for name in config["nlp"]["pipeline"]]
    is_odd = "textcat" in factories and not corpus.manifest["exclusive_cats"]  # spaCy will say.
    if is_odd or "source_text" in table.column_names or not set(factories) <= _BY_FIRST_USE.keys():
        return None
    first_rows = set[int]()
    for names in {tuple(_BY_FIRST_USE[factory]) for factory in factories}:
        used = table.select([name for name in names if name in table.column_names])
        if not used.num_columns:
            continue
        seen = pa.array([], pa.string())
        start = 0
        for batch in used.to_batches():
            labels, owners = _labels(batch)
            distinct = labels.unique()
            new = pc.filter(distinct, pc.invert(pc.is_in(distinct, seen)))
            if len(new):
                first_rows.update((start + owners[pc.index_in(new, labels).to_numpy()]).tolist())
                seen = pa.concat_arrays([seen, new])
            start += len(batch)
    return sorted(set(map(rows.number_of, first_rows)))


def _labels(batch: pa.RecordBatch) -> tuple[pa.Array, numpy.ndarray]:
    """Return the batch's labels, and the row of each. POS and morphology count together."""
    first = batch.column(0)
    values = first.flatten()
    owners = pc.list_parent_indices(first).to_numpy()
    if batch.column_names == ["spans"]:
        inner = pc.list_parent_indices(values.field("spans"))
        groups = values.field("name").take(inner)
        labels = values.field("spans").flatten().field("label")
        return pc.binary_join_element_wise(groups, labels, "\t"), owners[inner.to_numpy()]
    if batch.num_columns > 1:
        lists = zip(*(column.to_pylist() for column in batch.columns), strict=True)
        pairs = [
            (row, str(pair))
            for row, (pos, morphs) in enumerate(lists)
            for pair in dict.fromkeys(zip_longest(pos or (), morphs or ()))
        ]
        labels = pa.array([label for _, label in pairs], pa.string())
        return labels, numpy.array([row for row, _ in pairs], int)
    if batch.column_names == ["cats"]:
        values = values.field("label")
    return values.fill_null(""), owners


def with_short_sample(examples: Iterator[Example]) -> Iterator[Example]:
    """Yield the examples, after a sample of short ones if spaCy's own sample would be long.

    Each of those is the beginning of the first example, so labels are met in the same order.
    """
    sample = list(islice(examples, SAMPLED))
    if sum(map(len, sample)) > SAMPLED_TOKENS:
        gold = sample[0].y[: SAMPLED_TOKENS // SAMPLED].as_doc()
        gold.cats = sample[0].y.cats
        bare = Doc(gold.vocab, [token.text for token in gold], gold.to_array("SPACY").tolist())
        yield from [Example(bare, gold)] * SAMPLED
    yield from sample
    yield from examples


def with_moves(config: Config, rows: StagedRows) -> Config:
    """Return a config that gives each NER its moves, as counted in the whole corpus.

    An NER orders its moves by the number of tokens that each label has.
    """
    tokens = Counter[str]()
    if "ents" in rows.table.column_names:
        for chunk in rows.table["ents"].chunks:
            tags, counts = pc.value_counts(chunk.flatten().drop_null()).flatten()
            for tag, count in zip(tags, counts, strict=True):
                tokens[tag.as_py()[2:]] += count.as_py()
    del tokens[""]
    moves = internals.entity_moves(list(tokens))
    counted = {}
    for move, defaults in moves.items():
        counted[move] = {label: tokens[label] or count for label, count in defaults.items()}
    util.registry.misc.register(_LABELS, func=lambda: counted)
    config = config.copy()
    for name in config["nlp"]["pipeline"]:
        if config["components"][name]["factory"] == "ner":
            settings = config["initialize"]["components"].setdefault(name, {})
            settings["labels"] = settings.get("labels") or {"@misc": _LABELS}
    return config
