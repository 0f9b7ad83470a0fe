"""What `oarlock run` gives the flow that it calls, and what it gets back."""

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from oarlock.errors import Interrupted, OarlockError

if TYPE_CHECKING:
    from oarlock.run.opening import Run


@dataclass(frozen=True)
class Ending:
    """How some work has ended. A model that has failed its gate has a result and an error."""

    result: Any = None
    error: BaseException | None = None

    @classmethod
    def of(cls, work: Callable[[], Any]) -> "Ending":
        """Do the work, and return what it has returned or raised."""
        try:
            return cls(work())
        except BaseException as error:
            return cls(getattr(error, "result", None), error)

    @property
    def exit_code(self) -> int:
        """The code with which a command ends in this way."""
        if self.error is None:
            return OarlockError.exit_code if getattr(self.result, "faults", 0) else 0
        if isinstance(self.error, OarlockError):
            return self.error.exit_code
        if isinstance(self.error, Exception):
            return OarlockError.exit_code
        return Interrupted.exit_code


@dataclass
class Handover:
    """A run that the command has opened, so that its workers start while Prefect's server does."""

    run: "Run"
    resources: ExitStack
    """Holds the run's workers and folder. The flow closes it when its work is done."""
    waiting: ExitStack
    """Holds the phase that is shown until the flow begins."""
    is_embedded: bool
    """Whether the server is one that the command has started."""
    leave: Callable[[Ending], NoReturn]
    """Ends the command from any thread, for when Prefect's engine waits for a lost server."""
    flow_run_id: str | None = None
    tasks: int = 0
    """How many task runs the flow has begun."""
    ending: Ending | None = None
    """How the flow's work has ended, whether or not the server has heard of it."""


HANDOVER: ContextVar[Handover | None] = ContextVar("handover", default=None)
