"""The sections of a job file, which are also the groups of the form in Prefect's UI."""

import re
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

_WITH_CREDENTIALS = re.compile(
    r"\b\w+://(?:[^/\s]*:[^/\s]*@|\S*[?&](?:\S*sig\w*|\w*token|\w*key)=)", re.I
)


def refuse_credentials(value: Any) -> None:
    """Prefect stores and shows a run's parameters."""
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            refuse_credentials(inner)
    elif isinstance(value, str) and _WITH_CREDENTIALS.search(value):
        raise ValueError(
            "a URL holds a password or a signature, which Prefect would store. Give credentials "
            "in the environment, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )


def _optional(description: str, **limits: Any) -> Any:
    return Field(default=None, description=description, **limits)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Texts(Section):
    """How to read the files."""

    format: str | None = _optional("The format, if it should not be detected.")
    encoding: str | None = _optional("Such as cp1251, if it should not be detected.")
    delimiter: str | None = _optional("The character between a table's cells.")
    text_column: str | None = _optional("The column or key that holds the text.")
    strict: bool = Field(default=False, description="Make any problem in the data an error.")


class Annotations(Texts):
    """How to read the files and their labels."""

    lang: str | None = _optional("Language code, where no config or base gives one.")
    label_columns: list[str] = Field(default=[], description="The columns that hold the labels.")
    label_names: list[str] = Field(
        default=[], description="Names for labels that are stored as numbers."
    )
    rename: dict[str, str] = Field(default={}, description="Old label to new label.")
    drop_labels: list[str] = Field(default=[], description="Labels to remove.")
    drop_unlabelled: bool = Field(default=False, description="Leave out records without labels.")
    dedupe: bool = Field(default=False, description="Keep one copy of each text.")
    max_tokens: int | None = _optional("Split longer documents.", ge=1)


class _Sets(Section):
    train: str | list[str] = Field(description="Files, folders, globs, URLs or a corpus.")
    dev: str | list[str] | None = _optional("If unset, a tenth of train is held out.")
    test: str | list[str] | None = _optional("If unset, dev gives the final scores.")


class Data(Annotations, _Sets):
    """The annotated data, and how to read it."""

    def inputs(self) -> dict[str, list[str]]:
        given = {"train": self.train, "dev": self.dev, "test": self.test}
        return {
            role: [v] if isinstance(v, str) else v for role, v in given.items() if v is not None
        }


class Cluster(Section):
    """Where the work runs. By default, on this machine's cores."""

    workers: int | None = _optional("The number of CPU workers to start or use.", ge=1)
    address: str | None = _optional("A running Dask scheduler, such as tcp://host:8786.")
    kind: str = Field(
        default="local",
        description="A cluster to start: local, slurm, kubernetes, or a class as package.Class.",
    )
    options: dict[str, Any] = Field(default={}, description="Arguments of the cluster's class.")
    gpu_options: dict[str, Any] = Field(default={}, description="What differs for GPU workers.")
    wait: float = Field(default=3600, gt=0, description="Seconds to wait for the first worker.")

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.kind == "local" and (self.options or self.gpu_options):
            raise ValueError("options need a kind, such as slurm")
        if self.kind != "local" and self.address:
            raise ValueError("give an address or a kind, not both")
        if self.kind != "local" and not self.workers:
            raise ValueError(f"a {self.kind} cluster needs a number of workers")
        return self


class Gate(Section):
    """What a model must reach to become model-current. Scores are between 0 and 1."""

    margin: float = Field(
        default=0.01, gt=0, lt=1, description="By how much it may at worst trail the current model."
    )
    score: str | None = _optional("What to compare on. If unset, the config's weighted score.")
    floors: dict[str, float] = Field(default={}, description='Such as {"ents_f": 0.8}.')
    label_floors: dict[str, float] = Field(default={}, description="The lowest F of some labels.")
    min_documents: int = Field(default=100, ge=1, description="With fewer, nothing is promoted.")

    @model_validator(mode="after")
    def _settle(self) -> Self:
        for name, floor in [*self.floors.items(), *self.label_floors.items()]:
            if not 0 <= floor <= 1:
                raise ValueError(f"the floor of {name} is {floor:g}. Give one between 0 and 1")
        return self
