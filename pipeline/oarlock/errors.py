"""The few kinds of failure. Each decides the exit code and whether a retry makes sense."""

from typing import Any


class OarlockError(Exception):
    """A failure whose message says what happened, where, and what to do."""

    exit_code = 1


class InputError(OarlockError):
    """Bad input or usage. Never retried."""

    exit_code = 2


class NotAdditive(InputError):
    """A component's gradient on a batch is not the sum of its gradients on the shares."""


class ClusterError(OarlockError):
    """A worker, rank or scheduler was lost or stopped answering. Worth retrying."""


class GateFailed(OarlockError):
    """A model was trained, and is not good enough to promote. `result` is the run's."""

    exit_code = 3

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class Interrupted(OarlockError):
    """Stopped on request. The same command resumes."""

    exit_code = 75


def describe(error: BaseException) -> str:
    """One message for any exception: ours as written, others with their type."""
    text = str(error).strip()
    return text if isinstance(error, OarlockError) else f"{type(error).__name__}: {text}"
