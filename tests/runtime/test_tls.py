"""What ranks and evaluators send each other on real clusters, seen by a relay between them."""

import socket
import threading
from contextlib import ExitStack, contextmanager, suppress

import pytest
from distributed import Client, LocalCluster, Security, get_client

import oarlock
from oarlock import InputError
from oarlock.collective import shared
from oarlock.runtime.group import Group
from oarlock.runtime.keys import make_keys
from support.training import outcome

pytestmark = pytest.mark.slow
AS_ON_SEVERAL_HOSTS = """
from oarlock.collective import shared

shared._create = lambda size: ""
"""
REFUSING = """
import spacy
from oarlock import InputError

@spacy.registry.callbacks("refuse")
def refuse():
    class OnlyHere(Exception):
        pass

    def before_update(nlp, info):
        raise InputError("The callback refuses.") from OnlyHere()

    return before_update
"""


@contextmanager
def cluster_of(workers, security):
    quiet = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(
            n_workers=workers, threads_per_worker=1, security=security, **quiet
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def streams(monkeypatch):
    """The bytes of each direction of each connection, as ranks are told a relay's addresses."""
    seen, note = [], Group._note

    def pass_on(source, target):
        seen.append(stream := bytearray())
        with suppress(OSError):
            while data := source.recv(1 << 16):
                stream += data
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def relay(server, address):
        with suppress(OSError):
            while True:
                caller = stack.enter_context(server.accept()[0])
                called = stack.enter_context(socket.create_connection(tuple(address)))
                for ends in ((caller, called), (called, caller)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=pass_on, args=ends, daemon=True).start()

    def in_front_of(address):
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        threading.Thread(target=relay, args=(server, address), daemon=True).start()
        return server.getsockname()

    def redirected(group, event):
        if event["kind"] == "listening":
            event = {**event, "address": list(map(in_front_of, event["address"]))}
        note(group, event)

    monkeypatch.setattr(Group, "_note", redirected)
    with ExitStack() as stack:
        yield seen


def is_tls(stream):
    """Whether it is a handshake, and then nothing but TLS records."""
    place = 0
    while place + 5 <= len(stream):
        if stream[place] not in (20, 21, 22, 23) or stream[place + 1] != 3:
            return False
        place += 5 + int.from_bytes(stream[place + 3 : place + 5], "big")
    return stream[0] == 22


@pytest.mark.parametrize("has_tls", [True, False])
def test_ranks_and_evaluators_use_tls_if_the_cluster_does_with_the_same_result(
    streams, ner_config, corpora, undisturbed, tmp_path, capsys, monkeypatch, has_tls
):
    monkeypatch.setattr(shared, "_create", shared._create)  # This process loads the code too.
    (tmp_path / "code.py").write_text(AS_ON_SEVERAL_HOSTS)
    given = {"overrides": corpora, "code": tmp_path / "code.py", "ranks": 2}
    with cluster_of(3, Security.temporary() if has_tls else None) as client:
        oarlock.train(ner_config, tmp_path / "out", client=client, **given)
    # One connection between the ranks, and one to the evaluator.
    assert [is_tls(stream) for stream in streams] == [has_tls] * 4
    assert any(b"ents_f" in stream for stream in streams) != has_tls
    assert max(map(len, streams)) > sum(map(len, undisturbed["model-last"].values()))
    assert outcome(tmp_path / "out") == undisturbed
    name = "TCP with TLS" if has_tls else "TCP"
    assert f"summed over {name}. 1 spare worker evaluates" in capsys.readouterr().err


def test_a_key_that_has_been_deleted_is_named(ner_config, corpora, tmp_path):
    with cluster_of(2, make_keys(tmp_path)) as client:
        # As after an earlier job, Dask itself has no more need of the file.
        for worker in client.nthreads():
            client.submit(lambda: get_client().id, workers=[worker], pure=False).result()
        key = (tmp_path / "key.pem").rename(tmp_path / "moved.pem")
        with pytest.raises(InputError, match="cannot load its worker's TLS certificates"):
            oarlock.train(ner_config, tmp_path / "out", overrides=corpora, ranks=2, client=client)
        key.rename(tmp_path / "key.pem")


def test_an_error_arrives_although_only_the_rank_knows_its_cause(
    client, ner_config, corpora, tmp_path
):
    (tmp_path / "code.py").write_text(REFUSING)
    overrides = {**corpora, "training.before_update": {"@callbacks": "refuse"}}
    given = {"overrides": overrides, "code": tmp_path / "code.py", "ranks": 2}
    with pytest.raises(InputError, match="The callback refuses") as caught:
        oarlock.train(ner_config, tmp_path / "out", client=client, **given)
    assert "OnlyHere" in "".join(caught.value.__notes__)
