"""`--dashboard`."""

import re

import httpx
import psutil
import pytest

from oarlock import InputError, log, spec
from oarlock.runtime.cluster import Cluster


def test_it_is_served_on_loopback_at_the_address_that_is_printed():
    with (
        log.Reporter() as reporter,
        Cluster(spec.ClusterOptions(workers=1), has_dashboard=True) as cluster,
    ):
        cluster.connect()
        said = " ".join(record.getMessage() for record in reporter.records)
        address, port = re.search(r"(http://127\.0\.0\.1:(\d+))/status", said).groups()
        assert "bokeh" in httpx.get(f"{address}/graph", trust_env=False).text
        assert httpx.get(f"{address}/proxy/1/a/b", trust_env=False).status_code == 404
        links = psutil.Process().net_connections()
        assert {one.laddr.ip for one in links if one.laddr.port == int(port)} == {"127.0.0.1"}


def test_it_is_off_by_default(client):
    port = client.scheduler_info()["services"]["dashboard"]
    assert httpx.get(f"http://127.0.0.1:{port}/status", trust_env=False).status_code == 404


def test_it_is_refused_for_a_scheduler_that_is_running(client):
    with pytest.raises(InputError, match="Leave out --dashboard"):
        Cluster(spec.ClusterOptions(), client=client, has_dashboard=True).connect()
