"""`oarlock doctor`: whether the workers are fit for a job, and the remedy where they are not."""

import os
import pickle
import platform
import shutil
import socket
import statistics
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from distributed import Client
from distributed.system import memory_limit

from oarlock import log, spec
from oarlock.collective.interface import Collective
from oarlock.errors import InputError, OarlockError, describe
from oarlock.model.device import Device
from oarlock.runtime import cuda
from oarlock.runtime.child import Parent, usable_cores
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.group import Program
from oarlock.runtime.rank import PEERS, SupervisedRank
from oarlock.runtime.reservation import Reservation
from oarlock.runtime.workers import Gpus, slots_of, wait_for_workers
from oarlock.storage.location import Location, unique_name

SIZES = (4_000, 6_000_000, 50_000_000)
MOST_RANKS = 16
NEEDED = ("oarlock", "spacy", "thinc", "numpy", "pyarrow", "dask", "distributed", "cloudpickle")
OPTIONAL = ("torch", "transformers", "spacy-transformers", "s3fs")
LEAST_MEMORY = 1 << 30
"""The memory that each thread should have. A rank of a small pipeline needs about a third."""
DEADLINE_SECONDS = 60.0


@dataclass(frozen=True)
class Diagnosis:
    """Each worker's facts and faults, the timed allreduces, and the number of faults."""

    workers: dict[str, dict[str, Any]]
    allreduce: list[dict[str, Any]]
    faults: int


def doctor(options: spec.Doctor) -> Diagnosis:
    """Check every worker and time allreduces between them, as `oarlock doctor` does."""
    here = cuda.probe() if options.cluster.is_local and not options.client else None
    gpus = len(here["devices"]) if here and not here["fault"] else 0
    with Cluster(
        options.cluster, Gpus(gpus), options.client, has_dashboard=options.dashboard
    ) as cluster:
        cluster.connect()
        client = cluster.client()
        wait_for_workers(client)
        folders = [Location.of(folder) for folder in spec.as_list(options.folders)]
        described = _describe_workers(client, folders)
        for address, worker in described.items():
            _print(address, worker)
        timings = []
        if all("versions" in worker for worker in described.values()):
            for gpu in (False, True):
                if timing := _time_role(client, gpu):
                    timings.append(timing)
    faults = sum(len(checked["faults"]) for checked in [*described.values(), *timings])
    log.info(f"{log.plural(faults, 'fault')} found." if faults else "No fault found.")
    return Diagnosis(described, timings, faults)


def _describe_workers(client: Client, folders: list[Location]) -> dict[str, dict[str, Any]]:
    # Nested, so that it travels by value to a worker that cannot import this module.
    async def ask(markers: list[str], dask_worker: Any) -> dict[str, Any]:
        import asyncio

        gpus = int(dask_worker.state.total_resources.get("GPU", 0))
        found = await asyncio.to_thread(facts, markers)
        return {**found, "threads": dask_worker.state.nthreads, "gpus": gpus}

    with log.phase("Asking the workers"), ExitStack() as stack:
        markers = [folder / f".oarlock-{unique_name()}" for folder in folders]
        for marker in markers:
            if marker.is_local and not marker.parent.path.is_dir():
                raise InputError(f"{marker.parent} is not a folder. Check the path.")
            marker.write(b"")
            stack.callback(marker.remove)
        answers = client.run(ask, [marker.url for marker in markers], on_error="return")
    everyone = [answer for answer in answers.values() if isinstance(answer, dict)]
    ours = versions()
    described = {}
    for address, answer in sorted(answers.items()):
        if isinstance(answer, dict):
            described[address] = {**answer, "faults": faults_of(answer, everyone, ours)}
        else:
            fault = f"It cannot run Oarlock ({answer!r}). Install the client's version there."
            described[address] = {"faults": [fault]}
    return described


