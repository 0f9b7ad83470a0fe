import json
import sys
import uuid

import pytest

from oarlock.errors import ClusterError, InputError
from oarlock.storage import commits, owned
from oarlock.storage.fingerprint import folder_fingerprint, stamp
from oarlock.storage.location import Location, unique_name
from support.commands import run

FORMAT = commits.Format("thing", 1)


@pytest.fixture(params=["local", "object store"])
def root(request, tmp_path):
    return Location.of(
        tmp_path / "a [b]" if request.param == "local" else f"memory://{uuid.uuid4()}"
    )


def test_the_last_commit_is_what_readers_and_the_next_writer_see(root):
    assert commits.latest(root, FORMAT) is None
    with commits.writing(root, FORMAT) as writer:
        for number in range(12):
            writer.commit({"number": number})
    with commits.writing(root, FORMAT) as writer:
        assert writer.state == commits.latest(root, FORMAT) == {"number": 11}
    assert len((root / commits.STATE).names()) == 2


def test_a_second_writer_is_refused_while_the_first_lives(root, monkeypatch):
    monkeypatch.setattr(commits, "RENEW_SECONDS", 0.05)
    with (
        commits.writing(root, FORMAT),
        pytest.raises(InputError, match="is being written by process"),
        commits.writing(root, FORMAT),
    ):
        pass


def test_a_writer_whose_lease_ran_out_can_commit_nothing(root, monkeypatch):
    monkeypatch.setattr(commits, "RENEW_SECONDS", 1000)
    monkeypatch.setattr(commits, "EXPIRY_SECONDS", 0.2)
    with commits.writing(root, FORMAT) as old:
        old.commit({"by": "old"})
        with commits.writing(root, FORMAT):
            with pytest.raises(commits.LeaseLost):
                old.commit({"by": "stale"})
            # Even one that had passed its check just before the takeover is outranked.
            monkeypatch.setattr(old, "check", lambda: None)
            old.commit({"by": "stale"})
            assert commits.latest(root, FORMAT) == {"by": "old"}


def test_the_lease_of_a_killed_process_is_free_without_a_wait(tmp_path, monkeypatch):
    script = (
        "import os, sys; from oarlock.storage import commits, location\n"
        "root = location.Location.of(sys.argv[1])\n"
        "with commits.writing(root, commits.Format('thing', 1)) as w:\n"
        "    w.commit({'n': 1}); os.kill(os.getpid(), 9)"
    )
    run(sys.executable, "-c", script, tmp_path, code=-9)
    monkeypatch.setattr(commits.time, "sleep", lambda _: pytest.fail("waited for a dead holder"))
    with commits.writing(Location.of(tmp_path), FORMAT) as writer:
        assert writer.state == {"n": 1}


def test_a_newer_format_or_another_kind_is_refused(root):
    with commits.writing(root, commits.Format("thing", 2)) as writer:
        writer.commit({})
    with pytest.raises(InputError, match="Upgrade Oarlock"):
        commits.latest(root, FORMAT)
    with pytest.raises(InputError, match="holds an Oarlock thing, not a corpus"):
        commits.latest(root, commits.Format("corpus", 1))


def test_a_file_appears_whole_or_not_at_all(root):
    (root / "file").write(b"first")
    with pytest.raises(ZeroDivisionError), (root / "file").writing() as stream:
        stream.write(b"sec")
        stream.write(bytes(1 // 0))
    assert root.names() == ["file"] and (root / "file").read() == b"first"


def test_only_files_that_oarlock_wrote_are_replaced(root):
    for number in (1, 2):
        with owned.replacing(root / "m.json") as stream:
            stream.write(json.dumps(number).encode())
    (root / "m.json").write(b"edited")
    with pytest.raises(InputError, match="did not write"):
        owned.check_replaceable(root / "m.json")


def test_credentials_in_a_url_are_not_shown():
    assert str(Location.of("s3://key:secret@bucket/a.csv?token=x")) == "s3://bucket/a.csv"


def test_a_listing_that_is_empty_for_a_while_is_worth_a_retry(tmp_path, monkeypatch):
    root = Location.of(tmp_path)
    with commits.writing(root, commits.RUN) as writer:
        with monkeypatch.context() as patch, pytest.raises(ClusterError, match="Check its storage"):
            patch.setattr(Location, "names", lambda _: [])
            writer.commit({"step": 1})
        writer.commit({"step": 2})
    assert commits.latest(root, commits.RUN) == {"step": 2}


def test_a_draft_that_a_kill_has_left_in_a_model_is_no_change_of_it(tmp_path):
    model = Location.of(tmp_path)
    (model / "meta.json").write(b"{}")
    before = folder_fingerprint(model)
    (model / f".{unique_name()}.draft").write(b"half")
    assert folder_fingerprint(model) == before
    stamp(model, {"oarlock": {}})
    assert (folder_fingerprint(model), model.names()) == (before, ["meta.json"])
