"""The list of accelerators. Importing it compiles their kernels, or reads them from the cache."""

from oarlock.accel.alignment import ALIGNMENT
from oarlock.accel.cpu import (
    adam,
    bag_of_words,
    dropout,
    embedding,
    greedy,
    maxout,
    rules,
    transitions,
)

# A layer that has been replaced no longer fits, so each comes before those inside or behind it.
ACCELERATORS = [
    embedding.DISTINCT_WORDS,
    embedding.TABLES,
    maxout.MAXOUT,
    dropout.DROPOUT,
    bag_of_words.REACHABLE_WEIGHTS,
    bag_of_words.SPARSE_GRADIENT,
    greedy.PREDICTIONS,
    transitions.UPDATES,
    rules.ATTRIBUTE_RULER,
    rules.LEMMATIZER,
    adam.ADAM,
    ALIGNMENT,
]
