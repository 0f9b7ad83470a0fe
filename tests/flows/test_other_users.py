"""Whoever else uses the machine can reach its ports, and must not be able to submit work."""

import json
import os
import re
import socket
import ssl
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest
from distributed import Client
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from oarlock.runtime.keys import make_keys
from support.browser import chromium
from support.commands import OARLOCK, background, oarlock, wait_until
from support.jobs import SERVE, as_printed, write_job
from support.training import FAULTS, fault

NOBODY = 65534


def as_stranger(*command):
    """As another Unix user, if this one may become another."""
    other = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if not os.geteuid() else {}
    return subprocess.run(command, capture_output=True, text=True, timeout=30, cwd="/", **other)


def post(port, path):
    """The status line of the answer."""
    request = (
        rf"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\nConnection: close\r\n\r\n{{}}"
    )
    script = f"exec 3<>/dev/tcp/127.0.0.1/{port}; printf '{request}' >&3; head -1 <&3"
    return as_stranger("bash", "-c", script).stdout


def ports(processes):
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found |= {one.laddr.port for one in process.net_connections() if one.status == "LISTEN"}
    return found


def test_the_local_cluster_takes_only_its_own_key(client):
    address = client.scheduler.address
    for one in (address, *client.nthreads()):
        assert one.startswith("tls://127.0.0.1:")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        plain = socket.create_connection(("127.0.0.1", int(one.rpartition(":")[2])), 10)
        with context.wrap_socket(plain) as trusting, suppress(ssl.SSLError, ConnectionError):
            assert not trusting.recv(1)  # Dask greets whomever it has let in.
    for given, security in ((address.replace("tls", "tcp"), None), (address, make_keys())):
        with pytest.raises((OSError, ssl.SSLError)):
            Client(given, security=security, timeout=1, set_as_default=False)
    pages = client.scheduler_info()["services"]["dashboard"]
    assert httpx.get(f"http://127.0.0.1:{pages}/info/main/workers.html").status_code == 404


@pytest.mark.slow
def test_another_user_finds_no_secret_and_no_way_into_a_run(ner_config, annotated, tmp_path):
    marker, home = tmp_path / "marker", tmp_path / "home"
    keys = {"code": FAULTS, "overrides": fault("wait", 0, 5, marker)}
    job = write_job(tmp_path / "job.toml", ner_config, annotated, **keys)
    env = {"PREFECT_HOME": str(home)}
    with background(*OARLOCK, "run", job, log=tmp_path / "log", env=env) as running:
        wait_until(marker.exists)
        (server,) = running.family("oarlock-prefect")
        (port,) = ports([server])
        for path in ("/api/flows/filter", "/api/deployments/", "/api/flow_runs/"):
            assert " 401 " in post(port, path)
        assert not any(" 200 " in post(other, "/") for other in ports(running.family()))
        secret = server.environ()["PREFECT_SERVER_API_AUTH_STRING"]
        assert secret not in running.output and home.stat().st_mode & 0o077 == 0
        for process in running.family() if not os.geteuid() else ():
            seen = as_stranger("cat", *(f"/proc/{process.pid}/{f}" for f in ("cmdline", "environ")))
            assert secret not in seen.stdout and "PRIVATE KEY" not in seen.stdout


@contextmanager
def standing(job, log, env):
    """`oarlock serve` with its own server, once that has been announced."""
    with background(*SERVE, job, log=log, env=env) as serving:
        serving.wait_for("deployment run")
        serving.api = re.search(r"PREFECT_API_URL=(\S+)", serving.output)[1]
        yield serving


def deployment(api, password):
    """The id of the one that is made last, once the server gives it for this password."""

    def read():
        with suppress(httpx.TransportError):
            url = f"{api}/deployments/name/oarlock-audit/tiny"
            return httpx.get(url, auth=tuple(password.split(":"))).json().get("id")

    return wait_until(read)


def takes_events(api, password):
    """An event can start a run, through an automation."""
    url = f"{api.replace('http', 'ws')}/events/in"
    with connect(url, subprotocols=["prefect"], proxy=None) as link, suppress(ConnectionClosed):
        link.send(json.dumps({"type": "auth", "token": password}))
        return json.loads(link.recv(30))["type"] == "auth_success"
    return False


