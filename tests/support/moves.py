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


def tokens_of(docs):
    return [(doc.user_data[NUMBER], at) for doc in docs for at in range(len(doc))]


def watch(parser, seen, tokens_of=tokens_of):
    """Call `seen` with the name and the scores of each state that an update scores.

    A state is named by the tokens that it reads, which are all that its scores depend on.
    """
    forward = parser.model._func
    reader = SimpleNamespace(state2vec=SimpleNamespace(nF=parser.model.layers[1].get_dim("nF")))

    def watched(model, docs, is_train):
        steps, finish = forward(model, docs, is_train)
        tokens = tokens_of(docs)
        score, keep = steps.begin_update, getattr(steps, "keep", None)

        def see(all_ids, scores):
            for ids, row in zip(all_ids, scores, strict=True):
                seen((parser.name, *(tokens[at] if at >= 0 else None for at in ids)), row)

        def keep_a_kernels_steps(*taken):
            see(taken[0], taken[4])
            keep(*taken)

        def begin_update(states):
            scores, backprop = score(states)
            see(ParserStepModel.get_token_ids(reader, states), scores)
            return scores, backprop

        steps.begin_update, steps.keep = begin_update, keep_a_kernels_steps
        return steps, finish

    parser.model._func = watched


def record(parser, recorded, running):
    """Keep each state's scores in the dictionary `recorded`. `running` has the batch's stubs."""

    def keep(state, scores):
        recorded[state] = host_copy(scores)

    watch(parser, keep, lambda _: [(one.index, at) for one in running for at in range(len(one))])


def follow(parser, recorded):
    """Take the recorded scores of each state, which must be the parser's own to rounding."""

    def replace(state, scores):
        assert state in recorded, f"no rank scored {state}"
        error = numpy.linalg.norm(recorded[state] - scores)
        assert error <= 2e-5 * numpy.linalg.norm(scores) + 1e-7, f"the scores of {state} differ"
        scores[:] = recorded[state]

    watch(parser, replace)
