"""Evaluation on spare workers ends exactly as evaluation by the ranks does."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import oarlock
from support import configs
from support.commands import wait_until
from support.training import FAULTS, outcome, state


@pytest.fixture(scope="module")
def folder(corpora, tmp_path_factory):
    """Patience runs out between two evaluations, and an evaluation takes longer than its steps."""
    folder = tmp_path_factory.mktemp("evaluators")
    changes = {
        "nlp.pipeline": ["tok2vec", "ner", "slow"],
        "components.slow": {"factory": "slow", "seconds": 0.005, "hold": str(folder / "hold")},
        "training.patience": 25,
        "training.max_steps": 5000,
        "training.optimizer.use_averages": True,
    }
    configs.tiny(["ner"], corpora, changes).to_disk(folder / "config.cfg")
    return folder


@pytest.fixture(scope="module")
def train(client, folder):
    def call(output, workers, **options):
        result = oarlock.train(
            folder / "config.cfg",
            output,
            code=FAULTS,
            ranks=1,
            workers=workers,
            client=client,
            **options,
        )
        scores = [
            (one["step"], one["score"], one["losses"]) for one in state(output)["evaluations"]
        ]
        meta = json.loads((output / "model-best/meta.json").read_text())["performance"]
        return result.best_step, result.last_step, scores, meta["ents_f"], outcome(output)

    return call


@pytest.fixture(scope="module")
def inline(train, folder):
    found = train(folder / "inline", workers=1)
    assert found[1] % 10 == 5 and found[1] > 40
    return found


def has_two_pending(output):
    return any(output.glob("trainings/*/checkpoint-*")) and len(state(output)["pending"]) == 2


def test_the_same_model_is_chosen_and_training_stops_at_the_same_step(
    train, inline, tmp_path, capsys
):
    assert train(tmp_path, workers=2) == inline
    said = capsys.readouterr().err
    assert "1 spare worker evaluates" in said and "waiting for evaluators" in said
    logged = [
        int(row[1])
        for row in map(str.split, said.splitlines())
        if len(row) == 8 and row[0].isdigit()
    ]
    assert logged == [step for step, *_ in inline[2]]
    assert len(list((tmp_path / "trainings/0001").iterdir())) == 7


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_pending_evaluations_are_made_up_after_a_resume(train, inline, folder, tmp_path, workers):
    (folder / "hold").touch()
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(train, tmp_path, 2)
        try:
            wait_until(lambda: has_two_pending(tmp_path))
            # Taking the lease away is the way to end a training that runs in this process.
            (tmp_path / "_oarlock/lease-00000009.json").write_text('{"released": true}')
            assert "taken over" in str(first.exception(60))
        finally:
            (folder / "hold").unlink()
    assert (state(tmp_path)["step"], state(tmp_path)["evaluations"]) == (11, [])
    assert train(tmp_path, workers) == inline


@pytest.mark.slow
def test_a_killed_evaluator_is_replaced(train, inline, folder, tmp_path, capsys):
    (folder / "hold.pid").unlink(missing_ok=True)
    (folder / "hold").touch()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(train, tmp_path, 2)
        try:
            wait_until(lambda: has_two_pending(tmp_path))
            pid = wait_until(
                lambda: (folder / "hold.pid").exists() and (folder / "hold.pid").read_text()
            )
            os.kill(int(pid), signal.SIGKILL)
        finally:
            (folder / "hold").unlink()
        assert running.result() == inline
    assert "killed by signal 9" in capsys.readouterr().err