@pytest.mark.slow
def test_a_served_server_gets_a_password_that_lasts_and_is_never_shown(
    ner_config, annotated, tmp_path
):
    job, home = write_job(tmp_path / "job.toml", ner_config, annotated), tmp_path / "Ann's home"
    env, file = {"PREFECT_HOME": str(home)}, home / "oarlock-password"
    with standing(job, tmp_path / "log", env) as serving:
        assert " 401 " in post(httpx.URL(serving.api).port, "/api/deployments/filter")
        password = file.read_text()
        secret = password.partition(":")[2]
        assert file.stat().st_mode & 0o077 == 0
        assert takes_events(serving.api, password)
        assert not takes_events(serving.api, None)
        deployment(serving.api, password)
        as_printed(serving.output)
        assert not any(secret in " ".join(process.cmdline()) for process in serving.family())
        # A server that replaces a lost one has the same password, whatever became of the file.
        moved = file.rename(home / "moved")
        (server,) = serving.family("oarlock-prefect")
        server.kill()
        serving.wait_for("Starting it again")
        deployment(serving.api, password)
        moved.rename(file)
    assert secret not in serving.output
    written = [one for one in tmp_path.rglob("*") if one.is_file()]
    assert [one for one in written if secret.encode() in one.read_bytes()] == [file]

    with standing(job, tmp_path / "log", env) as serving:
        deployment(serving.api, password)


@pytest.mark.slow
def test_the_ui_opens_with_the_text_of_the_file(ner_config, annotated, tmp_path):
    job = write_job(tmp_path / "job.toml", ner_config, annotated)
    env = {"PREFECT_HOME": str(tmp_path / "home")}
    with chromium() as browser, standing(job, tmp_path / "log", env) as serving:
        password = Path(re.search("Log in with the text of (.*)", serving.output)[1]).read_text()
        deployment(serving.api, password)
        ui, page = re.search(r"UI is at (\S+)", serving.output)[1], browser.new_page()
        page.set_default_timeout(90_000)
        page.route(lambda url: not url.startswith(ui), lambda route: route.abort())
        page.goto(ui)
        page.locator("input[type=password]").fill(password)
        page.keyboard.press("Enter")
        page.get_by_role("link", name="Deployments").first.dispatch_event("click")
        page.get_by_text("oarlock-audit").first.wait_for()


@pytest.mark.slow
@pytest.mark.parametrize("where", ["variable", "profile"])
def test_a_served_server_takes_prefects_password(ner_config, annotated, tmp_path, where):
    job, home = write_job(tmp_path / "job.toml", ner_config, annotated), tmp_path / "home"
    own = {"PREFECT_HOME": str(home)}
    if where == "variable":
        own["PREFECT_SERVER_API_AUTH_STRING"] = "me:hunter2"
    else:
        home.mkdir()
        names = ("PREFECT_SERVER_API_AUTH_STRING", "PREFECT_API_AUTH_STRING")
        lines = ['active = "own"', "[profiles.own]", *(f'{name} = "me:hunter2"' for name in names)]
        (home / "profiles.toml").write_text("\n".join(lines))
    env = {**own, "HTTP_PROXY": "http://127.0.0.1:9", "NO_PROXY": "", "no_proxy": ""}
    with standing(job, tmp_path / "log", env) as serving:
        path = f"/api/deployments/{deployment(serving.api, 'me:hunter2')}/create_flow_run"
        assert " 401 " in post(httpx.URL(serving.api).port, path)
        as_printed(serving.output, env=own)
    assert not re.search("hunter2|Traceback", serving.output)
    assert not (home / "oarlock-password").exists()


@pytest.mark.slow
def test_serve_refuses_a_password_that_others_can_read(ner_config, annotated, tmp_path):
    job = write_job(tmp_path / "job.toml", ner_config, annotated)
    (tmp_path / "oarlock-password").write_text("me:hunter2")
    (tmp_path / "oarlock-password").chmod(0o644)
    said = oarlock("serve", job, env={"PREFECT_HOME": str(tmp_path)}, code=2).stderr
    assert "Other users have access" in said
