import fsspec
import pytest
from s3fs.utils import FileExpired

from oarlock import InputError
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
