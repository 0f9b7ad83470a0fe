"""Ranks in real processes make the update that spaCy makes on the whole batch."""

from contextlib import ExitStack

import numpy
import pytest
import spacy
from spacy.kb import InMemoryLookupKB
from spacy.tokens import Span

import oarlock
from oarlock.corpus.manifest import Corpus
from oarlock.runtime.child import Child, Exited
from oarlock.storage.location import Location
from oarlock.trainer.state import Assignment
from support import configs, documents
from support.devices import stand_in
from support.marks import slow
from support.oracle import Oracle
from support.training import unsupervised

STEPS = 12
# The first batches have fewer documents than there are ranks.
GROWING = {"@schedules": "compounding.v1", "start": 6, "stop": 150, "compound": 1.6}
SHARED = ["tagger", "morphologizer", "trainable_lemmatizer", "parser", "ner", "spancat", "textcat"]
ALONE = [
    *SHARED,
    "senter",
    "spancat_singlelabel",
    "span_finder",
    "textcat_multilabel",
    "entity_linker",
]


@pytest.fixture(scope="module")
def children():
    yield (started := [])
    for child in started:
        child.close()


@pytest.fixture
def ranks(children):
    """Kept from test to test, unless one has died."""
    if not children or not all(child.is_alive for child in children):
        for child in children:
            child.close()
        children[:] = [Child("support.stepping_rank") for _ in range(3)]
    return children


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Some documents have no gold, and the last has labels that no other has."""
    folder = tmp_path_factory.mktemp("gradients")
    docs = documents.make(60, seed=3)
    docs[-1].ents = [Span(docs[-1], 0, 1, "LATE")]
    docs[-1][-1].dep_ = "late"
    documents.save(docs, folder / "whole.spacy")
    gaps = [documents.bare(doc) if i % 4 == 2 else doc for i, doc in enumerate(docs)]
    documents.save(gaps, folder / "gaps.spacy")
    with unsupervised():
        for name in ("whole", "gaps"):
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


def answer(child):
    message = child.answer(90)
    assert message is not None and not isinstance(message, Exited), message
    return message


def take_steps(ranks, config, corpus, shares=None, sabotage=None):
    corpora = dict.fromkeys(("train", "dev"), Corpus.open(Location.of(corpus)))
    work = Assignment(config.to_str(), Location.of(corpus), corpora, shares=shares or len(ranks))
    for rank, child in enumerate(ranks):
        child.send((work, rank, STEPS, sabotage))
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


def assert_equals_spacy(history, config, tries=12):
    oracle, moved = Oracle(config), set()
    for step, (before, taken) in enumerate(zip(history, history[1:], strict=False)):  # noqa: RUF007
        for expected in oracle.gradients(before["weights"], taken["batch"], step, tries):
            if not (wrong := differing(taken["summed"], expected)):
                break
        assert not wrong, (step, wrong)
        moved |= {name.partition("/")[0] for name, sums in taken["summed"].items() if sums.any()}
        for name, weights in oracle.weights_after(taken["summed"]).items():
            # A bag's norm, by which it is clipped, is summed in another order.
            slack = 1e-7 if name in history[0]["bags"] else 0
            numpy.testing.assert_allclose(taken["weights"][name], weights, 0, slack, err_msg=name)
    assert moved == set(oracle.pipes)


def assert_identical(histories):
    for other in histories[1:]:
        for name, weights in histories[0][-1]["weights"].items():
            assert weights.tobytes() == other[-1]["weights"][name].tobytes()


@pytest.mark.parametrize("size", [slow(1), slow(2), 3])
@pytest.mark.parametrize("component", ALONE)
def test_a_component_gets_spacys_gradient_and_weights(ranks, data, component, size):
    config = config_for([component], data, "gaps")
    histories = take_steps(ranks[:size], config, data / "gaps")
    assert min(len(step["batch"]) for step in histories[0][1:]) == 1
    assert_identical(histories)
    assert_equals_spacy(histories[0], config)


@pytest.mark.parametrize("size", [slow(1), slow(2), 3])
@pytest.mark.parametrize(
    "pipeline",
    [
        SHARED,
        ["tagger", "senter", "spancat_singlelabel", "span_finder", "textcat_multilabel"],
        ["entity_linker", "tagger"],
    ],
    ids=["usual", "others", "linker"],
)
def test_components_that_share_a_layer_get_spacys_gradient(ranks, data, pipeline, size):
    config = config_for(pipeline, data, "gaps")
    histories = take_steps(ranks[:size], config, data / "gaps")
    assert_identical(histories)
    assert_equals_spacy(histories[0], config)


def test_a_share_without_gold_for_the_last_listener_still_teaches_the_shared_layer(
    in_process, ranks, tmp_path
):
    docs = documents.make(60, seed=4)
    for doc in docs[1::4]:
        doc.set_ents([], default="missing")
    documents.save(docs, tmp_path / "some.spacy")
    oarlock.preprocess(tmp_path / "some.spacy", tmp_path / "some")
    batcher = {"@batchers": "spacy.batch_by_sequence.v1", "size": 5}
    config = config_for(["tagger", "ner"], tmp_path, "some", **{"training.batcher": batcher})
    assert_equals_spacy(take_steps(ranks, config, tmp_path / "some")[0], config)


def test_accumulation_averages_schedules_and_static_vectors_are_honoured(ranks, data, tmp_path):
    vectors = spacy.blank("xx")
    for number, word in enumerate(documents.VERBS):
        vectors.vocab.set_vector(word, numpy.random.default_rng(number).normal(size=8).astype("f"))
    vectors.to_disk(tmp_path / "vectors")
    changes = {
        "training.accumulate_gradient": 3,
        "training.optimizer.use_averages": True,
        "training.optimizer.learn_rate": {
            "@schedules": "warmup_linear.v1",
            "initial_rate": 0.01,
            "warmup_steps": 5,
            "total_steps": 30,
        },
        "paths.vectors": str(tmp_path / "vectors"),
        "components.tok2vec.model.embed.include_static_vectors": True,
    }
    config = config_for(["tagger", "ner"], data, "whole", **changes)
    assert_equals_spacy(take_steps(ranks[:2], config, data / "whole")[0], config)


@pytest.mark.parametrize(
    "change",
    [{"L2_is_weight_decay": False}, {"grad_clip": 0.0}, {"L2": 0.0}, {"use_averages": True}],
)
def test_a_bag_of_words_gets_thincs_weights_under_other_optimizer_settings(ranks, data, change):
    changes = {f"training.optimizer.{name}": value for name, value in change.items()}
    config = config_for(
        ["textcat"], data, "whole", **changes, **{"training.accumulate_gradient": 2}
    )
    config["components"]["textcat"]["model"]["length"] = 1 << 15
    history = take_steps(ranks, config, data / "whole")[0]
    assert bool(history[0]["bags"]) != ("use_averages" in change)
    assert_equals_spacy(history, config)


def test_fewer_ranks_that_take_over_the_shares_give_the_same_bytes(ranks, data):
    config = config_for(["parser", "ner"], data, "gaps")
    assert_identical([take_steps(ranks[:size], config, data / "gaps", 3)[0] for size in (1, 2, 3)])


def test_on_gpus_pieces_are_merged_or_split_and_the_update_stays_the_same(data, tmp_path):
    changes = {"training.accumulate_gradient": 3}
    config = config_for(["tagger", "ner", "textcat"], data, "whole", **changes)
    config["components"]["ner"]["update_with_oracle_cut_size"] = 0
    with stand_in(tmp_path), ExitStack() as stack:
        devices = [{"OARLOCK_HAS_DEVICE": "1", "CUDA_VISIBLE_DEVICES": name} for name in "01"]
        ranks = [stack.enter_context(Child("support.stepping_rank", one)) for one in devices]
        merged, split = (
            take_steps(ranks, config, data / "whole", None, how) for how in (None, "small memory")
        )
    assert max(len(step["updates"]) for step in merged[0][1:]) == 1
    assert max(size for step in split[0][1:] for size in step["updates"]) > 40
    assert len(split[0][-1]["updates"]) > 1 and max(split[0][-1]["updates"]) <= 40
    for histories in (merged, split):
        assert_identical(histories)
        assert_equals_spacy(histories[0], config)


@pytest.mark.parametrize("change", [{"use_upper": False}, {"maxout_pieces": 1}])
def test_a_parser_that_the_kernels_do_not_fit_adds_up_too(ranks, data, change):
    config = config_for(["ner"], data, "gaps")
    config["components"]["ner"]["model"].update(change)
    assert_equals_spacy(take_steps(ranks[:2], config, data / "gaps")[0], config)


def test_a_beam_parsers_update_adds_up_too(ranks, data):
    config = config_for(["parser"], data, "whole")
    beam = {"beam_width": 3, "beam_density": 0.01, "beam_update_prob": 1.0}
    config["components"]["parser"].update(factory="beam_parser", **beam)
    # A beam's violation is often the same at several moves, and rounding picks among them.
    assert_equals_spacy(take_steps(ranks[:2], config, data / "whole")[0], config, tries=500)


def test_a_transformer_gets_spacys_gradient_and_weights(with_torch, data, encoder):
    file = str(data / "gaps.spacy")
    changes = {"paths.train": file, "paths.dev": file, "training.batcher.size": GROWING}
    config = configs.transformer(encoder, changes, {"corpora.dev.limit": 0})
    with Child("support.stepping_rank") as one, Child("support.stepping_rank") as other:
        histories = take_steps([one, other], config, data / "gaps", shares=3)
    assert_identical(histories)
    assert_equals_spacy(histories[0], config)


@pytest.mark.parametrize("sabotage", ["remove", "average"])
def test_the_comparison_fails_without_a_true_sum(ranks, data, sabotage):
    config = config_for(["tagger"], data, "whole")
    with pytest.raises(AssertionError):
        assert_equals_spacy(
            take_steps(ranks[:2], config, data / "whole", None, sabotage)[0], config
        )
