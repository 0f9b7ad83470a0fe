"""The faster layers beside Thinc's own, on the same weights."""

import numpy
import pytest
import spacy
from spacy.ml.models import MaxoutWindowEncoder, MultiHashEmbed, build_Tok2Vec_model
from spacy.tokens import Doc
from thinc.api import NumpyOps, fix_random_seed, set_dropout_rate

from oarlock.accel import Target, accelerate
from oarlock.accel.cpu import dropout, embedding, maxout, windows
from oarlock.accel.cpu.accelerators import ACCELERATORS
from oarlock.accel.shared.masks import draw_mask
from oarlock.accel.shared.nodes import is_normed_maxout, is_word_embedding
from oarlock.patches import internals
from support import documents


def tok2vec(width, pieces, window, fast):
    fix_random_seed(0)
    embed = MultiHashEmbed(width, ["NORM", "SHAPE"], [50, 7], include_static_vectors=False)
    model = build_Tok2Vec_model(embed, MaxoutWindowEncoder(width, window, pieces, depth=2))
    model.initialize([Doc(spacy.vocab.Vocab(), ["a"])])
    for node in model.walk():
        for name in node.param_names:
            node.get_param(name)[...] += numpy.random.normal(0, 0.1, node.get_param(name).shape)
    if fast:
        nlp = spacy.blank("en")
        nlp.add_pipe("tok2vec").model = model
        accelerate(Target(nlp), ACCELERATORS)
    return model


@pytest.mark.parametrize("rate", [0.0, 0.3])
@pytest.mark.parametrize(
    ("width", "pieces", "window"), [(96, 3, 1), (40, 3, 1), (13, 2, 2), (33, 5, 1)]
)
def test_tok2vec_gives_thincs_vectors_and_gradients(width, pieces, window, rate, monkeypatch):
    def same_mask(shape, rate):
        kept = numpy.random.default_rng(shape).random(shape) >= (rate or 0)
        return (kept / (1 - (rate or 0))).astype("float32")

    class Ops(NumpyOps):
        get_dropout_mask = staticmethod(same_mask)

    monkeypatch.setattr(dropout, "draw_mask", same_mask)
    monkeypatch.setattr(windows, "draw_mask", same_mask)
    monkeypatch.setattr(maxout, "BLOCK_ROWS", 100)
    docs = documents.make(30, seed=width)
    docs.insert(3, Doc(docs[0].vocab))
    found = []
    for fast in (False, True):
        model = tok2vec(width, pieces, window, fast)
        set_dropout_rate(model, rate)
        for node in model.walk():
            node.ops = Ops()
        vectors, backprop = model.begin_update(docs)
        draw = numpy.random.default_rng(1)
        backprop([draw.normal(size=one.shape).astype("float32") for one in vectors])
        gradients = [node.get_grad(name) for node in model.walk() for name in node.param_names]
        found.append([*vectors, *model.predict(docs), *gradients])
    used = {internals.forward_of(node) for node in model.walk()}
    assert {
        maxout.forward,
        embedding.look_up,
        embedding.embed_each_type_once,
    } <= used and windows.forward in used
    for expected, ours in zip(*found, strict=True):
        assert ours.shape == expected.shape
        assert numpy.linalg.norm(ours - expected) <= 1e-5 * numpy.linalg.norm(expected)


def test_the_model_saves_as_spacys_and_a_weight_that_is_not_finite_shows():
    plain, fast = (tok2vec(16, 3, 1, fast) for fast in (False, True))
    assert [n.name for n in fast.walk()] == [n.name for n in plain.walk()]
    plain.from_bytes(fast.to_bytes())
    next(node for node in fast.walk() if node.name == "layernorm").get_param("G")[0] = numpy.nan
    assert numpy.isnan(fast.predict(documents.make(1, seed=0))[0]).any()


def test_a_layer_that_the_user_has_changed_is_left_alone():
    model = tok2vec(16, 3, 1, fast=False)
    for node in model.walk():
        if node.name == "maxout":
            internals.wrap_forward(node, lambda forward: lambda *given: forward(*given))
    assert not any(is_normed_maxout(node) or is_word_embedding(node) for node in model.walk())


@pytest.mark.parametrize("rate", [0.0, 0.1, 0.5, 1.0])
def test_masks_drop_at_the_rate_independently_and_follow_the_seed(rate):
    numpy.random.seed(0)
    first, second = (draw_mask((2000, 96), rate) for _ in range(2))
    numpy.random.seed(0)
    assert (draw_mask((2000, 96), rate) == first).all()
    assert set(first.ravel().tolist()) <= {0, numpy.float32(1 / (1 - rate)) if rate < 1 else 0}
    dropped = first == 0
    assert dropped.mean() == pytest.approx(rate, abs=0.004)
    for other in (second == 0, numpy.roll(dropped, 1, 0), numpy.roll(dropped, 1, 1)):
        assert (dropped & other).mean() == pytest.approx(rate**2, abs=0.004)
