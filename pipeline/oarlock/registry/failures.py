"""The runs that have failed in an output folder. Each has a file, so noting one needs no lease."""

from contextlib import suppress
from dataclasses import asdict, dataclass

from oarlock.errors import GateFailed, Interrupted, OarlockError, describe, machine_fault
from oarlock.registry.layout import FolderLayout
from oarlock.registry.migration import read_state
from oarlock.registry.state import now
from oarlock.storage.location import unique_name

LONGEST_REASON = 2000


@dataclass(frozen=True)
class Failure:
    """A run that has ended in an error."""

    date: str
    reason: str
    after: int
    """The number of entries that the history had at the time."""


def is_failure(error: BaseException | None) -> bool:
    """Say whether a run that ends so has failed. A rejected model and a stop are no failures."""
    return isinstance(error, Exception) and not isinstance(error, GateFailed | Interrupted)


def reason_of(error: BaseException) -> str:
    """Return why a run has failed, as its history and its event give it."""
    return describe(machine_fault(error) or error)[:LONGEST_REASON]


def note_failure(layout: FolderLayout, error: BaseException) -> None:
    """Keep the reason, if the folder is one of Oarlock's. The storage may be what has failed."""
    with suppress(OSError, OarlockError):
        if state := read_state(layout):
            name = f"{len(layout.failures.names()):08}-{unique_name()}.json"
            failure = Failure(now(), reason_of(error), len(state.history))
            (layout.failures / name).write_json(asdict(failure))


def failures_in(layout: FolderLayout) -> list[Failure]:
    """Return the failures, the oldest first."""
    names = (name for name in layout.failures.names() if name.endswith(".json"))
    return [Failure(**(layout.failures / name).read_json()) for name in names]
