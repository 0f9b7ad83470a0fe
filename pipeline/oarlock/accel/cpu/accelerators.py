"""A CPU's accelerators. Importing them compiles their kernels, or reads those from the cache."""

from oarlock.accel import transformer
from oarlock.accel.cpu import dropout, embedding, maxout, windows
from oarlock.accel.shared.accelerators import ON_THE_HOST

# A layer that has been replaced no longer fits, so each comes before those inside or behind it.
ACCELERATORS = [
    transformer.TRANSFORMER,
    transformer.SAVING,
    embedding.DISTINCT_WORDS,
    embedding.TABLES,
    windows.WINDOWS,
    maxout.MAXOUT,
    dropout.DROPOUT,
    *ON_THE_HOST,
]
