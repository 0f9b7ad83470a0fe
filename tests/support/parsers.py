"""Parsers with random weights, and documents for them."""

import random

import numpy
import spacy
from spacy.tokens import Doc


def random_parser(factory, seed, labels, **model):
    """With weights that take every kind of move, in orders that training would never teach."""
    spacy.util.fix_random_seed(seed)
    nlp = spacy.blank("en")
    settings = dict(nlp.get_factory_meta(factory).default_config["model"], **model)
    settings["tok2vec"] = {**settings["tok2vec"], "width": 8, "depth": 1}
    parser = nlp.add_pipe(factory, config={"model": settings})
    for label in labels:
        parser.add_label(label)
    nlp.initialize()
    parser.model.attrs["unseen_classes"].clear()
    for layer in parser.model.layers[1:]:
        for name in layer.param_names:
            layer.get_param(name)[...] = numpy.random.normal(0, 1, layer.get_param(name).shape)
    if parser.model.attrs["has_upper"]:
        upper = parser.model.layers[2].get_param("W")
        upper -= upper.mean(axis=1, keepdims=True)
    return parser


def random_docs(vocab, seed):
    draw, docs = random.Random(seed), []
    for length in (1, 0, 2, 3, 9, 40, 0, 150):
        words = draw.choices([" ", "\n", *"abcdefghijk.,"], k=length)
        starts = draw.choices([None, True, False], [8, 1, seed % 3 * 3], k=length)
        docs.append(Doc(vocab, words, sent_starts=starts))
    return docs
