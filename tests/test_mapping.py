import json
import os
import time

import numpy
import pandas
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import oarlock


def numbers(start, stop):
    return pa.table({"n": numpy.arange(start, stop)})


def slow_double():
    def double(batch):
        time.sleep(0.04)
        return {"twice": pc.multiply(batch["n"], 2), "pid": [os.getpid()] * len(batch)}

    return double


def test_a_small_job_runs_in_this_process_and_says_why(tmp_path):
    result = oarlock.map(slow_double(), numbers(0, 2500), tmp_path / "out", workers=2)
    frame = pandas.read_parquet(tmp_path / "out")
    assert frame["twice"].tolist() == list(range(0, 5000, 2)) and set(frame["pid"]) == {os.getpid()}
    assert result.rows == 2500 and "inline" in result.reason


@pytest.mark.slow
def test_a_long_job_moves_to_workers_and_keeps_its_order(tmp_path, client):
    result = oarlock.map(
        slow_double(), numbers(0, 2000), tmp_path / "out", batch_size=10, client=client
    )
    frame = pandas.read_parquet(tmp_path / "out")
    assert frame["twice"].tolist() == list(range(0, 4000, 2)) and frame["pid"].nunique() > 2
    (trace,) = json.loads((tmp_path / "out/_partitions.json").read_text())
    assert trace["reason"] == result.reason and sum(p["units"] for p in trace["partitions"]) == 2000
    assert {"seconds", "memory", "worker"} <= set(trace["partitions"][0])


@pytest.mark.slow
def test_a_row_that_kills_its_worker_is_reported_and_the_rest_are_kept(tmp_path, client):
    double, ballast = slow_double(), bytes(100_000)  # Large functions travel another way.

    def fragile(batch):
        if ballast and 1234 in batch["n"].to_pylist():
            os.kill(os.getpid(), 9)
        return double(batch)

    result = oarlock.map(fragile, numbers(0, 1500), tmp_path / "out", batch_size=10, client=client)
    assert [row["row"] for row in result.rejected] == [1234]
    kept = pandas.read_parquet(tmp_path / "out")["twice"].tolist()
    assert kept == [2 * n for n in range(1500) if n != 1234]


def test_with_a_version_only_changed_files_are_mapped_again(tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(3):
        pq.write_table(numbers(number * 10, number * 10 + 10), tmp_path / f"in/{number}.parquet")
    seen = []

    def odd(batch):
        seen.extend(batch["n"].to_pylist())
        return batch.filter(pc.equal(pc.bit_wise_and(batch["n"], 1), 1))

    def mapped(**options):
        seen.clear()
        oarlock.map(odd, tmp_path / "in", tmp_path / "out", **options)
        return pandas.read_parquet(tmp_path / "out")["n"].tolist()

    assert mapped(version="1") == list(range(1, 30, 2))
    pq.write_table(numbers(100, 104), tmp_path / "in/1.parquet")
    assert mapped(version="1") == [1, 3, 5, 7, 9, 101, 103, 21, 23, 25, 27, 29]
    assert seen == [100, 101, 102, 103]
    mapped()
    assert len(seen) == 24


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch: 5, "returned a int"),
        (
            lambda batch: {"x": [1 if batch["n"][0].as_py() else "a"]},
            "differ in their columns or types",
        ),
    ],
)
def test_results_that_make_no_table_are_refused_and_nothing_appears(tmp_path, function, message):
    with pytest.raises(oarlock.InputError, match=message):
        oarlock.map(function, numbers(0, 50), tmp_path / "out", batch_size=10)
    assert not list((tmp_path / "out").glob("*.parquet"))
