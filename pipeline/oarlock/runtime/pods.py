"""The pods of a Kubernetes cluster, as the resources that the Dask operator is sent."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import dask
import yaml
from dask.utils import parse_bytes
from dask_kubernetes.config import defaults
from dask_kubernetes.operator import make_cluster_spec, make_worker_spec

from oarlock.errors import InputError, describe
from oarlock.runtime.workers import offering_a_gpu
from oarlock.storage.location import unique_name

Resource = dict[str, Any]
"""A Kubernetes object or a part of one, as its YAML would be read."""

_WORKER_COMMAND = ["dask", "worker", "--nthreads", "1", "--memory-limit", "0"]
_FORMER_COMMANDS = {"dask-scheduler": ["dask", "scheduler"], "dask-worker": ["dask", "worker"]}
"""dask-kubernetes and its examples still name these, which Dask no longer installs."""
_SITE_KEYS = {
    "image": "image",
    "env": "env",
    "resources": "resources",
    "worker_command": "worker-command",
    "scheduler_service_type": "scheduler-service-type",
    "idle_timeout": "idle-timeout",
    "jupyter": "scheduler-jupyter",
}
"""The arguments that shape the pods, each with its key in Dask's configuration."""
_GPU_OPTIONS = ("image", "env", "resources", "worker_command", "custom_cluster_spec", "custom_spec")


def cluster_resource(options: dict[str, Any]) -> Resource:
    """Return the DaskCluster, without workers, that the options and the site's settings give."""
    if custom := options.get("custom_cluster_spec") or _of_site("custom-cluster-spec"):
        resource = _read_cluster(custom)
        _change_cluster(resource["spec"], options)
    else:
        resource = _generate_cluster(options)
    for role in ("scheduler", "worker"):
        _rename_commands(resource["spec"][role])
    resource["spec"]["worker"]["replicas"] = 0
    return resource


def gpu_group(cluster: Resource, gpu_options: dict[str, Any]) -> Resource:
    """Return the spec of the GPU workers: the cluster's own workers, with a GPU and the changes."""
    if unknown := sorted(gpu_options.keys() - _GPU_OPTIONS):
        raise InputError(
            f"cluster.gpu_options cannot set {', '.join(unknown)} on Kubernetes. "
            f"Give only these: {', '.join(_GPU_OPTIONS)}."
        )
    if custom := gpu_options.get("custom_cluster_spec"):
        cluster = _read_cluster(custom)
    group = deepcopy(gpu_options.get("custom_spec") or cluster["spec"]["worker"])
    # The operator passes these on to its default group only.
    for kind in ("labels", "annotations"):
        if common := cluster["metadata"].get(kind):
            metadata = group.setdefault("metadata", {})
            metadata[kind] = {**common, **metadata.get(kind, {})}
    _change(group, "worker", gpu_options)
    _rename_commands(group)
    container = _container(group, "worker")
    container["resources"] = _with_a_gpu(container.get("resources") or {})
    command = container.get("command") or []
    words = offering_a_gpu([*command, *(container.get("args") or [])])
    if command:
        container["command"] = words[: len(command)]
    container["args"] = words[len(command) :]
    return group


def _of_site(key: str) -> Any:
    """Return a setting that the site has changed, or None. The default image has no Oarlock."""
    value = dask.config.get(f"kubernetes.{key}", None)
    return None if value == defaults["kubernetes"].get(key) else value


def _generate_cluster(options: dict[str, Any]) -> Resource:
    arguments: dict[str, Any] = {"worker_command": _WORKER_COMMAND}
    for name, key in _SITE_KEYS.items():
        if (value := options.get(name, _of_site(key))) is not None:
            arguments[name] = deepcopy(value)
    if "image" not in arguments:
        raise InputError("cluster.options.image is missing. Build one from deploy/Dockerfile.")
    return make_cluster_spec(options.get("name") or f"oarlock-{unique_name()[:8]}", **arguments)


