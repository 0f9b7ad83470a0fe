"""The collective for a mesh of ranks."""

from oarlock.collective.interface import Collective
from oarlock.collective.mesh import Mesh
from oarlock.collective.shared import SharedCollective


def collective_for(mesh: Mesh, gpu: bool) -> Collective:
    if not gpu:
        return SharedCollective(mesh)
    from oarlock.collective.nccl import NcclCollective

    return NcclCollective(mesh)
