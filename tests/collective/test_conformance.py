"""One suite for every collective, over real sockets and mapped files."""

import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy
import pytest

from oarlock.collective import shared
from oarlock.collective.interface import CollectiveError
from oarlock.collective.mesh import Membership, Mesh, listen
from oarlock.collective.shared import SharedCollective
from oarlock.collective.tcp import TcpCollective

every_kind = pytest.mark.parametrize("kind", [TcpCollective, SharedCollective])


def on_ranks(kind, size, work, deadline=30, odd_one=None, before=None):
    """Each rank's result, or its CollectiveError. `odd_one` changes the last rank's membership."""
    servers = [listen("127.0.0.1") for _ in range(size)]
    addresses = [server.getsockname() for server in servers]
    groups = []
    if before:
        before(addresses)

    def rank(number):
        member = Membership(number, addresses, 7, b"secret")
        if odd_one and number == size - 1:
            member = replace(member, **odd_one)
        try:
            groups.append(group := kind(Mesh(servers[number], member, deadline)))
            return work(group)
        except CollectiveError as error:
            return error

    with ThreadPoolExecutor(size) as threads:
        results = list(threads.map(rank, range(size)))
    for group in groups:
        group.abort()
    return results


def contribution(share, length, turn=0):
    draw = numpy.random.default_rng([share, turn])
    return (draw.normal(size=length) * 10 ** draw.uniform(-3, 3, length)).astype("float32")


def summing(length, shares, turns=3):
    def work(group):
        reducer, totals = group.reducer(length, shares), []
        for turn in range(turns):
            for share, row in reducer.rows.items():
                row[:] = contribution(share, length, turn)
            total = reducer.allreduce()
            totals.append(total.tobytes())
            total *= 0
        return totals

    return work


@every_kind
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
    assert on_ranks(kind, size, summing(length, shares)) == [expected] * size


@every_kind
def test_messages_of_any_size_arrive(kind):
    sent = [b"", b"x" * 5_000_000, b"third"]

    def work(group):
        mine = sent[group.rank]
        return group.allgather(mine), group.gather(mine), group.broadcast(mine + b"!")

    assert on_ranks(kind, 3, work) == [(sent, sent, b"!"), (sent, [], b"!"), (sent, [], b"!")]


@every_kind
@pytest.mark.parametrize(
    ("fate", "message"), [("dead", "lost its connection"), ("silent", "heard nothing")]
)
def test_a_dead_or_silent_peer_fails_the_others(kind, fate, message):
    def work(group):
        reducer = group.reducer(1000, 3)
        if group.rank < 2:
            return reducer.allreduce()
        return group.abort() if fate == "dead" else None

    *others, _ = on_ranks(kind, 3, work, deadline=1)
    assert all(isinstance(error, CollectiveError) for error in others)
    assert any(message in str(error) for error in others)


@every_kind
@pytest.mark.parametrize("odd_one", [{"secret": b"guess"}, {"generation": 6}])
def test_a_peer_with_the_wrong_secret_or_generation_is_not_let_in(kind, odd_one):
    first, second = on_ranks(kind, 2, lambda group: "joined", deadline=1, odd_one=odd_one)
    assert "Ranks [1] did not join" in str(first) and "could not join" in str(second)


def test_a_stray_connection_does_not_keep_the_group_from_forming():
    def stray(addresses):
        with socket.create_connection(addresses[0]) as link:
            link.sendall(b"GET / HTTP/1.1\r\n\r\n" * 9)

    assert (
        on_ranks(TcpCollective, 2, lambda group: group.broadcast(b"hi"), before=stray)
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
