import sys

import pytest

from oarlock.runtime.child import Child, Exited
from support.commands import OARLOCK, background, wait_until

UNREADABLE = """
import time

class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)

def main(parent):
    parent.send(Unreadable())
    time.sleep(60)
"""


def test_a_message_that_cannot_be_read_ends_the_wait_for_it(tmp_path, monkeypatch):
    (tmp_path / "unreadable.py").write_text(UNREADABLE)
    monkeypatch.syspath_prepend(tmp_path)
    with Child("unreadable") as child:
        heard = child.messages.get(timeout=30)
    assert isinstance(heard, Exited) and "cannot be read" in str(heard)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux wakes a process for this")
def test_stopped_processes_do_not_outlive_a_killed_job(ner_config, tmp_path):
    command = ["train", ner_config, "-o", tmp_path / "out", "--training.max_steps", 10**6]
    with background(*OARLOCK, *command, "--workers", 1, log=tmp_path / "log") as job:
        job.wait_for("Training on")
        (rank,) = job.family("oarlock-rank")
        for process in (rank, rank.parent(), job.worker_of(rank)):
            process.suspend()
        job.process.kill()
        wait_until(lambda: not job.family(), 20)
