"""What the training loop knows of its peers. Messages go over TCP, whatever sums the gradients."""

from typing import Any, Protocol, runtime_checkable

from oarlock.collective.connections import Connections


class Reducer(Protocol):
    """A reducer sums one float32 vector for each share. On CPUs it always adds in share order."""

    rows: dict[int, Any]
    """This rank's shares, each with the vector to write its contribution into."""

    def allreduce(self) -> Any:
        """Return the sum, in an array that this rank may change until a row is written again."""


@runtime_checkable
class OverlappingReducer(Reducer, Protocol):
    """A reducer that can sum parts of a rank's only row while the rest is still being written.

    `allreduce` sums whatever has not been begun. It leaves the rows' total as it was, so a second
    call sums all of it again.
    """

    begun: int
    """The number of parts whose sums have begun since the last `allreduce`."""

    def divide(self, parts: list[slice]) -> None:
        """Name the parts in the order of their sums, alike on all ranks."""

    def begin_next(self) -> None:
        """Begin the sum of the next part, without waiting for it to finish."""


class Collective:
    """The operations that a group's ranks do together. Each subclass sums in its own way."""

    name: str

    def __init__(self, connections: Connections) -> None:
        self.rank = connections.rank
        self.size = connections.size
        self._connections = connections

    def reducer(self, length: int, shares: int) -> Reducer:
        """Return a reducer for vectors of `length` floats, one for each of the group's shares."""
        raise NotImplementedError

    def common(self, length: int) -> Any:
        """Return an array of float32 zeros that all ranks share, or None if they cannot."""

    def allgather(self, data: bytes) -> list[bytes]:
        """Send this rank's data to all, and return every rank's data in rank order."""
        received = self._send(data, self._connections.peers, self._connections.peers)
        return [received.get(rank, data) for rank in range(self.size)]

    def gather(self, data: bytes) -> list[bytes]:
        """Return every rank's data on rank 0, and an empty list on the other ranks."""
        if self.rank:
            self._send(data, [0], [])
            return []
        return [data, *self._send(data, [], self._connections.peers).values()]

    def broadcast(self, data: bytes) -> bytes:
        """Return rank 0's data on every rank."""
        if self.rank:
            return self._send(b"", [], [0])[0]
        self._send(data, self._connections.peers, [])
        return data

    def barrier(self) -> None:
        """Wait until every rank has called this."""
        peers = self._connections.peers
        self._connections.exchange(
            {peer: [b"."] for peer in peers}, {peer: [bytearray(1)] for peer in peers}
        )

    def abort(self) -> None:
        """Close the group, from any thread. Calls that wait fail here and on every peer."""
        self._connections.close()

    def _send(self, data: bytes, to: list[int], expect: list[int]) -> dict[int, bytes]:
        """Send the data to the ranks in `to`, and return a message from each rank in `expect`."""
        sizes = {peer: [bytearray(8)] for peer in expect}
        self._connections.exchange({peer: [len(data).to_bytes(8, "big")] for peer in to}, sizes)
        bodies = {peer: [bytearray(int.from_bytes(size, "big"))] for peer, (size,) in sizes.items()}
        self._connections.exchange({peer: [data] for peer in to}, bodies)
        return {peer: bytes(body) for peer, (body,) in bodies.items()}


def portion(count: int, rank: int, size: int) -> range:
    """Return a rank's part of `count` things: its shares, or the slice of a vector it sums."""
    return range(count * rank // size, count * (rank + 1) // size)
