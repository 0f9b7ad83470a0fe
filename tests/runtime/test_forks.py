"""A forked child behaves as one that starts afresh, and does start afresh if it must."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
import spacy

from oarlock.patches.imports import WITHOUT_TORCH
from oarlock.runtime import forks
from oarlock.runtime.child import Child, Exited, Printed, child_environment, environment_for
from support.commands import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a fork server")

REPORTING = """
import os, sys

def main(parent):
    had_spacy = "spacy" in sys.modules
    import numpy
    parent.send((had_spacy, os.environ.get("CARGO"), os.getcwd(), numpy.random.random()))
    print("Moored.", flush=True)
    os._exit(parent.receive())
"""
AHEAD = """
from oarlock.patches.special_cases import saved_form_ahead

def main(parent):
    parent.send(list(filter(saved_form_ahead, ["da", "en"])))
"""
EVALUATING_TWICE = """
import psutil, oarlock
from oarlock.report import evaluate_command

def count_forks(_):
    servers = [one for one in psutil.Process().children() if one.name() == "oarlock-forks"]
    print([len(server.children()) for server in servers])

evaluate_command.announce = count_forks
for _ in range(2):
    oarlock.evaluate("model", "data.jsonl")
"""
THREADED = "import threading, time; threading.Thread(target=time.sleep, args=[60]).start()"


def serving(**variables):
    return forks.fork_server({**child_environment(), WITHOUT_TORCH: "1", **variables})


@pytest.fixture
def server():
    with serving():
        yield


@pytest.fixture(autouse=True)
def reporting(tmp_path, monkeypatch):
    (tmp_path / "reporting.py").write_text(REPORTING)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)


def new_child(isolation=WITHOUT_TORCH, device=None, **variables):
    return Child("reporting", {**environment_for(isolation, device), **variables})


def test_a_fork_has_the_imports_and_its_own_surroundings(server, tmp_path):
    with new_child(CARGO="salt") as first, new_child() as second:
        ours, theirs = first.answer(60), second.answer(60)
    assert ours[:3] == (True, "salt", str(tmp_path)) and theirs[:2] == (True, None)
    assert ours[3] != theirs[3]


def test_what_a_fork_prints_and_how_it_ends_are_reported(server):
    with new_child() as child:
        child.send(7)
        heard = [child.messages.get(timeout=60) for _ in range(3)]
        assert Printed("Moored.") in heard and heard[-1] == Exited(7, "Moored.")
        assert not child.is_alive
    with new_child() as child:
        child.answer(60)
        os.kill(child.pid, signal.SIGSEGV)
        assert child.answer(60).how == f"was killed by signal {signal.SIGSEGV:d}"


def test_a_child_is_forked_only_from_a_server_of_its_kind_and_never_for_a_gpu(server):
    def is_forked(*kind):
        with new_child(*kind) as child:
            return child.answer(60)[0]

    assert not is_forked("some code")
    with forks.fork_server(child_environment(), forks.IMPORTED_FOR_TRANSFORMERS):
        assert is_forked("some code") and is_forked(WITHOUT_TORCH)
        assert not is_forked("some code", {"CUDA_VISIBLE_DEVICES": "0"})
    assert not is_forked("some code")


def test_each_fork_has_the_tokenizer_that_was_built_ahead(server, tmp_path):
    (tmp_path / "reporting.py").write_text(AHEAD)
    forks.expect_language("no-such-language")
    forks.expect_language("da")
    for _ in range(2):
        with new_child() as child:
            assert child.answer(60) == ["da"]


def test_a_lost_server_takes_no_child_along_and_the_next_starts_afresh():
    with serving(), new_child() as child:
        assert child.answer(60)[0] is True
        (lost := psutil.Process(child.pid).parent()).kill()
        wait_until(lambda: lost.status() == psutil.STATUS_ZOMBIE)
        assert child.is_alive
        with new_child() as later:
            assert later.answer(60)[0] is False
        child.send(0)
        assert isinstance(child.answer(60), Exited)


def test_a_server_with_a_second_thread_forks_nothing(tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(THREADED)
    path = f"{site}{os.pathsep}{child_environment()['PYTHONPATH']}"
    with serving(PYTHONPATH=path), new_child() as child:
        assert child.answer(60)[0] is False


def test_evaluating_forks_its_children_and_a_second_call_needs_no_server(tmp_path):
    (nlp := spacy.blank("en")).add_pipe("sentencizer")
    nlp.to_disk(tmp_path / "model")
    (tmp_path / "data.jsonl").write_text('{"text": "We sail. They row."}\n')
    (tmp_path / "twice.py").write_text(EVALUATING_TWICE)
    printed = subprocess.check_output([sys.executable, "twice.py"], text=True)
    assert printed.split() == ["[1]", "[]"]
