"""A job: everything that `oarlock run` can do, from a TOML file or from options."""

import re
import tomllib
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from oarlock.errors import InputError
from oarlock.storage.location import Location, is_url
from oarlock.train import CHECKPOINT_SECONDS, STALL_SECONDS


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Data(_Section):
    """The annotated data, and how to read it."""

    train: str | list[str] = Field(description="Files, folders, globs, URLs or a corpus.")
    dev: str | list[str] | None = Field(
        default=None, description="If unset, a tenth of train is held out."
    )
    test: str | list[str] | None = Field(
        default=None, description="If unset, dev gives the final scores."
    )
    lang: str | None = Field(
        default=None, description="Language code, where no config or base gives one."
    )
    format: str | None = Field(
        default=None, description="The format, if it should not be detected."
    )
    encoding: str | None = None
    delimiter: str | None = None
    text_column: str | None = None
    label_columns: list[str] = []
    label_names: list[str] = Field(
        default=[], description="Names for labels that are stored as numbers."
    )
    rename: dict[str, str] = Field(default={}, description="Old label to new label.")
    drop_labels: list[str] = []
    drop_unlabelled: bool = False
    dedupe: bool = False
    max_tokens: int | None = Field(default=None, ge=1, description="Split longer documents.")
    strict: bool = Field(default=False, description="Make any problem in the data an error.")

    def inputs(self) -> dict[str, list[str]]:
        given = {"train": self.train, "dev": self.dev, "test": self.test}
        return {
            role: [v] if isinstance(v, str) else v for role, v in given.items() if v is not None
        }


class Cluster(_Section):
    """Where the work runs. By default, on this machine's cores."""

    workers: int | None = Field(
        default=None, ge=1, description="The number of workers to start or use."
    )
    address: str | None = Field(
        default=None, description="A Dask scheduler, such as tcp://host:8786."
    )


class Job(_Section):
    name: str | None = Field(default=None, pattern=r"^[^/%&<>]+$")
    output: str
    data: Data
    config: str | None = None
    base: str | None = None
    code: str | None = None
    ranks: int | None = Field(default=None, ge=1)
    overrides: dict[str, Any] = {}
    cluster: Cluster = Cluster()
    max_time: float | None = Field(default=None, gt=0)
    checkpoint_every: float = Field(default=CHECKPOINT_SECONDS, gt=0)
    stall_timeout: float = Field(default=STALL_SECONDS, gt=0)

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.config and self.base:
            raise ValueError("give a config or a base, not both")
        self.overrides = _dotted(self.overrides)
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
    sections: dict[str, type[BaseModel]] = {"data": Data, "cluster": Cluster}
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
