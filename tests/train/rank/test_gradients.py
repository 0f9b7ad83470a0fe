"""Ranks in real processes make the update that spaCy makes on the whole batch."""

import numpy
import pytest
import spacy

import oarlock
from oarlock.runtime.child import Child
from support import documents
from support.marks import slow
from support.stepping_rank import nothing
from support.steps import assert_equals_spacy, assert_identical, config_for, take_steps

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


@pytest.mark.parametrize("change", [{"use_upper": False}, {"maxout_pieces": 1}])
def test_a_parser_without_an_upper_layer_or_maxout_adds_up_too(ranks, data, change):
    config = config_for(["ner"], data, "gaps")
    config["components"]["ner"]["model"].update(change)
    assert_equals_spacy(take_steps(ranks[:2], config, data / "gaps")[0], config)


def test_a_beam_parsers_update_adds_up_too(ranks, data):
    config = config_for(["parser"], data, "whole")
    beam = {"beam_width": 3, "beam_density": 0.01, "beam_update_prob": 1.0}
    config["components"]["parser"].update(factory="beam_parser", **beam)
    assert_equals_spacy(take_steps(ranks[:2], config, data / "whole")[0], config)


@pytest.mark.slow
def test_ranks_on_different_kinds_of_processor_keep_the_same_weights(data):
    config = config_for(["tagger", "ner"], data, "whole")
    config["components"]["tok2vec"]["model"]["embed"]["rows"] = [3001] * 4
    config["training"]["optimizer"]["grad_clip"] = 1e-3
    # As on two hosts, each has its own weights. The second time, Thinc's optimizer steps them.
    apart = {"oarlock.collective.shared.SharedCollective._map": nothing}
    thincs = {**apart, "oarlock.accel.shared.adam.is_plain_adam": nothing}
    with (
        Child("support.stepping_rank", {"OPENBLAS_CORETYPE": "Nehalem"}) as old,
        Child("support.stepping_rank") as new,
    ):
        assert_identical(
            take_steps([old, new], config, data / "whole", patches={0: apart, 1: apart})
        )
        assert_identical(
            take_steps([old, new], config, data / "whole", patches={0: thincs, 1: thincs})
        )


@pytest.mark.parametrize("sabotage", ["remove", "average"])
def test_the_comparison_fails_without_a_true_sum(ranks, data, sabotage):
    config = config_for(["tagger"], data, "whole")
    with pytest.raises(AssertionError):
        assert_equals_spacy(
            take_steps(ranks[:2], config, data / "whole", sabotage=sabotage)[0], config
        )
