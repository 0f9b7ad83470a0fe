import numpy

from cupy import _array

nrm2 = _array.calling(numpy.linalg.norm)
