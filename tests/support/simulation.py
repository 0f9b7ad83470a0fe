"""Documents and models whose true F is known."""

import numpy

from oarlock.evaluate.counts import GROUPS, GroupedCounts


class Sample:
    """Documents differ in length and in difficulty, so their entities are not independent."""

    def __init__(self, draw, docs):
        self._draw = draw
        self.groups = draw.integers(GROUPS, size=docs)
        self.gold = draw.poisson(draw.gamma(2, 1, docs))
        self.ease = draw.uniform(-0.1, 0.1, docs)
        self.luck = draw.random((docs, max(self.gold.max(), 1)))

    def estimates(self, truth, own_luck=1.0):
        """A model that finds an entity with probability `truth`, and otherwise gets it wrong."""
        shape = self.luck.shape
        luck = numpy.where(self._draw.random(shape) < own_luck, self._draw.random(shape), self.luck)
        exists = numpy.arange(shape[1]) < self.gold[:, None]
        right = ((luck < (truth + self.ease)[:, None]) & exists).sum(axis=1)
        grouped = GroupedCounts()
        numpy.add.at(grouped.docs, self.groups, 1)
        counts = right, self.gold - right
        found, wrong = (numpy.bincount(self.groups, n).astype(int) for n in counts)
        for group in numpy.flatnonzero(found + wrong).tolist():
            grouped.count("ents_f", "fscore", group, (found[group], wrong[group], wrong[group]))
        return grouped.estimates()
