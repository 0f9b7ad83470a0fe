"""The scores of a parser's moves, as the ranks computed them, for the oracle to check and follow.

Moves that training has treated alike have the same weights, and so their scores tie. A BLAS rounds
each column of a product in its own way, which differs between processors, and the winning move
decides every later state. Two correct programs therefore agree on a gradient only if they break
these ties alike.
"""

from types import SimpleNamespace

import numpy
from spacy.ml.parser_model import ParserStepModel

from oarlock.model.device import host_copy

NUMBER = "number in the corpus"
"""The key in `Doc.user_data` that tells a document from another with the same text."""


def watch(parser, seen):
    """Call `seen` with the name and the scores of each state that an update scores.

    A state is named by the tokens that it reads, which are all that its scores depend on.
    """
    forward = parser.model._func
    reader = SimpleNamespace(state2vec=SimpleNamespace(nF=parser.model.layers[1].get_dim("nF")))

    def watched(model, docs, is_train):
        steps, finish = forward(model, docs, is_train)
        tokens = [(doc.user_data[NUMBER], at) for doc in docs for at in range(len(doc))]
        score = steps.begin_update

        def begin_update(states):
            scores, backprop = score(states)
            for ids, row in zip(ParserStepModel.get_token_ids(reader, states), scores, strict=True):
                seen((parser.name, *(tokens[at] if at >= 0 else None for at in ids)), row)
            return scores, backprop

        steps.begin_update = begin_update
        return steps, finish

    parser.model._func = watched


def record(parser, recorded):
    """Keep the scores of each state in the dictionary `recorded`."""

    def keep(state, scores):
        recorded[state] = host_copy(scores)

    watch(parser, keep)


def follow(parser, recorded):
    """Take the recorded scores of each state, which must be the parser's own to rounding."""

    def replace(state, scores):
        assert state in recorded, f"no rank scored {state}"
        error = numpy.linalg.norm(recorded[state] - scores)
        assert error <= 2e-5 * numpy.linalg.norm(scores) + 1e-7, f"the scores of {state} differ"
        scores[:] = recorded[state]

    watch(parser, replace)
