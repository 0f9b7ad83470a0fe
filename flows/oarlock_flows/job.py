"""A job: everything that `oarlock run` can do, from a TOML file or from options."""

import re
import tomllib
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from oarlock.api import CHECKPOINT_SECONDS, KEPT_TRAININGS, STALL_SECONDS
from oarlock.errors import InputError
from oarlock.storage.location import Location, is_url
from oarlock_flows.sections import Cluster, Data, Gate, Section, refuse_credentials

RETRIES = 2


class Job(Section):
    name: str | None = Field(default=None, pattern=r"^[^/%&<>]+$")
    output: str
    data: Data
    config: str | None = None
    base: str | None = None
    code: str | None = None
    ranks: int | None = Field(default=None, ge=1)
    gpus: int | None = Field(default=None, ge=0)
    gpu_id: int | None = None
    batch_scale: float = Field(default=1, gt=0)
    overrides: dict[str, Any] = Field(default={})
    gate: Gate | None = None
    cluster: Cluster = Cluster()
    max_time: float | None = Field(default=None, gt=0)
    checkpoint_every: float = Field(default=CHECKPOINT_SECONDS, gt=0)
    stall_timeout: float = Field(default=STALL_SECONDS, gt=0)
    keep: int = Field(default=KEPT_TRAININGS, ge=1)
    retries: int = Field(default=RETRIES, ge=0)

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.config and self.base:
            raise ValueError("give a config or a base, not both")
        if self.base and is_url(self.base):
            raise ValueError("base must be a local folder or an installed package")
        self.overrides = _dotted(self.overrides)
        refuse_credentials(self.model_dump())
        return self

    def anchored(self, folder: Path) -> "Job":
        """The job with its relative paths starting at a folder."""

        def anchor(path: str) -> str:
            return path if is_url(path) else Location.of(folder / Path(path).expanduser()).url

        paths = {
            name: anchor(path)
            for name in ("output", "config", "code")
            if (path := getattr(self, name))
        }
        if self.base and (folder / self.base).exists():  # Otherwise it names a package.
            paths["base"] = anchor(self.base)
        inputs = {role: list(map(anchor, given)) for role, given in self.data.inputs().items()}
        return self.model_copy(update={**paths, "data": self.data.model_copy(update=inputs)})


def _dotted(table: dict[str, Any]) -> dict[str, Any]:
    """TOML reads `training.max_steps = 5` without quotes as a table. It means the same."""
    flat = {}
    for key, value in table.items():
        if isinstance(value, dict) and "." not in key and not any(k.startswith("@") for k in value):
            flat.update({f"{key}.{inner}": v for inner, v in _dotted(value).items()})
        else:
            flat[key] = value
    return flat


def read_job(file: str) -> Job:
    try:
        text = Path(file).read_text(encoding="utf-8-sig")
        table = tomllib.loads(text)
    except FileNotFoundError:
        raise InputError(f"{file} does not exist. Check the path.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{file} is not a TOML job file: {error}.") from None
    job = make_job({"name": Path(file).stem, **table}, file, text)
    return job.anchored(Path(file).absolute().parent)


def make_job(table: dict[str, Any], source: str, text: str = "") -> Job:
    try:
        return Job(**table)
    except ValidationError as error:
        # A misspelt key also makes its right spelling missing, and is the better clue.
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    keys = [str(key) for key in fault["loc"][:2]]
    sections: dict[str, type[BaseModel]] = {"data": Data, "cluster": Cluster, "gate": Gate}
    section = sections.get(keys[0], Job) if len(keys) > 1 else Job
    name = ".".join(keys)
    if fault["type"] == "extra_forbidden":
        cause = f"{name} is not a setting. Choose from {', '.join(section.model_fields)}"
    elif fault["type"] == "missing":
        cause = f"{name} is missing. Add it"
    else:
        cause = f"{name}{': ' * bool(name)}{fault['msg'].removeprefix('Value error, ')}"
    found = keys and re.search(rf"(?m)^[ \t]*\[?\"?{re.escape(keys[-1])}\"?[ \t]*[=\]]", text)
    line = f", line {text.count(chr(10), 0, found.start()) + 1}" if found else ""
    raise InputError(f"{source}{line}: {cause}.")
