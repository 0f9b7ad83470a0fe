"""What the training loop knows of its peers. Messages go over TCP, whatever sums the gradients."""

from typing import Any, Protocol, runtime_checkable

from oarlock.collective.connections import Connections


class Reducer(Protocol):
    """Sums one vector of float32 for each share: on CPUs, always in share order."""

    rows: dict[int, Any]
    """This rank's shares, each with the vector to write its contribution into."""

    def allreduce(self) -> Any:
        """The sum, in an array that is this rank's to change until a row is written again."""


@runtime_checkable
class OverlappingReducer(Reducer, Protocol):
    """One that can sum parts of a rank's only row while the rest is still being written.

    `allreduce` sums whatever has not been begun. It leaves the rows' total as it was, so a second
    call sums all of it again.
    """

    begun: int
    """How many parts, since the last `allreduce`."""

    def divide(self, parts: list[slice]) -> None:
        """Name the parts in the order of their sums, alike on all ranks."""

    def begin_next(self) -> None: ...


class Collective:
    name: str

    def __init__(self, connections: Connections) -> None:
        self.rank = connections.rank
        self.size = connections.size
        self._connections = connections

    def reducer(self, length: int, shares: int) -> Reducer:
        raise NotImplementedError

    def common(self, length: int) -> Any:
        """Zeros of float32 that are one and the same array on all ranks, or None if none can be."""

    def allgather(self, data: bytes) -> list[bytes]:
        received = self._send(data, self._connections.peers, self._connections.peers)
        return [received.get(rank, data) for rank in range(self.size)]

    def gather(self, data: bytes) -> list[bytes]:
        """Every rank's data on rank 0, and an empty list elsewhere."""
        if self.rank:
            self._send(data, [0], [])
            return []
        return [data, *self._send(data, [], self._connections.peers).values()]

    def broadcast(self, data: bytes) -> bytes:
        """Rank 0's data."""
        if self.rank:
            return self._send(b"", [], [0])[0]
        self._send(data, self._connections.peers, [])
        return data

    def barrier(self) -> None:
        peers = self._connections.peers
        self._connections.exchange(
            {peer: [b"."] for peer in peers}, {peer: [bytearray(1)] for peer in peers}
        )

    def abort(self) -> None:
        """Close the group, from any thread. Calls that wait fail here and on every peer."""
        self._connections.close()

    def _send(self, data: bytes, to: list[int], expect: list[int]) -> dict[int, bytes]:
        sizes = {peer: [bytearray(8)] for peer in expect}
        self._connections.exchange({peer: [len(data).to_bytes(8, "big")] for peer in to}, sizes)
        bodies = {peer: [bytearray(int.from_bytes(size, "big"))] for peer, (size,) in sizes.items()}
        self._connections.exchange({peer: [data] for peer in to}, bodies)
        return {peer: bytes(body) for peer, (body,) in bodies.items()}


def portion(count: int, rank: int, size: int) -> range:
    """A rank's part of `count` things: its shares, or the slice of a vector that it sums."""
    return range(count * rank // size, count * (rank + 1) // size)
