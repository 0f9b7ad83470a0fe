"""A look at Prefect's server every few seconds, in a process that exists for one flow run.

Tasks never wait for the server, but a flow's last change of state would, for minutes.
"""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextvars import copy_context
from typing import Any, ClassVar, NoReturn
from uuid import UUID

from prefect import runtime
from prefect.client.schemas.objects import StateType

from oarlock import log
from oarlock_flows.engine import is_deployments_process
from oarlock_flows.handover import HANDOVER, Ending
from oarlock_flows.server import connected

POLL_SECONDS = 2.0
WARNING_SECONDS = 10.0
"""An outage that is shorter, such as an embedded server's restart, is not mentioned."""
PATIENCE_SECONDS = 35.0
"""How long a finished run waits for a server that is out. The client's fourth retry is at 30 s."""


class ServerWatch:
    """Says when the server is out, passes on a cancellation, and ends a run that cannot report."""

    _current: ClassVar["ServerWatch | None"] = None

    def __init__(self, leave: Callable[[Ending], NoReturn], stops_on_cancel: bool) -> None:
        self.is_cancelled = False
        self._leave = leave
        self._stops_on_cancel = stops_on_cancel
        self._flow_run = UUID(runtime.flow_run.id)
        self._ending: Ending | None = None
        self._answered = time.monotonic()
        self._is_out = False
        self._client: Any = None

    @classmethod
    def start(cls) -> "ServerWatch":
        """Watch for the current flow run. In a user's own process, the watch does nothing."""
        handover = HANDOVER.get()
        # A deployment's run is stopped by the runner or worker that has started it.
        watch = cls(handover.leave if handover else _leave, stops_on_cancel=bool(handover))
        if handover or is_deployments_process():
            cls._current = watch  # This ends the watch of an attempt that Prefect is retrying.
            threading.Thread(target=copy_context().run, args=[watch._watch], daemon=True).start()
        return watch

    def count_down(self, ending: Ending) -> None:
        """Note that the work is over, so that the process ends if the server stays silent."""
        self._answered = time.monotonic()
        self._ending = ending

    def _watch(self) -> None:
        time.sleep(POLL_SECONDS)
        # Making a client takes a tenth of a second, which the ranks would feel at every look.
        with connected() as self._client:
            while self._current is self:
                if not self._ask() and self._ending:
                    self._wait_for_server(self._ending)
                time.sleep(POLL_SECONDS)

    def _wait_for_server(self, ending: Ending) -> None:
        with log.phase(f"Waiting up to {PATIENCE_SECONDS:.0f} s for Prefect's server"):
            while time.monotonic() - self._answered < PATIENCE_SECONDS:
                time.sleep(POLL_SECONDS)
                if self._ask():
                    return
        warn_unheard()
        self._leave(ending)

    def _ask(self) -> bool:
        """Read the flow run's state, and say whether the server has answered."""
        try:
            state = self._client.read_flow_run(self._flow_run).state_type
        except Exception as error:
            if not self._is_out and time.monotonic() - self._answered > WARNING_SECONDS:
                self._is_out = True
                cause = type(error).__name__
                log.warning(f"Prefect's server does not answer ({cause}). The work goes on.")
            return False
        if self._is_out:
            log.info("Prefect's server answers again.")
        self._answered, self._is_out = time.monotonic(), False
        if self._stops_on_cancel and state in (StateType.CANCELLING, StateType.CANCELLED):
            self._stop()
        return True

    def _stop(self) -> None:
        if self.is_cancelled or self._ending:
            return
        self.is_cancelled = True
        log.info("The run has been cancelled in Prefect.")
        os.kill(os.getpid(), signal.SIGTERM)


def warn_unheard() -> None:
    """Say that the flow run is left in a state that is not its last."""
    log.warning(
        "Prefect has not heard how this run ended, and may show it as running. "
        "The output is whole, and oarlock.log has the run's messages."
    )


def _leave(ending: Ending) -> NoReturn:
    if ending.error is not None:
        for level, message in log.account_of(ending.error):
            log.write(level, message)
    os._exit(ending.exit_code)
