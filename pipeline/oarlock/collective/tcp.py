"""The collective over TCP alone: each rank sums one slice of the vector, and shares it."""

from collections.abc import Sequence

import numpy

from oarlock.collective.interface import Reducer, portion
from oarlock.collective.mesh import Mesh


def add_in_order(rows: Sequence[numpy.ndarray], out: numpy.ndarray) -> None:
    """Float addition is not associative, so a fixed order is what makes a run repeatable."""
    if len(rows) == 1:
        out[:] = rows[0]
        return
    numpy.add(rows[0], rows[1], out=out)
    for row in rows[2:]:
        out += row


def slice_of(length: int, rank: int, size: int) -> slice:
    part = portion(length, rank, size)
    return slice(part.start, part.stop)


class TcpCollective:
    name = "TCP"

    def __init__(self, mesh: Mesh) -> None:
        self.rank = mesh.rank
        self.size = mesh.size
        self._mesh = mesh

    def reducer(self, length: int, shares: int) -> Reducer:
        return _TcpReducer(self._mesh, length, shares)

    def common(self, length: int) -> numpy.ndarray | None:
        return None

    def allgather(self, data: bytes) -> list[bytes]:
        received = self._send(data, self._mesh.peers, self._mesh.peers)
        return [received.get(rank, data) for rank in range(self.size)]

    def gather(self, data: bytes) -> list[bytes]:
        if self.rank:
            self._send(data, [0], [])
            return []
        return [data, *self._send(data, [], self._mesh.peers).values()]

    def broadcast(self, data: bytes) -> bytes:
        if self.rank:
            return self._send(b"", [], [0])[0]
        self._send(data, self._mesh.peers, [])
        return data

    def barrier(self) -> None:
        peers = self._mesh.peers
        self._mesh.exchange(
            {peer: [b"."] for peer in peers}, {peer: [bytearray(1)] for peer in peers}
        )

    def abort(self) -> None:
        self._mesh.close()

    def _send(self, data: bytes, to: list[int], expect: list[int]) -> dict[int, bytes]:
        sizes = {peer: [bytearray(8)] for peer in expect}
        self._mesh.exchange({peer: [len(data).to_bytes(8, "big")] for peer in to}, sizes)
        bodies = {peer: [bytearray(int.from_bytes(size, "big"))] for peer, (size,) in sizes.items()}
        self._mesh.exchange({peer: [data] for peer in to}, bodies)
        return {peer: bytes(body) for peer, (body,) in bodies.items()}


class _TcpReducer:
    def __init__(self, mesh: Mesh, length: int, shares: int) -> None:
        self._mesh = mesh
        self._shares = [portion(shares, rank, mesh.size) for rank in range(mesh.size)]
        self._slices = [slice_of(length, rank, mesh.size) for rank in range(mesh.size)]
        self.rows = {share: numpy.zeros(length, "float32") for share in self._shares[mesh.rank]}
        self._total = numpy.zeros(length, "float32")
        mine = self._slices[mesh.rank]
        self._addends = [
            self.rows[share][mine] if share in self.rows else numpy.zeros_like(self._total[mine])
            for share in range(shares)
        ]

    def allreduce(self) -> numpy.ndarray:
        peers, slices = self._mesh.peers, self._slices
        self._mesh.exchange(
            {peer: [row[slices[peer]] for row in self.rows.values()] for peer in peers},
            {peer: [self._addends[share] for share in self._shares[peer]] for peer in peers},
        )
        mine = self._total[slices[self._mesh.rank]]
        add_in_order(self._addends, mine)
        self._mesh.exchange(
            {peer: [mine] for peer in peers}, {peer: [self._total[slices[peer]]] for peer in peers}
        )
        return self._total
