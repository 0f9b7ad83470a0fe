"""The collective for a connections of ranks."""

from oarlock.collective.connections import Connections
from oarlock.collective.interface import Collective
from oarlock.collective.shared import SharedCollective


def collective_for(connections: Connections, gpu: bool) -> Collective:
    if not gpu:
        return SharedCollective(connections)
    from oarlock.collective.nccl import NcclCollective

    return NcclCollective(connections)
