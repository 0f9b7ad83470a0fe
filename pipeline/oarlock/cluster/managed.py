"""A cluster that exists for one job, and holds only the workers that the stage at hand needs."""

import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from distributed import Client, Security

from oarlock import progress
from oarlock.cluster import kinds, roles
from oarlock.cluster.pool import Pool
from oarlock.cluster.tls import make_keys
from oarlock.errors import ClusterError, InputError, OarlockError, describe

STRAGGLER_SECONDS = 30.0
"""After the first worker, the rest are awaited this long. They can still join later."""
REPLACE_SECONDS = 10.0


@contextmanager
def managed_pool(
    request: kinds.Request, workers: int | None, gpus: roles.Gpus, wait: float, shared: Path
) -> Iterator[Pool]:
    """`shared` is a folder that the workers see, in which the cluster's key lies while it runs."""
    with ExitStack() as stack:

        def keys() -> Security:
            shared.mkdir(parents=True, exist_ok=True)
            folder = tempfile.TemporaryDirectory(prefix=".oarlock-tls-", dir=shared)
            return make_keys(Path(stack.enter_context(folder)))

        with progress.phase(f"Starting a {request.kind} cluster"), _blamed_on(request):
            cluster, scale = kinds.start(request, keys)
            stack.callback(_close, cluster)
            client = stack.enter_context(Client(cluster, set_as_default=False))
        staff = _Staff(client, request, scale, workers, gpus.count, wait)
        stack.callback(staff.stop)
        yield stack.enter_context(Pool(client, workers, gpus, staff.get))


def _close(cluster: object) -> None:
    with progress.phase("Giving the cluster's workers back"), suppress(Exception):
        cluster.close()  # type: ignore[attr-defined]


@contextmanager
def _blamed_on(request: kinds.Request) -> Iterator[None]:
    try:
        yield
    except OarlockError:
        raise
    except Exception as error:
        lines = [line for line in describe(error).splitlines() if line.strip()]
        # The lines between quote the options, in which a user may have put a secret.
        cause = (
            lines[0]
            if isinstance(error, ValueError)
            else " ".join(dict.fromkeys(lines[:1] + lines[-2:]))
        )
        message = f"The {request.kind} cluster could not be started or scaled: {cause}"
        if isinstance(error, ConnectionError | TimeoutError):
            raise ClusterError(message) from None
        raise InputError(f"{message}\nCheck [cluster.options] and [cluster.gpu_options].") from None


class _Staff:
    def __init__(
        self,
        client: Client,
        request: kinds.Request,
        scale: kinds.Scale,
        cpus: int | None,
        gpus: int,
        wait: float,
    ) -> None:
        self._client = client
        self._request = request
        self._scale = scale
        self._cpus = cpus
        self._gpus = gpus
        self._wait = wait
        self._gpu: bool | None = None
        self._scaling = threading.Lock()
        self._over = threading.Event()
        threading.Thread(target=self._replace_lost, daemon=True).start()

    def get(self, gpu: bool) -> None:
        """Once GPUs are held, their workers also do the little CPU work that is left."""
        gpu = gpu or bool(self._gpu)
        if gpu == self._gpu and roles.slots(self._client, gpu):
            return
        self._gpu = gpu
        wanted = self._gpus if gpu else self._cpus
        name = (
            f"Waiting up to {progress.duration(self._wait)} for {'GPU' if gpu else 'CPU'} workers"
        )
        with progress.phase(name, wanted, "workers") as shown:
            with _blamed_on(self._request):
                self._apply()
            deadline = self._wait
            while shown.elapsed < deadline:
                shown.done = sum(roles.slots(self._client, gpu).values())
                if shown.done >= (wanted or 1):
                    break
                if shown.done:
                    deadline = min(deadline, shown.elapsed + STRAGGLER_SECONDS)
                time.sleep(0.25)
            if not shown.done:
                raise ClusterError(
                    f"No worker of the {self._request.kind} cluster has joined. Look at the queue "
                    "and at the workers' own logs, or raise cluster.wait."
                )

    def stop(self) -> None:
        with self._scaling:
            self._over.set()

    def _apply(self) -> None:
        with self._scaling:
            if self._gpu is not None and not self._over.is_set():
                self._scale(*((0, self._gpus) if self._gpu else (self._cpus, 0)))

    def _replace_lost(self) -> None:
        """Such as jobs that have reached their time limit."""
        while not self._over.wait(REPLACE_SECONDS):
            with suppress(Exception):
                self._apply()
