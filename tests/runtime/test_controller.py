"""The controller is pure, so it can be run against simulated clusters of any size."""

import heapq
from collections import deque

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oarlock.runtime.controller import Controller
from oarlock.runtime.partitions import Chunk, divide, take, units_of

BLOCKS, BLOCK_UNITS = 20_000, 100_000
LATENCY = 0.02
SCHEDULER_SECONDS = 0.001
"""Per task, one after another: a scheduler that takes 1,000 tasks a second."""


def costs(shape, draw):
    blocks = draw.lognormal(0, 0.5, BLOCKS)
    if shape == "heavy end":
        blocks[-BLOCKS // 10 :] *= 9
    elif shape == "heavy start":
        blocks[: BLOCKS // 10] *= 9
    elif shape == "patches":
        blocks *= numpy.repeat(draw.choice([1, 1, 1, 6], BLOCKS // 50), 50)
    return blocks


def simulate(shape, workers, ideal_seconds, seed=0):
    """Time over the ideal, and tasks a second. One worker in twenty is three times as slow."""
    draw = numpy.random.default_rng(seed)
    speeds = numpy.where(numpy.arange(workers) % 20 == 1, 1 / 3, 1.0)
    spent = numpy.concatenate([[0], costs(shape, draw).cumsum()])
    spent *= ideal_seconds * speeds.sum() / spent[-1]
    edges = numpy.arange(BLOCKS + 1, dtype=float) * BLOCK_UNITS
    controller = Controller(BLOCKS * BLOCK_UNITS, 1000, 1 << 28)
    idle, running = list(range(workers)), []
    now = scheduler_free = position = tasks = 0
    while controller.left or running:
        while idle and controller.left:
            worker, size = idle.pop(), controller.next_size(workers)
            controller.handed_out(size)
            before, after = numpy.interp([position, position + size], edges, spent)
            seconds = (after - before) / speeds[worker]
            position, tasks = position + size, tasks + 1
            scheduler_free = max(scheduler_free, now) + SCHEDULER_SECONDS
            heapq.heappush(running, (scheduler_free + LATENCY + seconds, worker, size, seconds))
        now, worker, size, seconds = heapq.heappop(running)
        controller.observe(size, seconds, seconds, 0, workers)
        idle.append(worker)
    return now / ideal_seconds, tasks / now


@pytest.mark.parametrize("shape", ["even", "heavy end", "heavy start", "patches"])
@pytest.mark.parametrize(("workers", "ideal_seconds"), [(2, 60), (32, 120), (1000, 300)])
def test_it_ends_near_the_ideal_time_without_flooding_the_scheduler(shape, workers, ideal_seconds):
    slowdown, rate = simulate(shape, workers, ideal_seconds)
    assert 1 <= slowdown < 1.1
    assert rate < 500


@pytest.mark.parametrize("slots", [1, 4])
def test_a_fixed_cost_above_the_target_does_not_shrink_partitions_to_nothing(slots):
    controller, spent = Controller(10**7, 30_000, 10**9), 0.0
    while controller.left and spent < 1000:
        size = controller.next_size(slots)
        controller.handed_out(size)
        seconds = 1.5 + size * 1e-5
        controller.observe(size, seconds, seconds, 0, slots)
        spent += seconds
    assert not controller.left and spent < 200


def test_partitions_stay_under_the_memory_budget():
    controller = Controller(10**9, 100, memory_budget=10**6)
    for _ in range(30):
        size = controller.next_size(4)
        assert size * 1000 <= 10**6
        controller.observe(size, size * 1e-7, size * 1e-7, size * 1000)
    assert size == 1000


@pytest.mark.parametrize(
    ("total", "cpu_seconds", "slots", "used"),
    [(3000, 1, 4, False), (100_000, 1, 4, True), (100_000, 1, 1, False), (100_000, 4, 4, False)],
)
def test_workers_are_used_only_when_they_repay_their_start(total, cpu_seconds, slots, used):
    controller = Controller(total, 1000, 10**9)
    controller.handed_out(1000)
    controller.observe(1000, 1.0, cpu_seconds, 0)
    assert controller.decision(slots, start_seconds=3).use_workers is used


def units(partition):
    return [(chunk.item, unit) for chunk in partition for unit in range(chunk.start, chunk.stop)]


@given(st.lists(st.tuples(st.integers(1, 50), st.booleans()), min_size=1), st.integers(1, 80))
def test_taking_and_dividing_lose_and_repeat_nothing(items, size):
    work = [Chunk(number, 0, stop, divisible) for number, (stop, divisible) in enumerate(items)]
    waiting, taken = deque(work), []
    while waiting:
        partition = take(waiting, size)
        assert all(chunk.divisible or chunk in work for chunk in partition)
        if units_of(partition) > 1:
            smaller = divide(partition)
            assert len(smaller) > 1 and [u for part in smaller for u in units(part)] == units(
                partition
            )
        taken += units(partition)
    assert taken == units(work)


def test_memory_that_only_the_first_partition_takes_does_not_keep_partitions_small():
    controller, sizes = Controller(10**9, first=32_000, memory_budget=256 << 20), []
    for turn in range(12):
        sizes.append(size := controller.next_size(1))
        controller.handed_out(size)
        controller.observe(size, size / 1e6, size / 1e6, memory=(2 << 30) * (turn == 0))
    assert min(sizes) < sizes[0] / 4 and sizes[-1] > 10 * sizes[0]
