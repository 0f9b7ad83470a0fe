"""Whether each document has one class, and leaving out the few that do not."""

from dataclasses import dataclass

import numpy
import pyarrow as pa
import pyarrow.compute as pc

from oarlock import log
from oarlock.corpus.manifest import Corpus
from oarlock.preprocess.derived import Filter, derive
from oarlock.recipe.recipe import Recipe
from oarlock.runtime.cluster import Cluster
from oarlock.storage.location import Location

MOST_ODD = 0.02
"""This share of the documents may have no class or several, and the task is still single-label."""
ONE_IS_FEW_AMONG = 20
MOST_NAMED = 10


def is_single_label(corpus: Corpus) -> bool:
    """Say whether all but a few of the documents with categories have exactly one that applies."""
    if len(corpus.manifest["labels"].get("cats", ())) < 2:
        return False
    if corpus.manifest["exclusive_cats"]:
        return True
    docs = corpus.manifest["annotated"]["cats"]
    allowed = max(MOST_ODD * docs, 1) if docs >= ONE_IS_FEW_AMONG else 0
    for table in corpus.tables(["cats"]):
        allowed -= _is_odd(table).sum()
        if allowed < 0:
            return False
    return True


def without_odd_rows(train: Corpus, recipe: Recipe, output: Location, cluster: Cluster) -> Corpus:
    """Leave out the few documents that the recipe's single-label classifier cannot learn from."""
    factories = {recipe.nlp.get_pipe_meta(name).factory for name in recipe.trained}
    if "textcat" not in factories or "train" not in recipe.roles_read_by_oarlock:
        return train
    if train.manifest["exclusive_cats"] or not is_single_label(train):
        return train
    tables = train.tables(["cats", "file", "line"])
    odd = pa.concat_tables(table.filter(_is_odd(table)).drop_columns("cats") for table in tables)
    places = [f"{row['file']}, line {row['line']}" for row in odd[:MOST_NAMED].to_pylist()]
    if len(odd) > MOST_NAMED:
        places.append(f"and {len(odd) - MOST_NAMED:,} more")
    warning = (
        f"{len(odd):,} of {train.docs:,} training documents are left out, because they have no "
        f"class or several, and the others have one: {'; '.join(places)}. Give each one class, "
        "or give a --config with textcat_multilabel."
    )
    if warning not in cluster.said:
        cluster.said.add(warning)
        log.warning(warning)
    return derive(train, _WithOneClass(), output, cluster, "Leaving out odd documents")


@dataclass(frozen=True)
class _WithOneClass(Filter):
    @property
    def digest(self) -> str:
        return "with one class"

    def keeps(self, table: pa.Table) -> numpy.ndarray:
        return ~_is_odd(table)


def _is_odd(table: pa.Table) -> numpy.ndarray:
    """Say for each row whether it has categories, of which not exactly one applies."""
    cats = table["cats"].combine_chunks()
    applies = pc.greater_equal(pc.struct_field(pc.list_flatten(cats), "value"), 0.5)
    rows = pc.list_parent_indices(cats).filter(applies).to_numpy()
    is_annotated = cats.is_valid().to_numpy(zero_copy_only=False)
    return is_annotated & (numpy.bincount(rows, minlength=len(cats)) != 1)
