"""What the training loop knows of its peers."""

from typing import Any, Protocol

from oarlock.errors import ClusterError


class CollectiveError(ClusterError):
    """A peer has died, gone silent or aborted. The group cannot be used again."""


class Reducer(Protocol):
    """Sums one vector of float32 for each share: on CPUs, always in share order."""

    @property
    def rows(self) -> dict[int, Any]:
        """This rank's shares, each with the vector to write its contribution into."""

    def allreduce(self) -> Any:
        """The sum, in an array that is this rank's to change until a row is written again."""


class CommonReducer(Reducer, Protocol):
    """That of a collective which has common arrays."""

    def drain(self, add_up: Any) -> Any:
        """The sum, in an array that is only to be read. The rows are left at zero.

        `add_up(table, start, stop)` moves the sum of those columns into the table's last row.
        """


class Collective(Protocol):
    name: str
    rank: int
    size: int

    def reducer(self, length: int, shares: int) -> Reducer: ...

    def common(self, length: int) -> Any:
        """Zeros of float32 that are one and the same array on all ranks, or None if none can be."""

    def allgather(self, data: bytes) -> list[bytes]: ...

    def gather(self, data: bytes) -> list[bytes]:
        """Every rank's data on rank 0, and an empty list elsewhere."""

    def broadcast(self, data: bytes) -> bytes:
        """Rank 0's data."""

    def barrier(self) -> None: ...

    def abort(self) -> None:
        """Close the group, from any thread. Calls that wait fail here and on every peer."""


def portion(count: int, rank: int, size: int) -> range:
    """A rank's part of `count` things: its shares, or the slice of a vector that it sums."""
    return range(count * rank // size, count * (rank + 1) // size)
