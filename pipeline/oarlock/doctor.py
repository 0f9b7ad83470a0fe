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
"""For each thread. A rank of a small pipeline needs about a third of it."""
DEADLINE_SECONDS = 60.0


@dataclass(frozen=True)
class Diagnosis:
    workers: dict[str, dict[str, Any]]
    allreduce: list[dict[str, Any]]
    faults: int


def doctor(options: spec.Doctor) -> Diagnosis:
    here = cuda.probe() if options.cluster.is_local and not options.client else None
    gpus, folders = len(here["devices"]) if here and not here["fault"] else 0, options.folders
    with Cluster(
        options.cluster, Gpus(gpus), options.client, has_dashboard=options.dashboard
    ) as cluster:
        cluster.connect()
        client = cluster.client()
        wait_for_workers(client)
        described = _describe_workers(
            client, [Location.of(folder) for folder in spec.as_list(folders)]
        )
        for address, worker in described.items():
            _print(address, worker)
        usable = all("versions" in worker for worker in described.values())
        timings = [t for gpu in (False, True) if usable and (t := _time_role(client, gpu))]
    faults = sum(len(one["faults"]) for one in [*described.values(), *timings])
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
    everyone, ours = [one for one in answers.values() if isinstance(one, dict)], versions()
    return {
        address: {**answer, "faults": faults_of(answer, everyone, ours)}
        if isinstance(answer, dict)
        else {
            "faults": [f"It cannot run Oarlock ({answer!r}). Install the client's version there."]
        }
        for address, answer in sorted(answers.items())
    }


def _print(address: str, worker: dict[str, Any]) -> None:
    lines = [address]
    if "versions" in worker:
        found, shm = worker["cuda"], worker["shared_memory"]
        lines = [
            f"{address} on {worker['host']}, a {'GPU' if worker['gpus'] else 'CPU'} worker",
            f"{log.plural(worker['threads'], 'thread')}, {log.plural(worker['cores'], 'core')}, "
            f"{worker['memory'] / 1e9:.1f} GB"
            + (f", {shm / 1e9:.2f} GB free in /dev/shm" if shm else ""),
            ", ".join(
                f"{name} {worker['versions'].get(name)}"
                for name in ("python", "oarlock", "spacy", "dask")
            ),
        ]
        if found["fault"]:
            lines += [] if worker["gpus"] else [f"No GPU: {found['fault']}"]
        else:
            devices = ", ".join(
                f"{d['name']} ({d['memory'] / 1e9:.0f} GB)" for d in found["devices"]
            )
            lines.append(
                f"{devices}; CUDA driver {found['driver']}, CuPy {found['cupy']}, "
                f"NCCL {found.get('nccl') or 'absent'}, PyTorch {found.get('torch', 'absent')}"
            )
        lines += [
            f"Writes to {place}" for place, trouble in worker["storage"].items() if not trouble
        ]
    log.info("\n  ".join([*lines, *(f"Fault: {fault}" for fault in worker["faults"])]))


def _time_role(client: Client, gpu: bool) -> dict[str, Any] | None:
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
    found = {"python": ".".join(platform.python_version_tuple()[:2])}
    for name in (*NEEDED, *OPTIONAL):
        with suppress(PackageNotFoundError):
            # PyTorch's builds for CPUs and for CUDA differ only after the plus.
            found[name] = version(name).partition("+")[0]
    return found


def facts(markers: list[str]) -> dict[str, Any]:
    """`markers` are files that the client has just written."""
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
    """What is wrong, if anything."""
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
    theirs, found = worker["versions"], []
    for name, wanted in ours.items():
        if theirs.get(name, None if name in NEEDED else wanted) != wanted:
            found.append(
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
        found.append(
            f"{threads} worker threads share {log.plural(worker['cores'], 'core')}, and ranks "
            "would wait for each other. Start one thread for each core."
        )
    if worker["memory"] < LEAST_MEMORY * worker["threads"]:
        found.append("It has under 1 GB for each thread. Give it more memory, or fewer threads.")
    for place, trouble in worker["storage"].items():
        if trouble:
            found.append(
                f"{place} {trouble}. Mount it under the same path with the right to write, "
                "or use an object store and give the worker its credentials."
            )
    return found + _gpu_faults(worker)


def _gpu_faults(worker: dict[str, Any]) -> list[str]:
    cuda = worker["cuda"]
    if not worker["gpus"]:
        return []
    if cuda["fault"]:
        return [f"It carries the GPU resource, but has no usable GPU. {cuda['fault']}"]
    found = []
    if worker["gpus"] > len(cuda["devices"]):
        found.append(
            f"It offers {worker['gpus']} GPUs and sees {len(cuda['devices'])}. "
            "Start it with `oarlock worker ADDRESS --gpu`."
        )
    if fault := cuda.get("torch fault"):
        found.append(f"Transformers cannot run here. {fault}")
    if "nccl" in cuda and not cuda["nccl"]:
        found.append(
            "NCCL is missing, so gradients would pass through the host. "
            "Install Oarlock's extra cuda12 or cuda13."
        )
    return found


def main(parent: Parent) -> None:
    """Of a rank that times real allreduces."""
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
    """The median. Raises if a sum is wrong."""
    reducer, times = collective.reducer(size // 4, collective.size), []
    for _ in range(turns):
        reducer.rows[collective.rank].fill(collective.rank + 1)
        collective.barrier()
        began = time.perf_counter()
        total = reducer.allreduce()
        times.append(time.perf_counter() - began)
        if not (total == collective.size * (collective.size + 1) / 2).all():
            raise OarlockError(f"An allreduce over {collective.name} gave a wrong sum.")
    return statistics.median(times)
