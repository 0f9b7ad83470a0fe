"""A CPU's accelerators."""

from oarlock.accel import transformer
from oarlock.accel.arrays.pipeline import ARRAYS
from oarlock.accel.cpu import dropout, embedding, encoder, matrices, maxout, tables, windows
from oarlock.accel.shared.accelerators import ON_THE_HOST

# A layer that has been replaced no longer fits, so each comes before those inside or behind it.
ACCELERATORS = [
    transformer.TRANSFORMER,
    transformer.SAVING,
    embedding.DISTINCT_WORDS,
    tables.TABLES,
    encoder.ENCODER,
    windows.WINDOWS,
    maxout.MAXOUT,
    dropout.DROPOUT,
    *ON_THE_HOST,
    ARRAYS,
    matrices.PRODUCTS,
]
