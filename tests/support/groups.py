"""Ranks as threads, over real sockets."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from oarlock.collective.connections import CollectiveError, Connections, Membership, Tls, listen
from oarlock.runtime.keys import make_keys


def new_tls():
    keys = make_keys()
    calling, admitting = keys.get_connection_args("worker"), keys.get_listen_args("worker")
    return Tls(calling["ssl_context"], admitting["ssl_context"])


def on_ranks(kind, size, work, deadline=30, odd_one=None, before=None, tls=None):
    """Each rank's result, or its CollectiveError. `odd_one` changes the last rank's membership."""
    servers = [listen("127.0.0.1") for _ in range(size)]
    addresses = [server.getsockname() for server in servers]
    groups = []
    if before:
        before(addresses)

    def rank(number):
        member = Membership(number, addresses, 7, b"secret", tls)
        if odd_one and number == size - 1:
            member = replace(member, **odd_one)
        try:
            groups.append(group := kind(Connections(servers[number], member, deadline)))
            return work(group)
        except CollectiveError as error:
            return error

    with ThreadPoolExecutor(size) as threads:
        results = list(threads.map(rank, range(size)))
    for group in groups:
        group.abort()
    return results
