"""From the facts of all workers to each one's faults, with remedies."""

from typing import Any

from oarlock.doctor.facts import NEEDED

LEAST_MEMORY = 1 << 30
"""For each thread. A rank of a small pipeline needs about a third of it."""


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
            f"{threads} worker threads share {worker['cores']} core(s), and ranks would wait for "
            "each other. Start one thread for each core."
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
    if "nccl" in cuda and not cuda["nccl"]:
        found.append(
            "NCCL is missing, so gradients would pass through the host. "
            "Install Oarlock's extra cuda12 or cuda13."
        )
    return found
