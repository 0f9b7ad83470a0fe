"""A connection between every two ranks, over TCP or TLS, whose ends have proved a secret."""

import hmac
import os
import selectors
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from oarlock.errors import ClusterError

Address = tuple[str, int]
Buffers = Mapping[int, Sequence[Any]]

GREETING_SECONDS = 3.0
EAGER_SECONDS = 0.002
"""For this long, a rank looks again and again. A core that has gone to sleep is slow to wake."""
_NONCE_BYTES = 16
_PROOF_BYTES = 32
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
_give_way = getattr(os, "sched_yield", lambda: time.sleep(0))  # Windows has only the latter.
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class CollectiveError(ClusterError):
    """A peer has died, gone silent or aborted. The group cannot be used again."""


@dataclass(frozen=True)
class Tls:
    """The contexts with which a rank calls its peers and admits them."""

    calling: ssl.SSLContext
    admitting: ssl.SSLContext


@dataclass(frozen=True)
class Membership:
    """What a rank needs to join its group: its number, every rank's address, and the secret."""

    rank: int
    addresses: Sequence[Address]
    generation: int
    secret: bytes = field(repr=False)
    tls: Tls | None = None
    """Encrypts all that is sent. Either every rank of a group has it, or none."""

    def proof(self, prover: int, verifier: int, nonce: bytes) -> bytes:
        """Return the HMAC by which rank `prover` shows rank `verifier` that it knows the secret."""
        claim = f"{self.generation} {prover} {verifier} ".encode() + nonce
        return hmac.digest(self.secret, claim, "sha256")


