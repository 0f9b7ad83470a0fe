from oarlock.runtime.stalls import Stalls


def status(ticks, waiting_for=()):
    stack = ["model.py, line 3, in forward"]
    return {
        "name": "training",
        "manner": "works",
        "ticks": ticks,
        "step": ticks,
        "waiting_for": waiting_for,
        "stack": stack,
    }


def test_the_rank_that_others_wait_for_is_the_one_reported():
    stalls = Stalls(["tcp://a", "tcp://b"], timeout=100, now=0)
    for now in range(102):
        stalls.hear(0, status(1, waiting_for=[1]), now)
        stalls.hear(1, status(1), now)
    (warning,) = stalls.warnings(101)
    assert all(
        part in warning for part in ("Rank 1", "tcp://b", "training at step 1", "in forward")
    )
    assert stalls.overdue(101).rank == 1
    assert stalls.warnings(101) == []


def test_a_rank_that_fell_silent_while_waiting_is_reported():
    stalls = Stalls(["tcp://a", "tcp://b"], timeout=100, now=0)
    stalls.hear(0, status(1, waiting_for=[1]), 0)
    for now in range(102):
        stalls.hear(1, status(2, waiting_for=[0]), now)
    assert stalls.overdue(101).rank == 0


def test_ranks_that_all_wait_for_each_other_are_not_left_to_it():
    stalls = Stalls(["tcp://a", "tcp://b"], timeout=100, now=0)
    for now in range(102):
        stalls.hear(0, status(1, waiting_for=[1]), now)
        stalls.hear(1, status(1, waiting_for=[0]), now)
    assert stalls.overdue(101) is not None


def test_steps_that_grow_slower_than_the_timeout_are_not_taken_for_a_stall():
    stalls, now = Stalls(["tcp://a"], timeout=100, now=0), 0
    for ticks, seconds in enumerate([40, 90, 300, 700]):
        for _ in range(seconds):
            stalls.hear(0, status(ticks), now)
            stalls.warnings(now)
            assert stalls.overdue(now) is None
            now += 1


def test_compiling_the_kernels_is_no_stall_and_does_not_excuse_a_later_one():
    stalls = Stalls(["tcp://a"], timeout=10, now=0)
    for now in range(60):
        stalls.hear(0, {**status(1), "manner": "loads"}, now)
        assert stalls.overdue(now) is None
    stalls.hear(0, status(2), 60)
    assert stalls.overdue(71) is not None
