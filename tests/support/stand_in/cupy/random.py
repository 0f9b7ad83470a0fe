import numpy

from cupy import _array

_state = numpy.random.RandomState(0)
uniform, normal = _array.calling(_state.uniform), _array.calling(_state.normal)


def seed(seed=None):
    assert isinstance(seed, int)
    _array.counts["seeds"] += 1
    _state.seed(seed)
