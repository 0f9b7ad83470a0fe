"""Fails when a private name of spaCy or Thinc moves."""

import numpy
import spacy
from spacy.training import Example
from thinc.api import Linear, SparseLinear_v2

from oarlock.patches import internals
from support import configs, documents


def test_a_forward_can_be_wrapped_and_a_gradient_dropped():
    layer = Linear(2, 2).initialize()
    internals.wrap_forward(
        layer, lambda forward: lambda m, x, is_train: forward(m, x * 0, is_train)
    )
    result, backprop = layer.begin_update(numpy.ones((1, 2), "f"))
    backprop(result + 1)
    assert not result.any() and layer.has_grad("b")
    internals.drop_gradient(layer, "b")
    assert not layer.has_grad("b")


def test_a_sparse_layers_backprop_can_be_given_another_layer():
    one, other = (SparseLinear_v2(2, 8).initialize() for _ in range(2))
    features = numpy.ones(1, "uint64"), numpy.ones(1, "f"), numpy.ones(1, "int32")
    scores, backprop = one.begin_update(features)
    internals.set_sparse_layer(backprop, other)
    backprop(scores + 1)
    assert other.get_grad("W").any() and not one.has_grad("W")


def test_listeners_unseen_classes_and_annotating_can_be_reached():
    nlp = spacy.util.load_model_from_config(configs.tiny(["ner"]))
    examples = [Example(documents.bare(doc), doc) for doc in documents.make(3, 0, nlp.vocab)]
    nlp.initialize(lambda: examples)
    ner, tok2vec = nlp.get_pipe("ner"), nlp.get_pipe("tok2vec")
    ner.add_label("NEW")
    docs = internals.run_pipe(nlp, "tok2vec", tok2vec, [example.x for example in examples], 8)
    assert docs[0].tensor.shape == (len(docs[0]), 16)
    assert (
        set(internals.unseen_mask(ner.model.predict(docs)).nonzero()[0])
        == ner.model.attrs["unseen_classes"]
        != set()
    )
    internals.add_labels_of(ner, [spacy.tokens.Doc(nlp.vocab, ["x"], ents=["B-MET"])])
    assert "MET" in ner.labels
    assert internals.words_of(examples[0]) == ([token.text for token in docs[0]],) * 2
    tok2vec.update(examples)
    internals.set_listener_backprop(tok2vec.listeners[0], print)
    outputs, backprop = internals.sent_to_listener(tok2vec.listeners[0])
    assert len(outputs) == 3 and backprop is print
    assert tok2vec.listeners[0].begin_update(docs)[1] is print
