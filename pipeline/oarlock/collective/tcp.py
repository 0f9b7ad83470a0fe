"""The collective over TCP alone: each rank sums one slice of the vector, and shares it."""

from collections.abc import Sequence

import numpy

from oarlock.collective.connections import Connections
from oarlock.collective.interface import Collective, Reducer, portion


def add_in_order(rows: Sequence[numpy.ndarray], out: numpy.ndarray) -> None:
    """Write the sum of the rows into `out`, adding them from first to last.

    Float addition is not associative, so a fixed order is what makes a run repeatable.
    """
    if len(rows) == 1:
        out[:] = rows[0]
        return
    numpy.add(rows[0], rows[1], out=out)
    for row in rows[2:]:
        out += row


def slice_of(length: int, rank: int, size: int) -> slice:
    """Return the slice of a vector that a rank sums."""
    part = portion(length, rank, size)
    return slice(part.start, part.stop)


class TcpCollective(Collective):
    """A collective that sums over the ranks' TCP connections, so it works between hosts."""

    name = "TCP"

    def reducer(self, length: int, shares: int) -> Reducer:
        """Return a reducer in which each rank sums one slice and sends it to the others."""
        self.name = "TCP with TLS" if self._connections.has_tls else "TCP"
        return _TcpReducer(self._connections, length, shares)


class _TcpReducer:
    def __init__(self, connections: Connections, length: int, shares: int) -> None:
        self._connections = connections
        self._shares = [portion(shares, rank, connections.size) for rank in range(connections.size)]
        self._slices = [
            slice_of(length, rank, connections.size) for rank in range(connections.size)
        ]
        self.rows = {
            share: numpy.zeros(length, "float32") for share in self._shares[connections.rank]
        }
        self._total = numpy.zeros(length, "float32")
        mine = self._slices[connections.rank]
        self._addends = [
            self.rows[share][mine] if share in self.rows else numpy.zeros_like(self._total[mine])
            for share in range(shares)
        ]

    def allreduce(self) -> numpy.ndarray:
        peers, slices = self._connections.peers, self._slices
        self._connections.exchange(
            {peer: [row[slices[peer]] for row in self.rows.values()] for peer in peers},
            {peer: [self._addends[share] for share in self._shares[peer]] for peer in peers},
        )
        mine = self._total[slices[self._connections.rank]]
        add_in_order(self._addends, mine)
        self._connections.exchange(
            {peer: [mine] for peer in peers}, {peer: [self._total[slices[peer]]] for peer in peers}
        )
        return self._total
