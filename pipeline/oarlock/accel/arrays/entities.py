"""Entities as arrays of their first tokens, their ends and their labels."""

from dataclasses import dataclass

import numpy
import pyarrow as pa
import pyarrow.compute as pc

from oarlock.accel.arrays.tokens import Tokenized, flags


@dataclass(frozen=True)
class Entities:
    """Entities in the order of their tokens, which are counted through all the documents."""

    starts: numpy.ndarray
    stops: numpy.ndarray
    labels: numpy.ndarray
    """Each entity's place in `names`."""
    names: list[str]

    @classmethod
    def of_tags(
        cls, begins: numpy.ndarray, goes_on: numpy.ndarray, labels: numpy.ndarray, names: list[str]
    ) -> "Entities":
        """Return the entities of tokens that each begin one, go on with one, or do neither."""
        starts = numpy.flatnonzero(begins)
        is_last = (begins | goes_on) & ~numpy.append(goes_on[1:], False)
        return cls(starts, numpy.flatnonzero(is_last) + 1, labels[starts], names)

    def only(self, is_kept: numpy.ndarray) -> "Entities":
        """Return some of these entities."""
        return Entities(self.starts[is_kept], self.stops[is_kept], self.labels[is_kept], self.names)


def has_all_entities(table: pa.Table) -> numpy.ndarray:
    """Say for each document whether all its tokens have entity tags, which are valid IOB2."""
    tags = table["ents"].combine_chunks()
    is_whole = ~flags(tags.is_null())
    flat = pc.fill_null(tags.flatten(), "")
    begins, goes_on = _with_prefix(flat, "B-"), _with_prefix(flat, "I-")
    docs = pc.list_parent_indices(tags).to_numpy()
    follows_entity = numpy.append(False, (begins | goes_on)[:-1] & (docs[1:] == docs[:-1]))
    is_valid = flags(pc.equal(flat, "O")) | begins | (goes_on & follows_entity[: len(flat)])
    is_whole[docs[~is_valid]] = False
    return is_whole


def gold_entities(tokens: Tokenized) -> Entities:
    """Return the entities among the gold tokens, of documents that `has_all_entities` admits."""
    encoded = tokens.gold("ents").dictionary_encode()
    tags, numbers = encoded.dictionary, encoded.indices.to_numpy()
    of_tag = [tag[2:] for tag in tags.to_pylist()]
    names = sorted(set(of_tag) - {""})
    labels = numpy.array([names.index(name) if name else -1 for name in of_tag], "int64")
    begins, goes_on = _with_prefix(tags, "B-")[numbers], _with_prefix(tags, "I-")[numbers]
    return Entities.of_tags(begins, goes_on, labels[numbers], names)


def on_predicted_tokens(gold: Entities, tokens: Tokenized) -> tuple[Entities, numpy.ndarray]:
    """Return gold entities on the predicted tokens, and whether each has its edges among theirs."""
    first, last = tokens.gold_edges[gold.starts], tokens.gold_edges[gold.stops]
    starts, stops = tokens.edges.searchsorted(first), tokens.edges.searchsorted(last)
    fits = (tokens.edges[starts] == first) & (tokens.edges[stops] == last)
    return Entities(starts, stops, gold.labels, gold.names), fits


def _with_prefix(tags: pa.Array, prefix: str) -> numpy.ndarray:
    """Say for each tag whether it has this prefix, and a label after it."""
    return flags(pc.starts_with(tags, prefix)) & (pc.binary_length(tags).to_numpy() > len(prefix))
