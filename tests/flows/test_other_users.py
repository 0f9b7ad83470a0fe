"""Whoever else uses the machine can reach its ports, and must not be able to submit work."""

import os
import re
import socket
import ssl
import subprocess
from contextlib import suppress

import httpx
import psutil
import pytest
from distributed import Client

from oarlock.runtime.keys import make_keys
from support.commands import OARLOCK, background, run, wait_until
from support.jobs import PREFECT, write_job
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
        (server,) = running.family("oarlock_flows.server")
        (port,) = ports([server])
        for path in ("/api/flows/filter", "/api/deployments/", "/api/flow_runs/"):
            assert " 401 " in post(port, path)
        assert not any(" 200 " in post(other, "/") for other in ports(running.family()))
        secret = server.environ()["PREFECT_SERVER_API_AUTH_STRING"]
        assert secret not in running.output and home.stat().st_mode & 0o077 == 0
        for process in running.family() if not os.geteuid() else ():
            seen = as_stranger("cat", *(f"/proc/{process.pid}/{f}" for f in ("cmdline", "environ")))
            assert secret not in seen.stdout and "PRIVATE KEY" not in seen.stdout


@pytest.mark.slow
def test_a_served_server_takes_prefects_password(ner_config, annotated, tmp_path):
    job = write_job(tmp_path / "job.toml", ner_config, annotated)
    env = {"PREFECT_HOME": str(tmp_path / "home"), "PREFECT_SERVER_API_AUTH_STRING": "me:hunter2"}
    env.update(HTTP_PROXY="http://127.0.0.1:9", NO_PROXY="", no_proxy="")
    with background(*OARLOCK, "serve", job, log=tmp_path / "log", env=env) as serving:
        serving.wait_for("deployment run")
        api = re.search(r"PREFECT_API_URL=(\S+)", serving.output)[1]
        last = f"{api}/deployments/name/oarlock-annotate/tiny"
        wait_until(lambda: httpx.get(last, auth=("me", "hunter2")).is_success)
        deployment = httpx.get(last, auth=("me", "hunter2")).json()["id"]
        assert " 401 " in post(
            httpx.URL(api).port, f"/api/deployments/{deployment}/create_flow_run"
        )
        own = {"PREFECT_API_URL": api, "PREFECT_API_AUTH_STRING": "me:hunter2"}
        run(*PREFECT, "deployment", "run", "oarlock/tiny", "--watch", env=own)
    assert not re.search("hunter2|no password|Traceback", serving.output)