def _print(address: str, worker: dict[str, Any]) -> None:
    lines = [address]
    if "versions" in worker:
        gpu = worker["cuda"]
        resources = (
            f"{log.plural(worker['threads'], 'thread')}, {log.plural(worker['cores'], 'core')}, "
            f"{worker['memory'] / 1e9:.1f} GB"
        )
        if shared_memory := worker["shared_memory"]:
            resources += f", {shared_memory / 1e9:.2f} GB free in /dev/shm"
        packages = ("python", "oarlock", "spacy", "dask")
        lines = [
            f"{address} on {worker['host']}, a {'GPU' if worker['gpus'] else 'CPU'} worker",
            resources,
            ", ".join(f"{name} {worker['versions'].get(name)}" for name in packages),
        ]
        if not gpu["fault"]:
            devices = ", ".join(
                f"{device['name']} ({device['memory'] / 1e9:.0f} GB)" for device in gpu["devices"]
            )
            lines.append(
                f"{devices}; CUDA driver {gpu['driver']}, CuPy {gpu['cupy']}, "
                f"NCCL {gpu.get('nccl') or 'absent'}, PyTorch {gpu.get('torch', 'absent')}"
            )
        elif not worker["gpus"]:
            lines.append(f"No GPU: {gpu['fault']}")
        lines += [
            f"Writes to {place}" for place, trouble in worker["storage"].items() if not trouble
        ]
    log.info("\n  ".join([*lines, *(f"Fault: {fault}" for fault in worker["faults"])]))


def _time_role(client: Client, gpu: bool) -> dict[str, Any] | None:
    """Time allreduces between the CPU or the GPU workers, if two or more of them are free."""
    role = "GPU" if gpu else "CPU"
    if sum(slots_of(client, gpu).values()) < 2:
        return None
    with (
        Reservation(client, MOST_RANKS, gpu) as reservation,
        log.phase(f"Timing {role} allreduces"),
    ):
        reservation.grow()
        if (ranks := len(reservation.workers)) < 2:
            log.info(f"A training holds the {role} workers, so no allreduce was timed.")
            return None
        work = pickle.dumps((ranks, os.urandom(32)))
        program = Program("oarlock.doctor", work, gpu, stage="doctor")
        try:
            with reservation.start(program, DEADLINE_SECONDS) as group:
                for _ in group.events(ranks):
                    pass
        except OarlockError as error:
            fault = f"{role} ranks cannot sum: {error} Open all TCP ports between the workers."
            log.info(f"Fault: {fault}")
            return {"role": role, "ranks": ranks, "faults": [fault]}
    name = group.done[0]["collective"]
    seconds = dict(zip(SIZES, group.done[0]["seconds"], strict=True))
    listed = ", ".join(
        f"{size / 1e6:g} MB in {1000 * time:.2f} ms" for size, time in seconds.items()
    )
    log.info(f"Allreduce between {ranks} {role} ranks over {name}: {listed}")
    return {"role": role, "ranks": ranks, "collective": name, "seconds": seconds, "faults": []}


def versions() -> dict[str, str]:
    """Return the versions of Python and of the installed packages that workers must match."""
    installed = {"python": ".".join(platform.python_version_tuple()[:2])}
    for name in (*NEEDED, *OPTIONAL):
        with suppress(PackageNotFoundError):
            # PyTorch's builds for CPUs and for CUDA differ only after the plus.
            installed[name] = version(name).partition("+")[0]
    return installed


def facts(markers: list[str]) -> dict[str, Any]:
    """Describe this machine, and try the folders where the client has just written `markers`."""
    has_affinity = hasattr(os, "sched_getaffinity")
    return {
        "host": socket.gethostname(),
        "versions": versions(),
        "cores": usable_cores(),
        "affinity": sorted(os.sched_getaffinity(0)) if has_affinity else [],
        "memory": memory_limit(),
        "shared_memory": shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None,
        "cuda": cuda.probe(with_torch=True),
        "storage": {str(Location(url).parent): _access(Location(url)) for url in markers},
    }


