import gc

from distributed import Lock

from oarlock.runtime.reservation import Reservation, _Lease
from support.commands import wait_until


def renewing():
    locks = [one for one in gc.get_objects() if issubclass(type(one), Lock)]
    return sum(lock.refresh_callback.is_running() for lock in locks)


def test_only_leases_that_are_held_are_renewed(client):
    with Reservation(client, 3, gpu=False) as first, Reservation(client, 3, gpu=False) as second:
        assert first.grow() and not second.grow()
        wait_until(lambda: renewing() == 3, 10)
    wait_until(lambda: renewing() == 0, 10)


def test_dask_still_renews_through_the_method_that_a_lease_quietens(client):
    lease = _Lease("quiet", scheduler_rpc=client.scheduler, loop=client.loop)
    lease.abandon()
    assert lease.refresh_callback.callback.__func__ is _Lease._refresh_leases