def _read_cluster(given: str | Resource) -> Resource:
    try:
        resource: Any = deepcopy(given)
        if isinstance(given, str):
            resource = yaml.safe_load(Path(given).read_bytes())
        for role in ("scheduler", "worker"):
            _container(resource["spec"][role], role)
        if "name" not in resource["metadata"]:
            raise KeyError("name")
    except (OSError, yaml.YAMLError, LookupError, TypeError) as error:
        raise InputError(
            f"custom_cluster_spec cannot be used ({describe(error).splitlines()[0]}). Give a "
            "DaskCluster with a name, a scheduler and a worker, as a table or a YAML file."
        ) from None
    return resource


def _container(part: Resource, role: str) -> Resource:
    """Return the container that runs Dask: the one named for its role, or else the first."""
    containers = part["spec"]["containers"]
    return next((one for one in containers if one.get("name") == role), containers[0])


def _rename_commands(part: Resource) -> None:
    for container in part["spec"]["containers"]:
        for words in (container.get("command"), container.get("args")):
            if words and words[0] in _FORMER_COMMANDS:
                words[:1] = _FORMER_COMMANDS[words[0]]


def _change_cluster(spec: Resource, options: dict[str, Any]) -> None:
    """Apply options to a custom DaskCluster, beside which dask-kubernetes would ignore them."""
    for role in ("scheduler", "worker"):
        _change(spec[role], role, options)
    if "idle_timeout" in options:
        spec["idleTimeout"] = options["idle_timeout"]
    if "scheduler_service_type" in options:
        spec["scheduler"].setdefault("service", {})["type"] = options["scheduler_service_type"]


def _change(part: Resource, role: str, options: dict[str, Any]) -> None:
    """Apply options to a role's container. Variables and resources that they do not name stay."""
    container = _container(part, role)
    arguments = {name: options[name] for name in ("env", "worker_command") if name in options}
    generated = _container(make_worker_spec(**deepcopy(arguments)), "worker")
    if "image" in options:
        container["image"] = options["image"]
    if "env" in options:
        variables = [*(container.get("env") or []), *generated["env"]]
        container["env"] = list({one["name"]: one for one in variables}.values())
    if "resources" in options:
        container["resources"] = _merged(container.get("resources") or {}, options["resources"])
    if "worker_command" in options and role == "worker":
        container.pop("command", None)
        container["args"] = generated["args"]


def _merged(earlier: Resource, changes: Resource) -> Resource:
    """Return resources with the changes. An earlier amount gives way if it would be refused."""
    if unknown := sorted(changes.keys() - {"requests", "limits"}):
        raise InputError(
            f"A pod's resources have no {unknown[0]}. Write them as in "
            'resources = { requests = { memory = "8Gi" }, limits = { memory = "16Gi" } }.'
        )
    requests = {**earlier.get("requests", {}), **changes.get("requests", {})}
    limits = {**earlier.get("limits", {}), **changes.get("limits", {})}
    for name in requests.keys() & limits.keys():
        if _amount(requests[name]) <= _amount(limits[name]):
            continue
        if name not in changes.get("limits", {}):
            limits[name] = requests[name]
        elif name not in changes.get("requests", {}):
            requests[name] = limits[name]
        else:
            raise InputError(f"A pod's request for {name} is above its limit. Raise the limit.")
    merged = {**earlier, "requests": requests, "limits": limits}
    return {section: amounts for section, amounts in merged.items() if amounts}


def _with_a_gpu(resources: Resource) -> Resource:
    """Return resources with a limit on a GPU, which is how Kubernetes is asked for one."""
    named = {**resources.get("requests", {}), **resources.get("limits", {})}
    gpus = {name: amount for name, amount in named.items() if _is_gpu(name) and _amount(amount)}
    gpus = gpus or {"nvidia.com/gpu": "1"}
    # A request for a device is either left out or equal to the limit.
    requests = {name: gpus[name] for name in gpus.keys() & resources.get("requests", {}).keys()}
    return _merged(resources, {"requests": requests, "limits": gpus})


def _is_gpu(name: str) -> bool:
    return "gpu" in name or name.startswith("nvidia.com/mig-")


def _amount(quantity: str | float) -> float:
    """Return the number that a quantity such as `0.5`, `500m` or `2Gi` stands for."""
    text = str(quantity)
    if text.endswith("m"):
        return float(text.removesuffix("m")) / 1000
    return float(text) if text[-1:].isdigit() else parse_bytes(text)
