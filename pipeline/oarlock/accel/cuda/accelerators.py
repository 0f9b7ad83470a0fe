"""A GPU's accelerators. Of Numba's kernels, they load only those for the work left to the host."""

from oarlock.accel import transformer
from oarlock.accel.cuda import adam, layers, tok2vec
from oarlock.accel.shared.accelerators import ON_THE_HOST

# A layer that has been replaced no longer fits, so each comes before those inside or behind it.
ACCELERATORS = [
    transformer.TRANSFORMER,
    transformer.SAVING,
    layers.EMBEDDING,
    layers.PADDING,
    layers.MAXOUT,
    layers.DROPOUT,
    tok2vec.UPDATES,
    *ON_THE_HOST,
    adam.ADAM,
]
