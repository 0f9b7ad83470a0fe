"""Ranks in real processes take some steps, which are compared with spaCy's on the whole batch."""

import numpy
from spacy.kb import InMemoryLookupKB
from spacy.tokens import Doc, Span

import oarlock
from oarlock.corpus.manifest import Corpus
from oarlock.runtime.child import Exited
from oarlock.storage.location import Location
from oarlock.train.rank.assignment import Assignment
from support import configs, documents
from support.oracle import Oracle
from support.training import unsupervised

STEPS = 12
# The first batches have fewer documents than there are ranks.
GROWING = {"@schedules": "compounding.v1", "start": 6, "stop": 150, "compound": 1.6}


def make_data(folder):
    """Some documents have no gold, and the last has labels that no other has."""
    docs = documents.make(60, seed=3)
    docs[-1].ents = [Span(docs[-1], 0, 1, "LATE")]
    docs[-1][-1].dep_ = "late"
    documents.save(docs, folder / "whole.spacy")
    gaps = [documents.bare(doc) if i % 4 == 2 else doc for i, doc in enumerate(docs)]
    documents.save(gaps, folder / "gaps.spacy")
    # A zero-width space is a token that has no wordpiece.
    blank = Doc(docs[0].vocab, ["\u200b"] * 2, tags=["PUN"] * 2, ents=["O"] * 2)
    documents.save(
        [blank if i % 7 == 3 else doc for i, doc in enumerate(gaps)], folder / "odd.spacy"
    )
    with unsupervised():
        for name in ("whole", "gaps", "odd"):
            oarlock.preprocess(folder / f"{name}.spacy", folder / name)
    kb = InMemoryLookupKB(docs[0].vocab, 64)
    for number, entity in enumerate(("QPER", "QLOC")):
        kb.add_entity(entity, 10, numpy.random.default_rng(number).normal(size=64))
    for alias in documents.PEOPLE + documents.PLACES[:-1]:
        kb.add_alias(" ".join(alias), ["QPER", "QLOC"], [0.5, 0.5])
    kb.to_disk(folder / "kb")
    return folder


def config_for(pipeline, data, name, **changes):
    file = str(data / f"{name}.spacy")
    paths = {"paths.train": file, "paths.dev": file, "training.batcher.size": GROWING}
    linker = "entity_linker" in pipeline
    config = configs.tiny(["sentencizer"] * linker + pipeline, paths, changes)
    components = config["components"]
    if linker:
        config["training"]["annotating_components"] = ["sentencizer"]
        loader = {"@misc": "spacy.KBFromFile.v1", "kb_path": str(data / "kb")}
        config["initialize"]["components"]["entity_linker"] = {"kb_loader": loader}
    parsers = [name for name in ("parser", "ner") if name in components]
    for number, parser in enumerate(parsers):
        components[parser]["update_with_oracle_cut_size"] = 0 if number else 8
    if "tok2vec" in components:
        for name in {"textcat", "textcat_multilabel"} & set(components):
            components[name]["model"] = {
                "@architectures": "spacy.TextCatCNN.v2",
                "exclusive_classes": name == "textcat",
                "tok2vec": configs.LISTENER,
            }
        if "senter" in components:
            model = {"@architectures": "spacy.Tagger.v2", "tok2vec": configs.LISTENER}
            components["senter"]["model"] = model
    return config


def transformer_config(encoder, data, **changes):
    """A tagger and an NER, on texts longer than a window, in batches that are accumulated."""
    file, model = str(data / "odd.spacy"), "components.transformer.model"
    spans = {"@span_getters": "spacy-transformers.strided_spans.v1", "window": 12, "stride": 8}
    settings = {"paths.train": file, "paths.dev": file, "training.batcher.size": GROWING}
    settings.update({f"{model}.get_spans": spans, "training.accumulate_gradient": 3})
    config = configs.transformer(encoder, settings, changes)
    components = config["components"]
    components["ner"]["update_with_oracle_cut_size"] = 0
    listener = {**components["ner"]["model"]["tok2vec"], "grad_factor": 0.5}
    tagger = {"@architectures": "spacy.Tagger.v2", "tok2vec": listener}
    components["tagger"] = {"factory": "tagger", "model": tagger}
    config["nlp"]["pipeline"] = ["transformer", "ner", "tagger"]
    return config


def answer(child):
    message = child.answer(90 if child.is_alive else 1)
    assert message is not None and not isinstance(message, Exited), str(message)
    return message


def take_steps(ranks, config, corpus, shares=None, **how):
    corpora = dict.fromkeys(("train", "dev"), Corpus.open(Location.of(corpus)))
    work = Assignment(config.to_str(), Location.of(corpus), corpora, shares=shares or len(ranks))
    for rank, child in enumerate(ranks):
        child.send((work, rank, STEPS, how))
    addresses = [answer(child) for child in ranks]
    for child in ranks:
        child.send(addresses)
    return [answer(child) for child in ranks]


def differing(summed, expected):
    assert set(expected) <= set(summed)
    norm = numpy.linalg.norm
    scale = max(map(norm, expected.values()), default=0)
    wanted = {name: expected.get(name, values * 0) for name, values in summed.items()}
    return [
        n for n, w in wanted.items() if not norm(summed[n] - w) <= 2e-5 * norm(w) + 2e-6 * scale
    ]


def assert_equals_spacy(history, config):
    oracle, moved = Oracle(config), set()
    for step, (before, taken) in enumerate(zip(history, history[1:], strict=False)):  # noqa: RUF007
        for expected in oracle.gradients(before["weights"], taken["batch"], taken["scores"], step):
            if not (wrong := differing(taken["summed"], expected)):
                break
        assert not wrong, (step, wrong)
        moved |= {name.partition("/")[0] for name, sums in taken["summed"].items() if sums.any()}
        for name, weights in oracle.weights_after(taken["summed"]).items():
            # The norm, by which a gradient is clipped, is summed in another order.
            numpy.testing.assert_allclose(taken["weights"][name], weights, 3e-7, 2e-7, err_msg=name)
    assert moved == set(oracle.pipes)


def assert_identical(histories):
    for other in histories[1:]:
        for name, weights in histories[0][-1]["weights"].items():
            assert weights.tobytes() == other[-1]["weights"][name].tobytes()
