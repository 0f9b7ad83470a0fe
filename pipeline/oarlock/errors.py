"""The few kinds of failure. Each decides the exit code and whether a retry makes sense."""

import errno
from typing import Any


class OarlockError(Exception):
    """A failure whose message says what happened, where, and what to do."""

    exit_code = 1


class InputError(OarlockError):
    """The input or the usage is wrong. This is never retried."""

    exit_code = 2


class NotAdditive(InputError):
    """A component's gradient on a batch is not the sum of its gradients on the shares."""


class ClusterError(OarlockError):
    """A worker, rank or scheduler was lost or stopped answering. This is worth retrying."""


class GateFailed(OarlockError):
    """A model was trained, and is not good enough to promote. `result` is the run's."""

    exit_code = 3

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class Interrupted(OarlockError):
    """The work was stopped on request. The same command resumes."""

    exit_code = 75


_SHORTAGES = {
    errno.ENOSPC: "The disk is full{}. Free some space, also in TMPDIR",
    errno.EDQUOT: "The disk quota is used up{}. Free some space, also in TMPDIR",
    errno.ENOMEM: "The machine is out of memory{}. Free some, or use fewer workers",
    errno.EMFILE: "Too many files are open{}. Raise the limit (ulimit -n)",
    errno.ENFILE: "Too many files are open on this machine{}. Close some",
    errno.EIO: "The storage failed{}. Check it",
}


def machine_fault(error: BaseException | None) -> OarlockError | None:
    """Return the account of an error that the machine is to blame for, even if it was wrapped."""
    while error is not None and not isinstance(error, OarlockError):
        is_memory = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
        number = errno.ENOMEM if is_memory else getattr(error, "errno", None)
        if number in _SHORTAGES:
            file = getattr(error, "filename", None)
            cause = _SHORTAGES[number].format(f" (at {file})" if file else "")
            return OarlockError(f"{cause}. The same command then resumes.")
        if isinstance(error, ConnectionError | TimeoutError) and number != errno.EPIPE:
            return ClusterError(f"A connection failed ({type(error).__name__}: {error}).")
        error = error.__cause__ or error.__context__
    return None


def describe(error: BaseException) -> str:
    """Return an exception's message. One that is not Oarlock's has its type in front."""
    text = str(error).strip()
    return text if isinstance(error, OarlockError) else f"{type(error).__name__}: {text}"
