"""The faster layers beside Thinc's own, on the same weights."""

import numpy
import pytest
import spacy
from spacy.ml.models import MaxoutWindowEncoder, MultiHashEmbed, build_Tok2Vec_model
from spacy.tokens import Doc
from spacy.vectors import Vectors
from thinc.api import NumpyOps, fix_random_seed, set_dropout_rate

from oarlock.accel import Target, accelerate
from oarlock.accel.cpu import dropout, embedding, encoder, maxout, tables, windows
from oarlock.accel.cpu.accelerators import ACCELERATORS
from oarlock.accel.shared.masks import draw_mask
from oarlock.accel.shared.nodes import is_normed_maxout, on_arrays
from oarlock.patches import internals
from support import documents


def tok2vec(width, pieces, window, fast, depth=2, vocab=None, noise=0.1, remembered=None):
    fix_random_seed(0)
    nlp = spacy.blank("en", vocab=vocab or True)
    embed = MultiHashEmbed(width, ["NORM", "SHAPE"], [50, 7], bool(nlp.vocab.vectors_length))
    model = build_Tok2Vec_model(embed, MaxoutWindowEncoder(width, window, pieces, depth))
    model.initialize([Doc(nlp.vocab, ["a"])])
    for node in model.walk():
        for name in node.param_names:
            node.get_param(name)[...] += numpy.random.normal(0, noise, node.get_param(name).shape)
    if fast:
        nlp.add_pipe("tok2vec").model = model
        accelerate(Target(nlp, remembered=remembered), ACCELERATORS)
    return model


def some_docs(seed, vectors=None):
    vocab = spacy.blank("en").vocab
    rows = numpy.random.default_rng(0).normal(size=(4, 20)).astype("float32")
    if vectors == "floret":
        vocab.vectors = Vectors(data=rows, mode="floret", minn=2, maxn=3, strings=vocab.strings)
    elif vectors:
        for word, row in zip(documents.VERBS, rows, strict=True):
            vocab.set_vector(word, row)
    short = [Doc(vocab, ["Ada", "sails", "to"][:length]) for length in range(4)]
    return [*documents.make(30, seed, vocab), *short]


def results(model, docs):
    vectors, backprop = model.begin_update(docs)
    draw = numpy.random.default_rng(1)
    backprop([draw.normal(size=one.shape).astype("float32") for one in vectors])
    gradients = [node.get_grad(name) for node in model.walk() for name in node.param_names]
    return [*vectors, *model.predict(docs), *gradients]


def assert_alike(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        assert numpy.linalg.norm(ours - theirs) <= 1e-5 * numpy.linalg.norm(theirs)


@pytest.mark.parametrize(
    ("width", "depth", "vectors", "noise"),
    [(96, 4, None, 0), (96, 4, None, 0.1), (16, 1, "default", 0.1), (64, 8, "floret", 0.1)],
)
def test_the_usual_tok2vec_gives_thincs_vectors_and_gradients(width, depth, vectors, noise):
    docs = some_docs(width, vectors)
    plain, fast = (tok2vec(width, 3, 1, one, depth, docs[0].vocab, noise) for one in (False, True))
    assert all(map(on_arrays, fast.layers))
    assert_alike(results(fast, docs), results(plain, docs))


def test_with_dropout_its_gradient_is_that_of_its_own_masks():
    docs = some_docs(0, "default")
    model = tok2vec(32, 3, 1, True, 3, docs[0].vocab)
    set_dropout_rate(model, 0.3)
    draw = numpy.random.default_rng(0)
    slopes = [draw.normal(size=(len(doc), 32)).astype("float32") for doc in docs]

    def forward():
        numpy.random.seed(0)
        vectors, backprop = model.begin_update(docs)
        return numpy.concatenate(vectors).astype("float64"), backprop

    dropped, backprop = forward()
    assert abs(dropped - numpy.concatenate(model.predict(docs))).mean() > 0.5
    backprop(slopes)
    for node in model.walk():
        for name in node.param_names:
            weights, gradient = node.get_param(name), node.get_grad(name)
            step, before = 1e-3 * gradient / numpy.linalg.norm(gradient), weights.copy()
            sides = []
            for sign in (1, -1):
                weights[...] = before + sign * step
                sides.append((forward()[0] * numpy.concatenate(slopes)).sum())
            weights[...] = before
            assert (sides[0] - sides[1]) / 2 == pytest.approx((step * gradient).sum(), rel=0.03)


@pytest.mark.parametrize("vectors", [None, "default"])
def test_a_document_gets_the_same_bytes_in_any_batch_whatever_is_remembered(vectors, monkeypatch):
    monkeypatch.setattr(embedding, "REMEMBERED", 30)
    docs = list(filter(len, some_docs(1, vectors)))
    together = tok2vec(32, 3, 1, True, 4, docs[0].vocab).predict(docs)
    model = tok2vec(32, 3, 1, True, 4, docs[0].vocab, remembered={})
    assert [model.predict([doc])[0].tobytes() for doc in docs] == [v.tobytes() for v in together]


@pytest.mark.parametrize("rate", [0.0, 0.3])
@pytest.mark.parametrize(("width", "pieces", "window"), [(40, 3, 1), (13, 2, 2), (33, 5, 1)])
def test_a_tok2vec_of_another_shape_gives_thincs_vectors_and_gradients(
    width, pieces, window, rate, monkeypatch
):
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
        found.append(results(model, docs))
    used = {internals.forward_of(node) for node in model.walk()}
    assert {maxout.forward, tables.look_up, windows.forward} <= used
    assert_alike(found[1], found[0])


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
    for fits in (is_normed_maxout, embedding.fits, encoder.fits):
        assert not any(map(fits, model.walk()))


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
