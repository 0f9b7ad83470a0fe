"""What a running Dask task can learn about itself."""

from collections.abc import Callable

from distributed import get_worker


def cancellation() -> Callable[[], bool]:
    """A test of whether the current task is still wanted. Dask never stops a running one."""
    worker = get_worker()
    key = worker.get_current_task()

    def cancelled() -> bool:
        task = worker.state.tasks.get(key)
        closing = worker.status.name in ("closing", "closed", "failed")
        return closing or task is None or task.state == "cancelled"

    return cancelled
