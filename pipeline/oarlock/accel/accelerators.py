"""The list of accelerators. Importing it compiles their kernels, or reads them from the cache."""

from oarlock.accel import transformer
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
    windows,
)
from oarlock.accel.cuda import adam as cuda_adam
from oarlock.accel.cuda import layers as cuda_layers
from oarlock.accel.cuda import tok2vec as cuda_tok2vec

# A layer that has been replaced no longer fits, so each comes before those inside or behind it.
ACCELERATORS = [
    transformer.TRANSFORMER,
    transformer.SAVING,
    cuda_layers.EMBEDDING,
    cuda_layers.PADDING,
    cuda_layers.MAXOUT,
    cuda_layers.DROPOUT,
    cuda_tok2vec.UPDATES,
    embedding.DISTINCT_WORDS,
    embedding.TABLES,
    windows.WINDOWS,
    maxout.MAXOUT,
    dropout.DROPOUT,
    bag_of_words.REACHABLE_WEIGHTS,
    bag_of_words.SPARSE_GRADIENT,
    greedy.PREDICTIONS,
    transitions.UPDATES,
    rules.ATTRIBUTE_RULER,
    rules.LEMMATIZER,
    adam.ADAM,
    cuda_adam.ADAM,
    ALIGNMENT,
]
