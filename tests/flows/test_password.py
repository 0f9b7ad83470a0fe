"""The file in which `oarlock serve` keeps the password of its server."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from oarlock import InputError
from oarlock_flows.password import kept_password

posix = pytest.mark.skipif(os.name == "nt", reason="needs Unix's permissions")


def test_servers_that_start_together_get_one_password_and_another_home_gets_another(tmp_path):
    with ThreadPoolExecutor(8) as threads:
        (password,) = set(threads.map(kept_password, [tmp_path / "home/password"] * 8))
    assert password == (tmp_path / "home/password").read_text()
    assert password != kept_password(tmp_path / "other/password")


@posix
def test_the_file_is_private_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        kept_password(tmp_path / "password")
    finally:
        os.umask(before)
    assert (tmp_path / "password").stat().st_mode & 0o777 == 0o600


def test_a_password_that_the_owner_has_written_there_is_used(tmp_path):
    (tmp_path / "password").touch(0o600)
    (tmp_path / "password").write_text("me:my own\n")
    assert kept_password(tmp_path / "password") == "me:my own"


@pytest.mark.parametrize(
    ("content", "mode", "message"),
    [
        pytest.param(b"me:hunter2", 0o640, "Other users have access", marks=posix),
        (b"", 0o600, "does not hold a password"),
        (b"hunter2", 0o600, "does not hold a password"),
        (b"me:hunter2\xff", 0o600, "does not hold a password"),
    ],
)
def test_a_file_that_protects_nothing_is_refused_and_left_as_it_is(
    tmp_path, content, mode, message
):
    file = tmp_path / "password"
    file.write_bytes(content)
    file.chmod(mode)
    with pytest.raises(InputError, match=f"{message}.*Delete it") as caught:
        kept_password(file)
    assert "hunter2" not in str(caught.value)
    assert file.read_bytes() == content


def test_a_home_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "home").touch()
    with pytest.raises(InputError, match=r"cannot be kept in .*home.*Set PREFECT_HOME"):
        kept_password(tmp_path / "home/password")
