"""The accelerators that run on the host for either device. Each device's list ends with them."""

from oarlock.accel.shared import (
    adam,
    alignment,
    bag_of_words,
    greedy,
    parser,
    recognizer,
    rules,
    tagger,
    transitions,
)

ON_THE_HOST = [
    bag_of_words.REACHABLE_WEIGHTS,
    bag_of_words.SPARSE_GRADIENT,
    greedy.PREDICTIONS,
    recognizer.UPDATES,
    parser.UPDATES,
    transitions.UPDATES,
    tagger.UPDATES,
    rules.ATTRIBUTE_RULER,
    rules.LEMMATIZER,
    adam.ADAM,
    alignment.ALIGNMENT,
]