def _access(marker: Location) -> str | None:
    """Return what is wrong with this worker's access to a marker's folder, if anything."""
    try:
        if not marker.exists():
            return "is not the client's"
        own = marker.parent / f".oarlock-{unique_name()}"
        own.write(b"")
        own.remove()
    except (OSError, OarlockError) as error:
        return f"cannot be written ({describe(error)})"
    return None


def faults_of(
    worker: dict[str, Any], everyone: list[dict[str, Any]], ours: dict[str, str]
) -> list[str]:
    """Return a worker's faults with their remedies.

    `worker` holds its facts, and `everyone` those of all workers. `ours` are the client's versions.
    """
    theirs = worker["versions"]
    faults = []
    for name, wanted in ours.items():
        is_compared = name in NEEDED or name in theirs
        if is_compared and theirs.get(name) != wanted:
            faults.append(
                f"{name} is {theirs.get(name, 'missing')} here and {wanted} on the client. "
                "Install the same version on both."
            )
    threads = sum(
        other["threads"]
        for other in everyone
        if (other["host"], other["affinity"], other["gpus"] > 0)
        == (worker["host"], worker["affinity"], worker["gpus"] > 0)
    )
    if threads > worker["cores"]:
        faults.append(
            f"{threads} worker threads share {log.plural(worker['cores'], 'core')}, and ranks "
            "would wait for each other. Start one thread for each core."
        )
    if worker["memory"] < LEAST_MEMORY * worker["threads"]:
        faults.append("It has under 1 GB for each thread. Give it more memory, or fewer threads.")
    for place, trouble in worker["storage"].items():
        if trouble:
            faults.append(
                f"{place} {trouble}. Mount it under the same path with the right to write, "
                "or use an object store and give the worker its credentials."
            )
    return faults + _gpu_faults(worker)


def _gpu_faults(worker: dict[str, Any]) -> list[str]:
    cuda = worker["cuda"]
    if not worker["gpus"]:
        return []
    if cuda["fault"]:
        return [f"It carries the GPU resource, but has no usable GPU. {cuda['fault']}"]
    faults = []
    if worker["gpus"] > len(cuda["devices"]):
        faults.append(
            f"It offers {worker['gpus']} GPUs and sees {len(cuda['devices'])}. "
            "Start it with `oarlock worker ADDRESS --gpu`."
        )
    if fault := cuda.get("torch fault"):
        faults.append(f"Transformers cannot run here. {fault}")
    if "nccl" in cuda and not cuda["nccl"]:
        faults.append(
            "NCCL is missing, so gradients would pass through the host. "
            "Install Oarlock's extra cuda12 or cuda13."
        )
    return faults


def main(parent: Parent) -> None:
    """Run a rank that times real allreduces, in this process."""
    rank = SupervisedRank(parent)

    def run(work: tuple[int, bytes]) -> dict[str, Any]:
        ranks, secret = work
        connections = rank.join(PEERS, range(ranks), 0, secret, DEADLINE_SECONDS)
        collective = Device.current().collective(connections)
        with rank.activity.doing("timing allreduces"):
            seconds = [allreduce_seconds(collective, size, turns=7) for size in SIZES]
        collective.barrier()
        return {"collective": collective.name, "seconds": seconds}

    rank.run(run)


def allreduce_seconds(collective: Collective, size: int, turns: int) -> float:
    """Return the median time of an allreduce of `size` bytes. Raise if a sum is wrong."""
    reducer = collective.reducer(size // 4, collective.size)
    times = []
    for _ in range(turns):
        reducer.rows[collective.rank].fill(collective.rank + 1)
        collective.barrier()
        began = time.perf_counter()
        total = reducer.allreduce()
        times.append(time.perf_counter() - began)
        if not (total == collective.size * (collective.size + 1) / 2).all():
            raise OarlockError(f"An allreduce over {collective.name} gave a wrong sum.")
    return statistics.median(times)
