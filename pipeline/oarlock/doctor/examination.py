"""Asks every worker, times the collectives, and prints what was found."""

import os
import pickle
from contextlib import ExitStack
from typing import Any

from distributed import Client

from oarlock import progress
from oarlock.cluster import cuda, roles
from oarlock.cluster.pool import Pool
from oarlock.cluster.remote import wait_for_workers
from oarlock.doctor.facts import versions
from oarlock.doctor.faults import faults_of
from oarlock.doctor.timing import DEADLINE_SECONDS, Trial
from oarlock.errors import InputError, OarlockError
from oarlock.ranks.gang import Gang
from oarlock.ranks.group import Group
from oarlock.ranks.supervisor import Program
from oarlock.storage.location import Location, unique_name

SIZES = (4_000, 6_000_000, 50_000_000)
MOST_RANKS = 16


def doctor(folders: list[str], workers: int | None, client: Client | None) -> dict[str, Any]:
    """`folders` must be writable from every worker."""
    here = None if client else cuda.probe()
    gpus = len(here["devices"]) if here and not here["fault"] else 0
    with Pool(client, workers, roles.Gpus(gpus)) as pool:
        client = pool.client()
        wait_for_workers(client)
        described = _describe_workers(client, [Location.of(folder) for folder in folders])
        for address, worker in described.items():
            _print(address, worker)
        usable = all("versions" in worker for worker in described.values())
        timings = [t for gpu in (False, True) if usable and (t := _time_role(client, gpu))]
    faults = sum(len(one["faults"]) for one in [*described.values(), *timings])
    progress.say(f"{faults} fault(s) found." if faults else "No fault found.")
    return {"workers": described, "allreduce": timings, "faults": faults}


def _describe_workers(client: Client, folders: list[Location]) -> dict[str, dict[str, Any]]:
    # Nested, so that it travels by value to a worker that cannot import this module.
    async def ask(markers: list[str], dask_worker: Any) -> dict[str, Any]:
        import asyncio

        from oarlock.doctor.facts import facts

        gpus = int(dask_worker.state.total_resources.get("GPU", 0))
        found = await asyncio.to_thread(facts, markers)
        return {**found, "threads": dask_worker.state.nthreads, "gpus": gpus}

    with progress.phase("Asking the workers"), ExitStack() as stack:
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
            f"{worker['threads']} thread(s), {worker['cores']} core(s), "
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
                f"NCCL {found.get('nccl') or 'absent'}"
            )
        lines += [
            f"Writes to {place}" for place, trouble in worker["storage"].items() if not trouble
        ]
    progress.say("\n  ".join([*lines, *(f"Fault: {fault}" for fault in worker["faults"])]))


def _time_role(client: Client, gpu: bool) -> dict[str, Any] | None:
    role = "GPU" if gpu else "CPU"
    if sum(roles.slots(client, gpu).values()) < 2:
        return None
    with Gang(client, MOST_RANKS, gpu) as gang, progress.phase(f"Timing {role} allreduces"):
        gang.grow()
        if (ranks := len(gang.workers)) < 2:
            progress.say(f"A training holds the {role} workers, so no allreduce was timed.")
            return None
        program = Program(
            "oarlock.doctor.timing", pickle.dumps(Trial(ranks, SIZES, os.urandom(32))), gpu
        )
        try:
            with Group(client, program, gang.workers, DEADLINE_SECONDS) as group:
                for _ in group.events(ranks):
                    pass
        except OarlockError as error:
            fault = f"{role} ranks cannot sum: {error} Open all TCP ports between the workers."
            progress.say(f"Fault: {fault}")
            return {"role": role, "ranks": ranks, "faults": [fault]}
    name, seconds = (
        group.done[0]["collective"],
        dict(zip(SIZES, group.done[0]["seconds"], strict=True)),
    )
    listed = ", ".join(
        f"{size / 1e6:g} MB in {1000 * time:.2f} ms" for size, time in seconds.items()
    )
    progress.say(f"Allreduce between {ranks} {role} ranks over {name}: {listed}")
    return {"role": role, "ranks": ranks, "collective": name, "seconds": seconds, "faults": []}
