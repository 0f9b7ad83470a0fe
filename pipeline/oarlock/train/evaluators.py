"""Evaluation on spare workers, from checkpoints, while the ranks go on: both ends of it."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import srsly
from thinc.api import set_dropout_rate

from oarlock.collective.interface import Collective, CollectiveError
from oarlock.ranks.activity import Activity
from oarlock.train import checkpoints
from oarlock.train.course import Course
from oarlock.train.judge import Judge
from oarlock.train.setup import dev_set, set_up
from oarlock.train.state import Assignment


class Evaluators:
    """As rank 0 sees them, over a link to their leader. Results come in the order asked."""

    def __init__(self, link: Collective) -> None:
        self._link = link
        self._thread = ThreadPoolExecutor(1)
        self._asked: deque[Future[dict[str, Any]]] = deque()

    def ask(self, due: dict[str, Any], written: Future[None]) -> None:
        self._asked.append(self._thread.submit(self._exchange, srsly.msgpack_dumps(due), written))

    @property
    def has_result(self) -> bool:
        return bool(self._asked) and self._asked[0].done()

    def take(self) -> dict[str, Any]:
        return self._asked.popleft().result()

    def _exchange(self, request: bytes, written: Future[None]) -> dict[str, Any]:
        written.result()
        try:
            self._link.broadcast(request)
            return srsly.msgpack_loads(self._link.gather(b"")[1])
        except CollectiveError:
            raise CollectiveError("Rank 0 lost its connection to the evaluators.") from None


def serve(work: Assignment, team: Collective, link: Collective | None, activity: Activity) -> None:
    """Evaluate what rank 0 asks for, until it goes. Only the team's leader has the `link`."""
    setup = set_up(work, team, activity, trains=False)
    dev = dev_set(work, setup.replica.nlp, team, activity)
    judge, course = Judge(work, setup, activity, link is not None), Course(setup, work.seed)
    # An update leaves this in the layers, and they are saved with it.
    for pipe in setup.replica.pipes.values():
        set_dropout_rate(pipe.model, setup.settings["dropout"])
    with activity.doing("waiting for a checkpoint", manner="waits"):
        while request := team.broadcast(_request(link) if link else b""):
            due = srsly.msgpack_loads(request)
            activity.step = due["step"]
            if setup.settings["before_update"]:
                course.wind_to(due["step"] + 1, activity)
            with activity.doing("reading the checkpoint"):
                file = work.folder / f"{due['checkpoint']}.npz"
                checkpoints.restore(setup.replica, file, to_train=False)
            result = judge.evaluate(dev, due)
            if link:
                # If rank 0 has stopped, its checkpoint lists this one as pending.
                with suppress(CollectiveError):
                    link.gather(srsly.msgpack_dumps(result))


def _request(link: Collective) -> bytes:
    try:
        return link.broadcast(b"")
    except CollectiveError:
        return b""  # If rank 0 has not ended in good order, the driver hears it from there.