def listen(host: str) -> socket.socket:
    """Return a server socket on a free port of the host."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, backlog=1024)


class Connections:
    """One rank's connections to all its peers.

    A rank calls the lower ranks and admits the higher ones. The constructor returns when all of its
    peers have joined.
    """

    def __init__(self, server: socket.socket, member: Membership, deadline_seconds: float) -> None:
        self.rank = member.rank
        self.size = len(member.addresses)
        self.host = member.addresses[self.rank][0]
        self.peers = [rank for rank in range(self.size) if rank != self.rank]
        self.has_tls = member.tls is not None
        self.waiting_for: list[int] = []
        """Other threads read this, to tell a rank that waits from one that is stuck."""
        self.deadline_seconds = deadline_seconds
        self._links: dict[int, socket.socket] = {}
        deadline = time.monotonic() + deadline_seconds
        try:
            with server:
                for peer in range(self.rank):
                    self._links[peer] = _call(member, peer, deadline)
                while len(self._links) < len(self.peers):
                    self._admit(server, member, deadline)
        except BaseException:
            self.close()
            raise
        for link in self._links.values():
            link.setblocking(False)

    @classmethod
    def alone(cls) -> "Connections":
        """Return the connections of a group that has only one rank."""
        return cls(socket.socket(), Membership(0, [("", 0)], 0, b""), 0)

    def _admit(self, server: socket.socket, member: Membership, deadline: float) -> None:
        """Wait briefly for a caller, and keep its connection if it proves to be an awaited peer."""
        if time.monotonic() > deadline:
            absent = [peer for peer in self.peers if peer not in self._links]
            raise CollectiveError(
                f"{_named(absent).capitalize()} did not join in {self.deadline_seconds:.0f} s."
            )
        server.settimeout(0.2)
        try:
            link, _ = server.accept()
        except TimeoutError:
            return
        with suppress(OSError):
            link.settimeout(GREETING_SECONDS)
            _send_at_once(link)
            if member.tls:
                link = member.tls.admitting.wrap_socket(link, server_side=True)
            nonce = os.urandom(_NONCE_BYTES)
            link.sendall(nonce)
            peer = int.from_bytes(_read(link, 4), "big")
            peer_nonce = _read(link, _NONCE_BYTES)
            proof = _read(link, _PROOF_BYTES)
            expected = self.rank < peer < self.size and peer not in self._links
            if expected and hmac.compare_digest(proof, member.proof(peer, self.rank, nonce)):
                link.sendall(member.proof(self.rank, peer, peer_nonce))
                self._links[peer] = link
                return
        link.close()

    def exchange(self, sends: Buffers, receives: Buffers) -> None:
        """Send and fill buffers, all at once so that no two ranks wait on each other."""
        outgoing, incoming = _queues(sends), _queues(receives)
        try:
            last_progress = time.monotonic()
            while outgoing or incoming:
                has_sent = self._move(outgoing, sending=True)
                has_received = self._move(incoming, sending=False)
                if has_sent or has_received:
                    last_progress = time.monotonic()
                elif time.monotonic() - last_progress > self.deadline_seconds:
                    raise self._silence_of(sorted({*outgoing, *incoming}))
                elif time.monotonic() - last_progress < EAGER_SECONDS:
                    _give_way()
                else:
                    self._wait(outgoing, incoming)
        except CollectiveError:
            self.close()
            raise
        finally:
            self.waiting_for = []

    def wait_for(self, absent: Callable[[], list[int]]) -> None:
        """Wait for peers that signal by other means, until `absent` returns none of them."""
        began = time.monotonic()
        try:
            while peers := absent():
                if (waited := time.monotonic() - began) < EAGER_SECONDS:
                    _give_way()
                    continue
                if waited > self.deadline_seconds:
                    raise self._silence_of(peers)
                self.waiting_for = peers
                self.check_peers()
                time.sleep(min(waited / 20, 0.05))
        except CollectiveError:
            if absent():  # Or else a peer has ended in good order, just after its signal.
                self.close()
                raise
        finally:
            self.waiting_for = []

    def _silence_of(self, peers: list[int]) -> CollectiveError:
        seconds = f"{self.deadline_seconds:.0f} s"
        return CollectiveError(
            f"Rank {self.rank} heard nothing from {_named(peers)} for {seconds}."
        )

    def _move(self, queues: dict[int, deque[memoryview]], sending: bool) -> bool:
        """Send or receive what can be moved without blocking, and say whether anything was."""
        moved = False
        for peer, views in list(queues.items()):
            link = self._links[peer]
            try:
                count = link.send(views[0]) if sending else link.recv_into(views[0])
            except _WOULD_BLOCK:
                continue
            except (OSError, ValueError):  # With TLS, a link that has been closed gives the latter.
                count = 0
            if not count:
                raise CollectiveError(f"Rank {self.rank} lost its connection to rank {peer}.")
            moved = True
            views[0] = views[0][count:]
            if not views[0]:
                views.popleft()
            if not views:
                del queues[peer]
        return moved

    def _wait(self, outgoing: Mapping[int, Any], incoming: Mapping[int, Any]) -> None:
        self.waiting_for = sorted({*outgoing, *incoming})
        # A link that another thread has closed fails here, and then again in `_move`.
        with suppress(OSError, ValueError), _Selector() as selector:
            for peer in self.waiting_for:
                events = 0
                if peer in outgoing:
                    events |= selectors.EVENT_WRITE
                if peer in incoming:
                    events |= selectors.EVENT_READ
                selector.register(self._links[peer], events)
            selector.select(0.2)

    def check_peers(self) -> None:
        """Raise an error if a connection has closed. No data is taken from the open ones."""
        for peer, link in self._links.items():
            try:
                # This looks beneath TLS, which cannot peek.
                if socket.socket.recv(link, 1, socket.MSG_PEEK):
                    continue
            except BlockingIOError:
                continue
            except OSError:
                pass
            raise CollectiveError(f"Rank {self.rank} lost its connection to rank {peer}.")

    def close(self) -> None:
        """Close every connection, which makes the calls that wait on one fail."""
        for link in self._links.values():
            with suppress(OSError):
                # A TLS socket's own method first drops TLS, and another thread may be sending.
                socket.socket.shutdown(link, socket.SHUT_RDWR)
            link.close()


def _named(ranks: list[int]) -> str:
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {', '.join(map(str, ranks))}"


def _call(member: Membership, peer: int, deadline: float) -> socket.socket:
    """Connect to a peer, and exchange proofs of the secret with it."""
    host, port = member.addresses[peer]
    link = None
    try:
        link = socket.create_connection((host, port), max(deadline - time.monotonic(), 0.1))
        _send_at_once(link)
        if member.tls:
            link = member.tls.calling.wrap_socket(link)
        peer_nonce = _read(link, _NONCE_BYTES)
        nonce = os.urandom(_NONCE_BYTES)
        link.sendall(
            member.rank.to_bytes(4, "big") + nonce + member.proof(member.rank, peer, peer_nonce)
        )
        if not hmac.compare_digest(
            _read(link, _PROOF_BYTES), member.proof(peer, member.rank, nonce)
        ):
            raise ConnectionError("it does not know this run's secret")
    except OSError as error:
        if link is not None:
            link.close()
        remedy = "Workers must be able to reach each other's ports."
        if isinstance(error, ssl.SSLError):
            remedy = "Workers must accept each other's TLS certificates."
        raise CollectiveError(
            f"Rank {member.rank} could not join rank {peer} at {host}:{port}: {error}. {remedy}"
        ) from None
    return link


def _send_at_once(link: socket.socket) -> None:
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _read(link: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := link.recv(size - len(data))):
            raise ConnectionError("it closed the connection")
        data += more
    return data


def _queues(buffers: Buffers) -> dict[int, deque[memoryview]]:
    """Return each peer's buffers as a queue of byte views, leaving out all that are empty."""
    queues = {}
    for peer, peer_buffers in buffers.items():
        views = deque(memoryview(buffer).cast("B") for buffer in peer_buffers if len(buffer))
        if views:
            queues[peer] = views
    return queues
