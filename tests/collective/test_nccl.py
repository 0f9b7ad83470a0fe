"""What the NCCL collective does when NCCL does not work."""

import importlib
import os
import threading

import pytest

from oarlock.collective.connections import CollectiveError
from support.devices import stand_in
from support.groups import on_ranks


@pytest.fixture
def modules(tmp_path):
    with stand_in(tmp_path):
        yield [importlib.import_module(n) for n in ("oarlock.collective.nccl", "cupy.cuda.nccl")]


def sum_of_ones(group):
    reducer = group.reducer(3, group.size)
    reducer.rows[group.rank].fill(1)
    return reducer.allreduce().get().tolist(), group.name


def test_vectors_stay_on_the_device(modules):
    ours, _ = modules

    def work(group):
        reducer = group.reducer(3, 2)
        reducer.rows[group.rank].fill(1)
        group.barrier()
        before = counts.copy()
        total = reducer.allreduce()
        spent = set(counts - before)
        group.barrier()
        return total.tolist(), spent, group.name

    counts = ours.cupy._array.counts
    assert on_ranks(ours.NcclCollective, 2, work) == [([2, 2, 2], set(), "NCCL")] * 2


@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, "=lo"), ({"OARLOCK_INTERFACE": "ib0"}, "=ib0"), ({"NCCL_SOCKET_IFNAME": "eth"}, "eth")],
)
def test_nccl_listens_where_the_rank_does(modules, monkeypatch, given, expected):
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    on_ranks(modules[0].NcclCollective, 2, sum_of_ones)
    assert os.environ["NCCL_SOCKET_IFNAME"].removesuffix("0") == expected.removesuffix("0")


def test_parts_begun_early_are_summed_with_the_rest_and_all_can_be_summed_again(modules):
    def work(group):
        reducer = group.reducer(10, 2)
        reducer.divide([slice(6, 9), slice(2, 6)])
        (row := reducer.rows[group.rank]).fill(1)
        for _ in range(2 * group.rank):
            reducer.begin_next()
        first = reducer.allreduce().tolist()
        row.fill(3)
        return first, reducer.allreduce().tolist()

    assert on_ranks(modules[0].NcclCollective, 2, work) == [([2] * 10, [6] * 10)] * 2


@pytest.mark.parametrize(
    ("obstacle", "reason"),
    [
        ("absent", "a rank has no NCCL"),
        ("shared", "two ranks share a GPU"),
        ("raises", "NCCL did not start on rank 1 (unhandled system error)"),
        ("hangs", "NCCL did not start in 1 s"),
        ("first sum raises", "NCCL did not start on rank 1 (unhandled system error)"),
        ("first sum hangs", "NCCL did not start in 1 s"),
    ],
)
def test_where_nccl_cannot_serve_the_host_does_and_it_is_said(
    modules, monkeypatch, obstacle, reason
):
    ours, nccl = modules
    real, over = nccl.NcclCommunicator, threading.Event()

    def construct(size, name, rank):
        if rank == 0:
            return real(size, name, rank)
        if obstacle.startswith("first sum"):
            (made := real(size, name, rank)).allReduce = fail
            return made
        return fail()

    def fail(*_):
        over.wait(30 * obstacle.endswith("hangs"))
        raise nccl.NcclError("unhandled system error")

    monkeypatch.setattr(ours, "START_SECONDS", 1)
    monkeypatch.setattr(nccl, "NcclCommunicator", construct)
    monkeypatch.setattr(nccl, "available", obstacle != "absent")
    if obstacle == "shared":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    for total, name in on_ranks(ours.NcclCollective, 2, sum_of_ones):
        assert total == [2, 2, 2] and f"staged through the host, because {reason}" in name
    over.set()


def test_two_ranks_may_share_a_gpu_if_nccl_is_told_so(modules, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1")
    assert on_ranks(modules[0].NcclCollective, 2, sum_of_ones) == [([2, 2, 2], "NCCL")] * 2


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("hangs", "did not finish a sum on rank 0"),
        ("fails", "NCCL failed on rank 0: remote error"),
        ("dies", "lost its connection to rank 1"),
    ],
)
def test_a_sum_that_does_not_end_is_aborted(modules, fault, message):
    ours, nccl = modules
    communicators = {}

    def fail():
        raise nccl.NcclError("remote error")

    def work(group):
        communicators[group.rank] = group._communicator
        if fault == "fails":
            group._communicator.check_async_error = fail
        if group.rank == 0:
            return sum_of_ones(group)
        group.barrier()  # It arrives, and then never sends its vector.
        return group.abort() if fault == "dies" else None

    error, _ = on_ranks(ours.NcclCollective, 2, work, deadline=1)
    assert isinstance(error, CollectiveError) and message in str(error)
    assert communicators[0]._aborted
