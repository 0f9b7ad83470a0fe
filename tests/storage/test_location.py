import socket

import fsspec
import pytest
from s3fs.utils import FileExpired

from oarlock import InputError
from oarlock.storage import outages
from oarlock.storage.location import Location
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


def test_an_upload_to_a_frozen_server_ends_as_an_outage(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        settings = {"key": "key", "secret": "secret", "config_kwargs": {"read_timeout": 0.2}}
        settings["endpoint_url"] = f"http://127.0.0.1:{frozen.getsockname()[1]}"
        monkeypatch.setitem(fsspec.config.conf, "s3", settings)
        monkeypatch.setattr(outages, "PATIENCE_SECONDS", 0)
        monkeypatch.setattr(outages, "_given_up", [])
        with pytest.raises(outages.StorageOutage, match="has not answered"):
            Location("s3://bucket/file").write(b"data")
