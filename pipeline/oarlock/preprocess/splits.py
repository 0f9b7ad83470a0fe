"""Parts of a corpus that are kept apart: held-out sets, folds, and the copies that are left out.

A document's part follows from a hash of its text, so that it stays there as more documents come.
The excerpts of one document stay together, and near duplicates follow the first of them. Only where
chance gives a rare label too much or too little of a held-out dev set are a few documents moved.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import numpy
import pyarrow as pa
import pyarrow.compute as pc

from oarlock import log
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.marks import phrase_hashes, rarest_labels
from oarlock.corpus.near_duplicates import group_near_duplicates
from oarlock.preprocess.derived import Filter, derive, derive_if_needed
from oarlock.runtime.cluster import Cluster
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location

PERCENT = 10
"""The size of a held-out part."""
FEW_DEV_DOCS = 500
"""A classifier's dev set of fewer documents is too small to trust."""
LARGE_STRATUM = 100
"""A label with so many documents gets about its share of a dev set by chance, and none is moved."""
LARGE_GROUP = 0.05
"""A group of near duplicates that is more of the corpus than this would dominate a held-out set."""
SMALL_GROUP_DOCS = 5
"""A group of up to so many documents is never too large, however small the corpus."""
LEAST_LEFT = 0.2
"""Groups are not kept together if that leaves a side with less than this share of its documents."""
_TOO_ALIKE = (
    "these texts are so alike that no part can be held out without near duplicates of the others. "
    "Its scores hold only for more such texts."
)
_KEYS = ["document_hash", "text_hash"]


class Rule(Protocol):
    """Which documents a part has, by their hashes."""

    @property
    def digest(self) -> str:
        """A description of the part, which goes into its fingerprint."""

    @property
    def kept(self) -> tuple[int, ...]:
        """The numbers of the sides that make up the part."""

    @property
    def side_of_large_groups(self) -> int | None:
        """The side that has every large group of near duplicates, or None if hashes decide."""

    def sides(self, hashes: numpy.ndarray) -> numpy.ndarray:
        """Return the number of each hash's side."""

    @property
    def dev_and_train(self) -> tuple[int, int] | None:
        """The numbers of two sides, of which the first is to have its share of each label."""


