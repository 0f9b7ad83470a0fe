"""Partitions on this process's own children, and on a cluster's workers."""

import os
import time
from contextlib import nullcontext
from dataclasses import dataclass

import psutil
import pytest

from oarlock import spec
from oarlock.errors import InputError
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.controller import Controller, Decision
from oarlock.runtime.dispatch import Pass, collect_partitions, preparing_workers
from oarlock.runtime.graph import Graph
from oarlock.runtime.partitions import Chunk
from support.commands import wait_until


@pytest.fixture(autouse=True)
def workers_always_pay(monkeypatch):
    monkeypatch.setattr(Controller, "decision", lambda _, slots, cost: Decision(slots > 1, "why"))


def run(work, count, jobs=1, is_loading=False):
    @dataclass
    class Task:
        isolation: str = "local"

        def prepare(self):
            pass

        def run(self, partition):
            return [work(unit) for one in partition for unit in range(one.start, one.stop)]

        def give_up(self, chunk, cause):
            return [None]

    found, chunks = [], [Chunk("units", 0, count)]
    with Cluster(spec.ClusterOptions(workers=2)) as cluster, pytest.MonkeyPatch.context() as patch:
        patch.setattr(Controller, "next_size", lambda *_: 1)
        for _ in range(jobs):
            graph = Graph(cluster, "test")
            with graph, preparing_workers(Task(), graph) if is_loading else nullcontext():
                how = Pass("work", "Working", "units")
                trace = collect_partitions(Task(), chunks, graph, how, found.extend)
        assert not cluster.is_running
    return found, trace


def test_every_unit_is_done_once_on_two_workers_and_a_crash_costs_one():
    found, trace = run(lambda unit: os._exit(1) if unit == 5 else unit, 12)
    assert found.count(None) == 1
    assert sorted(unit for unit in found if unit is not None) == [0, 1, 2, 3, 4, *range(6, 12)]
    assert len({partition["worker"] for partition in trace.partitions} - {"inline"}) == 2


def test_a_second_job_starts_on_the_workers_of_the_first():
    pids, trace = run(lambda _: os.getpid(), 6, jobs=2)
    assert len(pids) == 12 and len(set(pids)) == 2
    assert "inline" not in {partition["worker"] for partition in trace.partitions}


def test_work_beside_the_loading_of_a_model_takes_only_the_core_that_is_left():
    found, trace = run(lambda unit: unit, 6, is_loading=True)
    assert found == list(range(6)) and {one["worker"] for one in trace.partitions} == {"inline"}


def test_an_error_in_one_partition_ends_the_others(tmp_path):
    def work(unit):
        if unit == 1:
            (tmp_path / "draft").write_text(str(os.getpid()))
            (tmp_path / "draft").rename(tmp_path / "pid")
            time.sleep(600)
        elif unit == 2:
            while not (tmp_path / "pid").exists():
                time.sleep(0.02)
            raise InputError("unit 2 is bad")

    with pytest.raises(InputError, match="unit 2"):
        run(work, 3)
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@pytest.mark.filterwarnings("error:Sending large graph")
def test_large_tasks_and_partitions_stay_out_of_dasks_graph(client):
    @dataclass
    class Task:
        ballast: bytes
        isolation: str = "local"

        def prepare(self):
            pass

        def run(self, partition):
            return len(self.ballast) + len(partition[0].item)

    def parked():
        return client.run_on_scheduler(
            lambda dask_scheduler: set(dask_scheduler.extensions["variables"].variables)
        )

    found, before, large = [], parked(), bytes(12_000_000)
    with Cluster(spec.ClusterOptions(), client=client) as cluster, Graph(cluster, "test") as graph:
        how = Pass("size", "Sizing")
        collect_partitions(Task(large), [Chunk(large, 0, 1)], graph, how, found.append)
    assert found == [24_000_000]
    wait_until(lambda: parked() <= before, 10)
