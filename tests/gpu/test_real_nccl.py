"""NCCL on real GPUs. This file needs only CuPy, NumPy, psutil and pytest:

pytest --noconftest -m gpu tests/gpu/test_real_nccl.py
"""

import json
import os
import subprocess
import sys
import time

import pytest

pytestmark = pytest.mark.gpu
LENGTHS = (0, 1, 7, 1_500_003)


def rank_main(rank, size, fate):
    import cupy

    from oarlock.collective.connections import CollectiveError, Connections, Membership, listen
    from oarlock.collective.nccl import NcclCollective

    server = listen("127.0.0.1")
    print(json.dumps(server.getsockname()), flush=True)
    member = Membership(rank, [tuple(one) for one in json.loads(input())], 1, b"secret")
    connections = Connections(server, member, 120)
    group, right = NcclCollective(connections), []
    for length in LENGTHS:
        reducer, ramp = group.reducer(length, size + 1), cupy.arange(length, dtype="f") % 1000
        for share, row in reducer.rows.items():
            row[:] = ramp * (share + 1)
        right.append(bool((reducer.allreduce() == ramp * sum(range(size + 2))).all()))
    error, connections.deadline_seconds = None, 5
    if fate != "well" and rank:
        group.barrier()  # It arrives, and then never sends its vector.
        time.sleep(20 * (fate == "hangs"))
    elif fate != "well":
        try:
            reducer.allreduce()
        except CollectiveError as caught:
            error = str(caught)
    else:
        group.barrier()
    print(json.dumps({"name": group.name, "right": right, "error": error}), flush=True)
    os._exit(0)


def on_devices(devices, fate="well", **environment):
    ranks = [
        subprocess.Popen(
            [sys.executable, __file__, str(rank), str(len(devices)), fate],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={
                **os.environ,
                "NCCL_SOCKET_IFNAME": "lo",
                "PYTHONPATH": os.pathsep.join(sys.path),
                "CUDA_VISIBLE_DEVICES": device,
                **environment,
            },
        )
        for rank, device in enumerate(devices)
    ]
    try:
        addresses = json.dumps([json.loads(rank.stdout.readline()) for rank in ranks])
        for rank in ranks:
            print(addresses, file=rank.stdin, flush=True)
        return [json.loads(rank.communicate(timeout=300)[0].splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.fixture(scope="module")
def devices():
    from oarlock.runtime.cuda import usable_devices

    return usable_devices()


@pytest.fixture(scope="module")
def pair(devices):
    """Two GPUs, or else one twice."""
    return (devices * 2)[:2], {"NCCL_MULTI_RANK_GPU_ENABLE": "1"} if len(devices) == 1 else {}


def test_all_gpus_get_the_sum(devices):
    expected = {"name": "NCCL", "right": [True] * len(LENGTHS), "error": None}
    assert on_devices(devices) == [expected] * len(devices)


def test_two_ranks_get_the_sum_over_nccl(pair):
    for found in on_devices(pair[0], **pair[1]):
        assert found["name"] == "NCCL" and all(found["right"])


def test_two_ranks_on_one_gpu_stage_through_the_host_by_default(devices):
    for found in on_devices(devices[:1] * 2, NCCL_MULTI_RANK_GPU_ENABLE="0"):
        assert "two ranks share a GPU" in found["name"] and all(found["right"])


@pytest.mark.parametrize("fate", ["dies", "hangs"])
def test_a_sum_with_a_lost_peer_is_aborted(pair, fate):
    first, _ = on_devices(pair[0], fate, **pair[1])
    assert first["name"] == "NCCL" and first["error"]


if __name__ == "__main__":
    rank_main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
