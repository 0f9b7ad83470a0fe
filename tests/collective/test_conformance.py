"""One suite for every collective: real sockets and mapped files, and a stand-in for the GPU."""

import importlib
import socket
import time

import numpy
import pytest

from oarlock.collective import shared
from oarlock.collective.connections import CollectiveError
from oarlock.collective.shared import SharedCollective
from oarlock.collective.tcp import TcpCollective
from oarlock.model.device import beside, on_host
from support.commands import wait_until
from support.devices import stand_in
from support.groups import new_tls, on_ranks


@pytest.fixture(params=["tcp", "shared", "staged", "nccl"], scope="module")
def kind(request, tmp_path_factory):
    with stand_in(tmp_path_factory.mktemp("devices")):
        module = importlib.import_module(
            f"oarlock.collective.{request.param.replace('staged', 'nccl')}"
        )
        yield getattr(module, f"{request.param.title()}Collective")


@pytest.fixture(params=["plain", "tls"], scope="module")
def tls(request):
    return new_tls() if request.param == "tls" else None


def contribution(share, length, turn=0):
    draw = numpy.random.default_rng([share, turn])
    return (draw.normal(size=length) * 10 ** draw.uniform(-3, 3, length)).astype("float32")


def summing(length, shares, turns=3):
    def work(group):
        reducer, totals = group.reducer(length, shares), []
        for turn in range(turns):
            for share, row in reducer.rows.items():
                row[:] = beside(row, contribution(share, length, turn))
            total = reducer.allreduce()
            totals.append(on_host(total).tobytes())
            total *= 0
        return totals

    return work


@pytest.mark.parametrize(
    ("size", "shares"), [*((n, n) for n in range(1, 9)), (1, 3), (2, 5), (3, 4)]
)
@pytest.mark.parametrize("length", [0, 1, 7, 100_003])
def test_every_rank_gets_the_sum_in_share_order(kind, size, shares, length):
    expected = [
        sum(
            (contribution(s, length, turn) for s in range(1, shares)), contribution(0, length, turn)
        ).tobytes()
        for turn in range(3)
    ]
    found = on_ranks(kind, size, summing(length, shares))
    assert found == [found[0]] * size
    if kind.__name__ != "NcclCollective":
        assert found[0] == expected
    # NCCL has an order of its own.
    for ours, theirs in zip(found[0], expected, strict=True):
        numpy.testing.assert_allclose(
            *(numpy.frombuffer(d, "f") for d in (ours, theirs)), atol=2e-3
        )


def test_tls_changes_no_sum(kind):
    work = summing(1_000_003, 4)
    assert on_ranks(kind, 3, work, tls=new_tls()) == on_ranks(kind, 3, work)


def test_messages_of_any_size_arrive(kind, tls):
    sent = [b"", b"x" * 5_000_000, b"third"]

    def work(group):
        mine = sent[group.rank]
        return group.allgather(mine), group.gather(mine), group.broadcast(mine + b"!")

    assert on_ranks(kind, 3, work, tls=tls) == [
        (sent, sent, b"!"),
        (sent, [], b"!"),
        (sent, [], b"!"),
    ]


@pytest.mark.parametrize(
    ("fate", "message"), [("dead", "lost its connection"), ("silent", "heard nothing")]
)
def test_a_dead_or_silent_peer_fails_the_others(kind, tls, fate, message):
    def work(group):
        reducer = group.reducer(1000, 3)
        if group.rank < 2:
            return reducer.allreduce()
        return group.abort() if fate == "dead" else None

    *others, _ = on_ranks(kind, 3, work, deadline=1, tls=tls)
    assert all(isinstance(error, CollectiveError) for error in others)
    assert any(message in str(error) for error in others)


def test_no_rank_passes_a_barrier_before_the_slowest_has_come(kind):
    come = [0] * 3

    def work(group):
        group.reducer(1, 3)
        draw, seen = numpy.random.default_rng(group.rank), []
        for turn in range(1, 40):
            time.sleep(draw.choice([0, 0, 0.005]))
            come[group.rank] = turn
            group.barrier()
            seen.append(min(come) >= turn)
        return all(seen)

    assert on_ranks(kind, 3, work) == [True] * 3


@pytest.mark.parametrize("odd_one", [{"secret": b"guess"}, {"generation": 6}])
def test_a_peer_with_the_wrong_secret_or_generation_is_not_let_in(kind, tls, odd_one):
    first, second = on_ranks(
        kind, 2, lambda group: "joined", deadline=0.4, odd_one=odd_one, tls=tls
    )
    assert "Rank 1 did not join" in str(first) and "could not join" in str(second)


def test_a_peer_with_another_clusters_certificate_is_not_let_in():
    odd_one = {"tls": new_tls()}
    first, second = on_ranks(TcpCollective, 2, id, deadline=1, odd_one=odd_one, tls=new_tls())
    assert "Rank 1 did not join" in str(first)
    assert "must accept each other's TLS certificates" in str(second)


def test_a_look_at_the_peers_takes_no_data_and_finds_one_that_has_gone(tls):
    def work(connections):
        if connections.rank == 0:
            connections.exchange({1: [b"ab"]}, {1: [bytearray(1)]})
            return connections.close()
        first, second = bytearray(1), bytearray(1)
        connections.exchange({}, {0: [first]})
        connections.check_peers()
        connections.exchange({0: [b"."]}, {0: [second]})
        with pytest.raises(CollectiveError, match="lost its connection to rank 0"):
            wait_until(connections.check_peers, 30)
        return first + second

    assert on_ranks(TcpCollective, 2, lambda g: work(g._connections), tls=tls) == [None, b"ab"]


def test_a_stray_connection_does_not_keep_the_group_from_forming(tls):
    def stray(addresses):
        with socket.create_connection(addresses[0]) as link:
            link.sendall(b"GET / HTTP/1.1\r\n\r\n" * 9)

    assert (
        on_ranks(TcpCollective, 2, lambda group: group.broadcast(b"hi"), before=stray, tls=tls)
        == [b"hi"] * 2
    )


@pytest.mark.parametrize("room", [True, False])
def test_shared_memory_is_used_if_there_is_room_and_tcp_if_not(monkeypatch, room):
    if not room:
        monkeypatch.setattr(shared, "_create", lambda size: "")
    results = on_ranks(SharedCollective, 2, lambda group: (summing(9, 2)(group), group.name))
    assert (
        results[0]
        == results[1]
        == (on_ranks(TcpCollective, 1, summing(9, 2))[0], "shared memory" if room else "TCP")
    )