@dataclass(frozen=True)
class Side:
    """The training documents, or one of the parts that are held out of them."""

    tenth: int | None
    """The number of the held-out part, or None for what remains."""
    held_out: int = 1
    """How many parts are held out."""
    has_excerpts: bool = False

    @property
    def digest(self) -> str:
        """A description of the part, which goes into its fingerprint."""
        split = f"dev={self.tenth is not None} of {PERCENT}"
        if self.held_out > 1:
            split += f", part {self.tenth} of {self.held_out}"
        return f"{split} by document" if self.has_excerpts else split

    @property
    def kept(self) -> tuple[int, ...]:
        """The number of its side. That of the training documents comes last."""
        return (self.held_out if self.tenth is None else self.tenth,)

    @property
    def side_of_large_groups(self) -> int:
        """Large groups of near duplicates are trained on."""
        return self.held_out

    @property
    def dev_and_train(self) -> tuple[int, int]:
        """The dev set is the last of the held-out parts."""
        return self.held_out - 1, self.held_out

    def sides(self, hashes: numpy.ndarray) -> numpy.ndarray:
        """Return the number of each hash's side."""
        return numpy.minimum(hashes % 100 // PERCENT, self.held_out).astype(int)


@dataclass(frozen=True)
class Fold:
    """Some of `count` equal parts, which are drawn independently of the held-out ones."""

    count: int
    kept: tuple[int, ...]
    side_of_large_groups: None = None
    dev_and_train: None = None

    @property
    def digest(self) -> str:
        """A description of the kept parts, which goes into the new corpus's fingerprint."""
        return f"parts {self.kept} of {self.count}"

    def sides(self, hashes: numpy.ndarray) -> numpy.ndarray:
        """Return the number of each hash's fold."""
        return (hashes // 100 % self.count).astype(int)


@dataclass(frozen=True, eq=False)
class Part(Filter):
    """Keeps the documents of a rule's part. For the hashes that are `moved`, it is reversed."""

    rule: Rule
    moved: numpy.ndarray = field(default_factory=lambda: numpy.empty(0, "uint64"))

    @property
    def digest(self) -> str:
        """A description of the part, which goes into its fingerprint."""
        if not len(self.moved):
            return self.rule.digest
        return fingerprint(self.rule.digest, self.moved.tolist())

    def keeps(self, table: pa.Table) -> numpy.ndarray:
        """Say for each row whether it belongs to the part."""
        hashes = _hashes(table)
        return numpy.isin(self.rule.sides(hashes), self.rule.kept) != numpy.isin(hashes, self.moved)


class Splitter:
    """Makes the parts of one corpus. Its near duplicates are found once, if a part is not there."""

    def __init__(self, whole: Corpus, cluster: Cluster) -> None:
        self._whole = whole
        self._cluster = cluster
        self._has_warned = False

    def part(self, rule: Rule, output: Location, name: str) -> Corpus:
        """Return one part, with every group of near duplicates wholly inside or outside it."""
        described = f"{rule.digest}, with near duplicates together and stratified"
        return derive_if_needed(
            self._whole, described, lambda: self._part(rule), output, self._cluster, name
        )

    def _part(self, rule: Rule) -> Part:
        groups = self._groups
        own, sides = rule.sides(groups.hashes), rule.sides(groups.hashes[groups.leaders])
        if rule.side_of_large_groups is not None:
            sides[groups.is_large] = rule.side_of_large_groups
        own_sizes = numpy.bincount(own)
        sizes = numpy.bincount(sides, minlength=len(own_sizes))[: len(own_sizes)]
        if (sizes < LEAST_LEFT * own_sizes).any():
            if not self._has_warned:
                self._has_warned = True
                log.warning(_TOO_ALIKE)
            groups, sides = groups.apart(), own
        if rule.dev_and_train:
            sides = _stratified(sides, groups, *rule.dev_and_train)
        is_moved = numpy.isin(own, rule.kept) != numpy.isin(sides, rule.kept)
        return Part(rule, numpy.unique(groups.hashes[is_moved]))

    @cached_property
    def _groups(self) -> "_Groups":
        return _Groups.of(self._whole)


@dataclass(frozen=True)
class _Groups:
    """The groups of a corpus's documents that belong together. Each array has every document."""

    hashes: numpy.ndarray
    leaders: numpy.ndarray
    """The position of its group's first document."""
    is_large: numpy.ndarray
    rarest_labels: numpy.ndarray

    @classmethod
    def of(cls, corpus: Corpus) -> "_Groups":
        hashes = numpy.concatenate([_hashes(table) for table in corpus.tables(_KEYS)])
        leaders = group_near_duplicates(corpus, hashes)
        # The excerpts of one document, and the copies of one text, count once.
        _, distinct = numpy.unique(hashes, return_index=True)
        sizes = numpy.bincount(leaders[distinct], minlength=corpus.docs)[leaders]
        is_large = sizes > max(LARGE_GROUP * len(distinct), SMALL_GROUP_DOCS)
        return cls(hashes, leaders, is_large, rarest_labels(corpus))

    def apart(self) -> "_Groups":
        """Return the groups in which near duplicates are no longer together."""
        _, first, inverse = numpy.unique(self.hashes, return_index=True, return_inverse=True)
        return replace(self, leaders=first[inverse], is_large=numpy.zeros_like(self.is_large))

    def strata(self, is_wanted: numpy.ndarray) -> list[numpy.ndarray]:
        """Return the wanted leaders, by their group's rarest label and in the order of hashes."""
        labels = self.rarest_labels.copy()
        numpy.minimum.at(labels, self.leaders, self.rarest_labels)
        leaders = numpy.unique(self.leaders[is_wanted])
        leaders = leaders[numpy.lexsort((self.hashes[leaders], labels[leaders]))]
        return numpy.split(leaders, numpy.flatnonzero(numpy.diff(labels[leaders])) + 1)


def _stratified(sides: numpy.ndarray, groups: _Groups, dev: int, train: int) -> numpy.ndarray:
    """Return the sides, with the fewest groups moved that give dev its share of rare labels."""
    given, sides = sides, sides.copy()
    for leaders in groups.strata(~groups.is_large):
        if len(leaders) >= LARGE_STRATUM:
            continue
        in_dev, in_train = (leaders[sides[leaders] == side] for side in (dev, train))
        due = int(len(leaders) * PERCENT / 100 + 0.5)
        # Each label is left something to learn from.
        most = min(max(due, 1), len(in_dev) + len(in_train) - 1)
        sides[in_train[: max(min(due, most) - len(in_dev), 0)]] = dev
        sides[in_dev[max(most, 0) :]] = train
    return sides[groups.leaders] if dev in sides[groups.leaders] else given


def stratified_folds(corpus: Corpus, count: int) -> numpy.ndarray:
    """Return each document's fold. Labels are spread evenly, and near duplicates stay together."""
    groups = _Groups.of(corpus)
    if groups.is_large.mean() > 1 / count or not groups.leaders.any():
        log.warning(_TOO_ALIKE)
        groups = groups.apart()
    leaders = numpy.concatenate(groups.strata(numpy.ones(corpus.docs, bool)))
    folds = numpy.zeros(corpus.docs, int)
    folds[leaders] = numpy.arange(len(leaders)) % count
    return folds[groups.leaders]


def _hashes(table: pa.Table) -> numpy.ndarray:
    return pc.coalesce(*(table[name] for name in _KEYS)).to_numpy()


@dataclass(frozen=True, eq=False)
class Without(Filter):
    """Leaves out the documents that have one of these texts."""

    text_hashes: numpy.ndarray

    @property
    def digest(self) -> str:
        """A fingerprint of the texts."""
        return fingerprint("without", self.text_hashes.tolist())

    def keeps(self, table: pa.Table) -> numpy.ndarray:
        """Say for each row whether its text is another."""
        return ~numpy.isin(table["text_hash"].to_numpy(), self.text_hashes)


def find_copies(corpus: Corpus, others: list[Corpus]) -> numpy.ndarray:
    """Return the positions of the texts that another corpus has, in any case or spacing."""
    if not others:
        return numpy.empty(0, int)
    with log.phase("Looking for copied texts"):
        known = numpy.concatenate(list(map(phrase_hashes, others)))
        return numpy.flatnonzero(numpy.isin(phrase_hashes(corpus), known))


def without_copies(
    corpus: Corpus, positions: numpy.ndarray, output: Location, cluster: Cluster
) -> Corpus:
    """Return the corpus without the texts at these positions. Its manifest names the removal."""
    removal = Without(numpy.unique(corpus.text_hashes()[positions]))
    noted = {"without_copies": removal.digest}
    return derive(corpus, removal, output, cluster, "Leaving out copied texts", noted)
