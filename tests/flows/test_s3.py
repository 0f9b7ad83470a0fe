"""A whole job on a real S3 server, SeaweedFS, with workers that share no folder with the client."""

import json
import os
import shutil
import signal
import sqlite3
from contextlib import ExitStack

import fsspec
import pytest
import spacy

from oarlock import InputError
from oarlock.storage.location import Location
from support import clusters, commands
from support.commands import OARLOCK, background, wait_until
from support.documents import unseen_file
from support.jobs import write_job
from support.store import KEY, SECRET, Store
from support.training import FAULTS, outcome

pytestmark = pytest.mark.slow


@pytest.fixture
def store(tmp_path):
    if not shutil.which("weed") or os.geteuid():
        pytest.skip("needs SeaweedFS on the PATH, and the right to mount")
    (tmp_path / "store").mkdir()
    with ExitStack() as stack:
        started = Store(tmp_path / "store", stack)
        started.start()
        yield started


def test_a_lease_that_exists_is_ours_only_if_an_earlier_try_has_written_it(store, monkeypatch):
    settings = {"key": KEY, "secret": SECRET, "endpoint_url": store.env["AWS_ENDPOINT_URL"]}
    monkeypatch.setitem(fsspec.config.conf, "s3", settings)
    lease = Location("s3://bucket/lease")
    assert [lease.create(data) for data in (b"ours", b"ours", b"theirs")] == [True, True, False]
    assert lease.read() == b"ours"


def test_a_job_runs_on_s3_alone_and_survives_a_restart_of_the_server(
    store, paced, annotated, undisturbed, tmp_path
):
    store.system.put_file(str(unseen_file(tmp_path)), test := "s3://bucket/data/test.jsonl")
    data = {role: f"s3://bucket/data/{role}.spacy" for role in ("train", "dev")}
    for role, url in data.items():
        store.system.put_file(annotated[f"paths.{role}"], url)
    # The workers get an empty folder in place of the one that holds all the test's files.
    hide = f'mount -t tmpfs tmpfs {tmp_path.parent} && exec "$@"'
    keys = {
        "output": "s3://bucket/out",
        "data": {**data, "test": test},
        "code": FAULTS,
        "ranks": 2,
        "gate": {"min_documents": 5},
    }
    env = {**store.env, "PREFECT_HOME": str(tmp_path / "prefect")}
    with (
        clusters.scheduler(tmp_path / "s") as scheduler,
        clusters.workers(
            scheduler.address,
            tmp_path / "w",
            "--workers",
            3,
            env=store.env,
            cwd="/",
            prefix=["unshare", "-m", "sh", "-c", hide, "sh"],
        ),
    ):
        job = write_job(
            tmp_path / "job.toml",
            paced(0.4),
            annotated,
            cluster={"address": scheduler.address},
            **keys,
        )
        with background(*OARLOCK, "run", job, log=tmp_path / "log", env=env) as running:
            wait_until(
                lambda: (
                    store.system.exists("bucket/out/model-last/meta.json") or running.process.poll()
                )
            )
            store.server.process.send_signal(signal.SIGTERM)
            store.server.process.wait(60)
            running.wait_for("does not answer")
            store.start()
            assert running.process.wait(400) == 0, running.output
        assert "Nothing has changed" in commands.oarlock("run", job, env=env).stderr
        there = ["s3://bucket/out/model-current", data["dev"], "--cluster", scheduler.address]
        assert (
            json.loads(commands.oarlock("evaluate", *there, "--json", env=env).stdout)["scores"][
                "ents_f"
            ]
            > 0.7
        )
        commands.oarlock("annotate", *there, "-o", "s3://bucket/annotated", env=env)
    store.system.get("bucket/out", str(tmp_path / "copy"), recursive=True)
    assert outcome(tmp_path / "copy") == undisturbed and spacy.load(tmp_path / "copy/model-current")

    refused = commands.oarlock(
        "run", job, code=2, env={**env, "AWS_SECRET_ACCESS_KEY": SECRET + "x"}
    )
    assert "was refused" in refused.stderr
    with sqlite3.connect(tmp_path / "prefect/prefect.db") as database:
        seen = [running.output, refused.stderr, *database.iterdump()]
    seen += [file.read_text("latin-1") for file in (tmp_path / "copy").rglob("*") if file.is_file()]
    assert not [text for text in seen if SECRET in text or KEY in text]


def test_names_are_not_patterns_and_a_replaced_file_is_no_outage(store, monkeypatch):
    for name, value in store.env.items():
        monkeypatch.setenv(name, value)
    folder = Location("s3://bucket/names")
    for name in ("a*", "[ab]1/file", "a1", "b1/file"):
        (folder / name).write(b"x" * 100)
    for name in ("a*", "[ab]1"):
        (folder / name).remove()
    assert list(folder.files()) == ["a1", "b1/file"]
    with (folder / "a1").open() as stream, pytest.raises(InputError, match="was replaced"):
        (folder / "a1").write(b"y" * 100)
        stream.read()
