import numpy
from cupy import _array


def scatter_add(a, slices, value):
    _array.counts["launches"] += 1
    numpy.add.at(_array.inside(a), _array._index(slices), _array.inside(value))
