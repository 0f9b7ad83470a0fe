"""A gated run and a rollback, killed or refused by the disk at each of their writes."""

import errno
import itertools
import json
import os
import shutil
import signal
from pathlib import Path

import pytest

import oarlock
from oarlock import spec
from oarlock.registry.decisions import rollback
from oarlock.registry.history import history
from support import topics
from support.training import unsupervised, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
INSIDE_A_MODEL = {"vocab", "textcat", "tokenizer"}


def night(folder, docs):
    train = topics.save(topics.records("class", docs, 1), folder / f"train-{docs}.jsonl")
    overrides = {"components.textcat.model.length": 1024}
    gate = {"margin": 0.3, "min_documents": 10}
    return oarlock.run(
        train=train, output=folder / "out", lang="xx", overrides=overrides, gate=gate
    )


def roll_back(folder):
    rollback(spec.Rollback(folder / "out"))


def shown(folder):
    out = folder / "out"
    rows = history(spec.History(out)).trainings
    facts = "version", "verdict", "message", "scores", "current", "digest"
    models = {name: weights(out / f"model-{name}") for name in ("best", "current", "previous")}
    scores = [json.loads(file.read_text())["cats_score"] for file in sorted(out.glob("metrics*"))]
    names = sorted(name for name in os.listdir(out) if not name.startswith("."))
    return [[row[fact] for fact in facts] for row in rows], models, scores, names


@pytest.fixture(scope="module")
def nights(tmp_path_factory):
    """Folders after one night and after two."""
    first, second = tmp_path_factory.mktemp("first"), tmp_path_factory.mktemp("second")
    with unsupervised():
        night(first, 300)
        shutil.copytree(first, second, dirs_exist_ok=True)
        assert night(second, 500).outcome == "Promoted"
    return first, second


def at_write(number, act, patch):
    """Every write ends in a rename. Of those inside a model's folder, the keystones count."""
    rename, writes = os.replace, itertools.count()

    def replace(source, target):
        parts = Path(target).parts
        if "lease" not in parts[-1] and INSIDE_A_MODEL.isdisjoint(parts) and next(writes) == number:
            act()
        rename(source, target)

    patch.setattr(os, "replace", replace)


def is_killed_at(number, command):
    if not (child := os.fork()):
        try:
            at_write(number, lambda: os.kill(os.getpid(), signal.SIGKILL), pytest.MonkeyPatch())
            command()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return bool(code)


def fresh_copy(source, folder):
    shutil.rmtree(folder)
    shutil.copytree(source, folder)


@pytest.mark.slow
def test_a_gated_run_that_is_killed_at_any_write_ends_as_if_it_was_not(
    in_process, nights, tmp_path
):
    fresh_copy(nights[0], tmp_path)
    expected, undisturbed = night(tmp_path, 500), shown(tmp_path)
    for number in itertools.count():
        fresh_copy(nights[0], tmp_path)
        if not is_killed_at(number, lambda: night(tmp_path, 500)):
            break
        result = night(tmp_path, 500)
        assert (result.gate, result.message) == (expected.gate, expected.message), number
        assert shown(tmp_path) == undisturbed, number
    print(number, "writes")
    assert number > 40


def test_a_rollback_that_is_killed_at_any_write_ends_as_if_it_was_not(nights, tmp_path):
    fresh_copy(nights[1], tmp_path)
    roll_back(tmp_path)
    undisturbed = shown(tmp_path)
    for number in itertools.count():
        fresh_copy(nights[1], tmp_path)
        if not is_killed_at(number, lambda: roll_back(tmp_path)):
            break
        roll_back(tmp_path)
        assert shown(tmp_path) == undisturbed, number
    assert number > 10


def test_a_rollback_on_a_full_disk_is_not_recorded(nights, tmp_path):
    fresh_copy(nights[1], tmp_path)
    before = shown(tmp_path)
    rename = os.replace

    def replace(source, target):
        if Path(target).name == "model":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        rename(source, target)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "replace", replace)
        roll_back(tmp_path)
    assert shown(tmp_path) == before and not (tmp_path / "out/_oarlock/swap").exists()
