import numpy

from cupy import _array

norm = _array.calling(numpy.linalg.norm)
