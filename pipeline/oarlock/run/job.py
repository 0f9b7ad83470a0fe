"""A job from its TOML file, from options, or from both, and the note that it has failed."""

import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from oarlock.errors import InputError, OarlockError
from oarlock.spec import Data, File, Job, Tune, as_list, checked
from oarlock.storage.commits import LeaseHeld
from oarlock.storage.location import Location, is_url


def make_job(file: File | None, options: Mapping[str, Any], kind: type[Job] = Job) -> Job:
    """Return the job of a file and some options, which replace the file's keys.

    The keys of `[data]` may stand beside the other options.
    """
    given = {name: value for name, value in options.items() if value is not None}
    if file is None and not ("output" in given and given.keys() & {"train", "data"}):
        raise InputError("Give a job file, or --train and --output. See `oarlock run --help`.")
    table = read_job(file, kind).table() if file is not None else {}
    if "cluster" in given and isinstance(given["cluster"], str):
        given.setdefault("workers", table.get("cluster", {}).get("workers"))
    if given.keys() & {"gpus", "gpu_id"}:
        table.update(gpus=None, gpu_id=None)
    data = given.pop("data", table.get("data", {}))
    data = data.table() if isinstance(data, Data) else data
    if beside := {one.name: given.pop(one.name) for one in fields(Data) if one.name in given}:
        data = {**data, **beside}
    job = job_of({**table, **given, "data": data}, kind=kind)
    overrides = {**table.get("overrides", {}), **(job.overrides or {})}
    return _anchored(replace(job, overrides=overrides), Path.cwd())


def read_job(file: File, kind: type[Job] = Job) -> Job:
    """Return the job of a file. Its table `[tune]` is for `tune` alone."""
    try:
        text = Path(file).read_text(encoding="utf-8-sig")
        table = tomllib.loads(text)
    except FileNotFoundError:
        raise InputError(f"{file} does not exist. Check the path.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{file} is not a TOML job file: {error}.") from None

    def place(key: str) -> str:
        found = key and re.search(rf"(?m)^[ \t]*\[?\"?{re.escape(key)}\"?[ \t]*[=\]]", text)
        return f"{file}, line {text.count(chr(10), 0, found.start()) + 1}" if found else str(file)

    for one in fields(Job):
        if one.metadata.get("per_call") and one.name in table:
            remedy = "Put it under [cluster]" if one.name == "workers" else "Give it as an option"
            raise InputError(f"{place(one.name)}: {one.name} is not a setting here. {remedy}.")
    if not isinstance(own := table.pop("tune", {}), dict):
        raise InputError(f"{place('tune')}: tune is a table. Write it as [tune].")
    tuned = job_of({"name": Path(file).stem, **table, **own}, place, Tune if own else kind)
    return _anchored(
        job_of(tuned.part(kind).table(), kind=kind) if own else tuned, Path(file).absolute().parent
    )


def job_of(
    table: Mapping[str, Any], place: Callable[[str], str] | None = None, kind: type[Job] = Job
) -> Job:
    """Return the job of some keys, after checking them."""
    job = checked(kind, table, place)
    return replace(job, overrides=dotted(job.overrides or {}))


def name_of(job: Job) -> str:
    """Return the job's name, which by default is that of its output folder."""
    return job.name or Location.of(job.output).name


@contextmanager
def noting_failure(job: Job) -> Iterator[None]:
    """Give an error in the block a row in the history of the job's folder, and tell MLflow."""
    try:
        yield
    except Exception as error:
        from oarlock.registry.failures import is_failure, note_failure
        from oarlock.registry.layout import FolderLayout
        from oarlock.registry.tracking import track

        if is_failure(error) and not job.dry_run:
            note_failure(layout := FolderLayout(Location.of(job.output)), error)
            # The run that holds the folder will send it.
            if job.mlflow and not isinstance(error, LeaseHeld):
                with suppress(OSError, OarlockError):
                    track(layout)
        raise


def _anchored(job: Job, folder: Path) -> Job:
    """Return the job with its relative paths starting at a folder."""

    def anchor(path: File) -> str:
        return str(path) if is_url(str(path)) else Location.of(folder / Path(path).expanduser()).url

    named = {"output": job.output, "config": job.config, "code": job.code}
    for name in ("base", "encoder", "vectors", "teacher"):
        if (given := getattr(job, name)) and (folder / Path(given).expanduser()).exists():
            named[name] = given  # Otherwise it names a package, or a model of Hugging Face.
    paths: dict[str, Any] = {name: anchor(path) for name, path in named.items() if path}
    inputs: dict[str, Any] = {r: list(map(anchor, some)) for r, some in job.data.inputs().items()}
    for name in ("unlabelled", "corrections"):
        if (files := getattr(job.data, name)) is not None:
            inputs[name] = list(map(anchor, as_list(files)))
    return replace(job, **paths, data=replace(job.data, **inputs))


def dotted(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return overrides under dotted keys. TOML reads an unquoted `a.b = 5` as a table."""
    flat = {}
    for key, value in table.items():
        if isinstance(value, dict) and "." not in key and not any(k.startswith("@") for k in value):
            flat.update({f"{key}.{inner}": v for inner, v in dotted(value).items()})
        else:
            flat[key] = value
    return flat
