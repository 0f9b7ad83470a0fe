"""Looking at the graph that a job gives Dask, and losing a worker at a chosen task."""

import os
import re
import signal
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import cloudpickle
from distributed import SchedulerPlugin, WorkerPlugin

from support import graphs

cloudpickle.register_pickle_by_value(graphs)  # The workers cannot import the tests.


class Recorder(SchedulerPlugin):
    name = "recorder"

    def __init__(self):
        self.dependencies = {}

    def start(self, scheduler):
        self.scheduler = scheduler

    def transition(self, key, start, finish, *args, **kwargs):
        if finish == "processing":
            self.dependencies[key] = [one.key for one in self.scheduler.tasks[key].dependencies]


@contextmanager
def recorded(client):
    """Gives a dict that, after the block, has each task that ran with those that it took."""
    found = {}
    client.register_plugin(Recorder())
    try:
        yield found
        found.update(
            client.run_on_scheduler(
                lambda dask_scheduler: dask_scheduler.plugins["recorder"].dependencies
            )
        )
    finally:
        client.unregister_scheduler_plugin("recorder")


def kind_of(key):
    """A key's first two words, as in "preprocess-read"."""
    return re.match(r"[a-z]+-[a-z]+", key)[0]


def edges(dependencies):
    """How many edges there are from each kind of task to each other."""
    return Counter(
        (kind_of(taken), kind_of(key)) for key, some in dependencies.items() for taken in some
    )


class Killer(WorkerPlugin):
    """Kills the worker that is the first to begin, or to finish, a task of some kind."""

    name = "killer"

    def __init__(self, kind, state, marker):
        self.kind, self.state, self.marker = kind, state, str(marker)

    def transition(self, key, start, finish, **kwargs):
        has_run_here = "executing" in (start, finish)
        if finish == self.state and has_run_here and key.startswith(self.kind):
            try:
                Path(self.marker).touch(exist_ok=False)
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)
