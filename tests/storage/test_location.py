import socket
import threading

import fsspec
import pytest
from s3fs.utils import FileExpired

from oarlock import InputError, log
from oarlock.storage import outages
from oarlock.storage.location import Location
from oarlock.storage.logfile import logging_to
from oarlock.storage.outages import retry_during_outage


@pytest.mark.parametrize("name", ["a*", "[ab]1", "a?"])
@pytest.mark.parametrize("inside", ["", "/file"])
def test_a_remote_name_is_never_a_pattern(tmp_path, name, inside):
    folder = Location(f"memory://{tmp_path}")
    for one in (name, "a1"):
        (folder / f"{one}{inside}").write(b"x")
    (folder / name).remove()
    assert fsspec.filesystem("memory").find(str(tmp_path)) == [f"{tmp_path}/a1{inside}"]


def test_a_file_that_is_replaced_while_it_is_read_is_no_outage():
    def read():
        raise FileExpired("a", "tag")

    with pytest.raises(InputError, match="was replaced while"):
        retry_during_outage("s3://bucket/a", read)


@pytest.fixture
def frozen(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        settings = {"key": "key", "secret": "secret", "config_kwargs": {"read_timeout": 0.2}}
        settings["endpoint_url"] = f"http://127.0.0.1:{frozen.getsockname()[1]}"
        monkeypatch.setitem(fsspec.config.conf, "s3", settings)
        monkeypatch.setattr(outages, "PATIENCE_SECONDS", 0)
        monkeypatch.setattr(outages, "_given_up", [])
        yield


def test_an_upload_to_a_frozen_server_ends_as_an_outage(frozen):
    with pytest.raises(outages.StorageOutage, match="has not answered"):
        Location("s3://bucket/file").write(b"data")


def test_the_last_upload_of_the_log_does_not_wait_for_a_frozen_server(frozen, monkeypatch, capsys):
    monkeypatch.setattr(Location, "exists", lambda _: False)  # It has frozen after that question.

    def run():
        with logging_to(Location("s3://bucket/oarlock.log")):
            log.info("A line.")

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(60)
    assert not thread.is_alive() and "lacks lines" in capsys.readouterr().err
