"""Steps on GPUs: over the stand-in, and with `-m gpu` on real devices."""

from contextlib import ExitStack

import pytest
from spacy.cli.init_config import init_config

from oarlock.corpus.manifest import Corpus
from oarlock.runtime.child import Child
from oarlock.runtime.cuda import usable_devices
from oarlock.storage.location import Location
from oarlock.train.rank.assignment import Assignment
from support import stepping_rank
from support.devices import needs_compiler, stand_in
from support.steps import (
    answer,
    assert_equals_spacy,
    assert_identical,
    config_for,
    take_steps,
    transformer_config,
)

ON_DEVICE = {
    "hash embeddings",
    "maxout with layer norm",
    "dropout",
    "Adam",
    "parser and NER predictions",
}
SMALL_BUCKETS = {"oarlock.train.rank.buckets.BUCKET_FLOATS": 1500}


def on_device(name):
    return {"OARLOCK_HAS_DEVICE": "1", "CUDA_VISIBLE_DEVICES": name, "TEST_WITH_TORCH": "1"}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("stand-in", marks=needs_compiler),
        pytest.param("real", marks=pytest.mark.gpu),
    ],
)
def ranks(request, tmp_path_factory):
    """Two, which share a real GPU if there is only one."""
    with ExitStack() as stack:
        if request.param == "stand-in":
            stack.enter_context(stand_in(tmp_path_factory.mktemp("devices")))
        names = (usable_devices() * 2)[:2]
        yield [stack.enter_context(Child("support.stepping_rank", on_device(one))) for one in names]


def assert_right(histories, config):
    assert_identical(histories)
    assert_equals_spacy(histories[0], config)


@pytest.mark.parametrize(
    "pipeline",
    [["tagger", "ner", "textcat"], ["morphologizer", "parser", "spancat"], ["textcat"]],
    ids=" ".join,
)
def test_pieces_are_merged_and_the_update_is_spacys(ranks, data, pipeline):
    changes = {"training.accumulate_gradient": 3, "training.optimizer.use_averages": True}
    config = config_for(pipeline, data, "whole", **changes)
    for parser in {"ner", "parser"} & set(pipeline):
        config["components"][parser]["update_with_oracle_cut_size"] = 0
    histories = take_steps(ranks, config, data / "whole")
    used = set(histories[0][0]["accelerated"])
    if len(pipeline) > 1:
        assert used >= ON_DEVICE and used & {"the NER's oracle", "the parser's oracle"}
    assert max(len(step["updates"]) for step in histories[0][1:]) == 1
    assert_right(histories, config)


@pytest.mark.parametrize("shares", [2, 3])
def test_a_transformers_gradients_are_summed_during_its_backprop(ranks, data, encoder, shares):
    config = transformer_config(encoder, data)
    patches = dict.fromkeys((0, 1), SMALL_BUCKETS)
    histories = take_steps(ranks, config, data / "odd", shares, patches=patches)
    assert "transformer" in histories[0][0]["accelerated"]
    assert histories[0][-1]["begun"] > 3 or "staged" in histories[0][0]["collective"]
    assert_right(histories, config)


def test_a_share_that_runs_out_of_memory_is_split_even_after_its_sums_have_begun(
    ranks, data, encoder
):
    config = transformer_config(encoder, data)
    patches = dict.fromkeys((0, 1), SMALL_BUCKETS)
    histories = take_steps(ranks, config, data / "odd", memory=40, patches=patches)
    assert max(size for step in histories[0][1:] for size in step["updates"]) > 40
    assert len(histories[0][-1]["updates"]) > 1 and max(histories[0][-1]["updates"]) <= 40
    assert_right(histories, config)


@pytest.mark.parametrize(
    ("patch", "off"),
    [
        ({"oarlock.accel.cuda.adam.launch": stepping_rank.nothing}, {"Adam"}),
        (
            {"oarlock.accel.cuda.layers.launch": stepping_rank.broken},
            {"hash embeddings", "maxout with layer norm", "dropout"},
        ),
        (
            {"oarlock.accel.shared.transitions._scatter": stepping_rank.nothing},
            {"the NER's oracle", "parser and NER updates"},
        ),
    ],
    ids=["wrong step", "raises", "wrong gradient"],
)
def test_an_accelerator_that_fails_its_check_on_one_rank_is_off_on_all(ranks, data, patch, off):
    config = config_for(["ner"], data, "whole")
    histories = take_steps(ranks, config, data / "whole", patches={1: patch})
    for history in histories:
        used = set(history[0]["accelerated"])
        assert not used & off and used >= (ON_DEVICE | {"the NER's oracle"}) - off
    assert all(any(name in line for line in histories[0][0]["warnings"]) for name in off)
    assert_right(histories, config)


def test_a_wrong_transformer_is_turned_off(ranks, data, encoder):
    config = transformer_config(encoder, data)
    patch = {"oarlock.accel.transformer.encoder._Layout.as_given": stepping_rank.as_it_is}
    histories = take_steps(ranks, config, data / "odd", patches={0: patch})
    assert not any("transformer" in history[0]["accelerated"] for history in histories)
    assert_right(histories, config)


@needs_compiler
@pytest.mark.parametrize(
    ("model", "most"),
    [
        ("cnn", {"to device": 15, "to host": 5, "waits": 5, "launches": 160}),
        (
            "transformer",
            {"to device": 6, "to host": 3, "waits": 3, "conversions": 2, "launches": 130},
        ),
    ],
)
def test_a_step_takes_few_copies_waits_and_launches_beside_spacys(
    model, most, encoder, annotated, corpora, tmp_path
):
    config = init_config(lang="xx", pipeline=["ner"], gpu=model == "transformer")
    config["paths"].update(train=annotated["paths.train"], dev=annotated["paths.dev"])
    config["training"]["batcher"] = {"@batchers": "spacy.batch_by_sequence.v1", "size": 32}
    if model == "transformer":
        config["components"]["transformer"]["model"]["name"] = encoder
    train = Corpus.open(Location.of(corpora["paths.train"]))
    with stand_in(tmp_path), Child("support.counting_rank", on_device("0")) as rank:
        rank.send(Assignment(config.to_str(), train.root, {"train": train}))
        theirs, ours = answer(rank)
    print(f"\n{model}\n  spaCy: {theirs}\n  Oarlock: {ours}")
    assert ours.keys() == most.keys()
    assert all(ours[kind] <= most[kind] and 5 * ours[kind] < theirs[kind] for kind in most)
