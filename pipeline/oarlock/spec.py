"""Every option, declared once. Nothing heavy is imported for them.

The flags, the job file, Prefect's form, the Python keywords and `docs/reference.md` are all made
from these classes. `checked` validates an option at the edge, and it then travels in its object.
"""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, MISSING, Field, dataclass, field, fields, is_dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar, get_args

from oarlock.errors import InputError

T = TypeVar("T")

if TYPE_CHECKING:
    from distributed import Client

    # The Python functions also take frames, Docs, a `Language` and a `Config`.
    File = str | os.PathLike[str] | Any
    Files = File | Sequence[File]
else:  # What `checked` leaves of them, and what a form can show.
    Client, File, Files = Any, str, str | list[str]

Tool = Literal["prodigy", "label-studio", "doccano"]

MOST_TRIALS = 10_000
RECIPE_OPTIONS = ("encoder", "vectors", "network")
"""What a search can try besides a config's settings. Each changes which config is generated."""

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_WITH_CREDENTIALS = re.compile(
    r"\b\w+://(?:[^/\s]*:[^/\s]*@|\S*[?&](?:\S*sig\w*|\w*token|\w*key)=)", re.I
)


def option(default: Any, metavar: str, description: str, **more: Any) -> Any:
    """Declare an option.

    `more` may hold pydantic's limits, such as `ge`, and these:

    - `flag`: its flag, if that is not its name, or None for no flag; `short`: a second flag;
    - `parse`: makes its value from a flag's text; `repeat`: the flag may be given again;
    - `per_call`: it has no place in a job file; `edits`: it changes the documents that are read;
    - `changes_weights`: unless it is at its default, it is part of a training's identity.
    """
    metadata = {"metavar": metavar, "description": description, **more}
    if default == {}:
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


def switch(description: str, **more: Any) -> Any:
    """Declare an option that is off unless its flag is given."""
    return option(False, "", description, **more)


def duration(text: str) -> float:
    """Return the seconds in a time such as 90, 30m or 12h."""
    if (match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd]?)", text)) is None:
        raise ValueError(f"{text!r} is not a time such as 90, 30m or 12h")
    return float(match[1]) * _SECONDS[match[2]]


def _time(default: float | None, description: str) -> Any:
    return option(default, "TIME", description, gt=0, parse=duration)


def _renaming(text: str) -> tuple[str, str]:
    old, equals, new = text.partition("=")
    if not equals:
        raise ValueError(f"{text!r} is not OLD=NEW")
    return old, new


def _output(metavar: str, description: str, default: Any = MISSING, **more: Any) -> Any:
    return option(default, metavar, description, flag="--output", short="-o", **more)


def _data(metavar: str = "DATA") -> Any:
    return option(MISSING, metavar, "Files, folders, globs, URLs or a corpus.")


def _model(metavar: str = "MODEL") -> Any:
    return option(MISSING, metavar, "A spaCy model's folder, or an installed package.")


def _like(kind: type, name: str) -> Any:
    (one,) = (one for one in fields(kind) if one.name == name)
    return field(default=one.default, metadata=one.metadata)


def _by() -> Any:
    about = "Also score the documents with each value of this column of the data."
    return option((), "COLUMN", about, repeat=True)


def _tool(what: str) -> Any:
    return option(None, "TOOL", f"Write {what} for prodigy, label-studio or doccano to import.")


@dataclass(frozen=True, kw_only=True)
class Options:
    """A frozen group of options."""

    __pydantic_config__: ClassVar[Any] = {"extra": "forbid"}

    def part(self, kind: type[T]) -> T:
        """Return another dataclass, filled with those of these options that it has a field for."""
        given = {one.name: getattr(self, one.name, None) for one in fields(kind)}  # type: ignore[arg-type]
        known = {name: value for name, value in given.items() if value is not None}
        return kind(**{n: tuple(v) if isinstance(v, list) else v for n, v in known.items()})

    def changes(self) -> dict[str, Any]:
        """Return the options that change the weights and are not at their defaults, by flag."""
        marked = [one for one in fields(self) if one.metadata.get("changes_weights")]
        given = [(one, getattr(self, one.name)) for one in marked]
        return {str(flag_of(one)): value for one, value in given if value != one.default}

    def table(self) -> dict[str, Any]:
        """Return the options that are set, as plain values."""
        return _plain({one.name: getattr(self, one.name) for one in fields(self)})


# Groups of options, which commands and the sections of a job file are made of.


@dataclass(frozen=True, kw_only=True)
class Texts(Options):
    """How to read the files."""

    format: str | None = option(
        None,
        "NAME",
        "The files' format: spacy, conllu, columns, word-tag, jsonl, json, python, csv, xlsx, "
        "parquet, brat, webanno, pubtator, fasttext, folders, text or document. By default it is "
        "detected.",
    )
    encoding: str | None = option(
        None, "NAME", "The files' encoding, such as cp1251. By default it is detected."
    )
    delimiter: str | None = option(
        None,
        "CHAR",
        "The character between the cells of a table. By default it is detected.",
        parse=lambda text: text.replace("\\t", "\t"),
    )
    text_column: str | None = option(None, "NAME", "The column or key that holds the text.")
    strict: bool = switch("Stop at any record that would be repaired, rejected or skipped.")


@dataclass(frozen=True, kw_only=True)
class Annotations(Texts):
    """How to read the files and their labels."""

    lang: str | None = option(
        None,
        "CODE",
        "The language, if no config or base model gives it. By default, run and tune find it from "
        "the texts, and preprocess takes en unless they are written without spaces.",
    )
    label_columns: Sequence[str] = option(
        (),
        "NAME",
        "The column that holds the labels. Name several if each is a label with values 0 and 1.",
        flag="--label-column",
        repeat=True,
    )
    label_names: Sequence[str] = option(
        (),
        "A,B,...",
        "The names of labels that are stored as numbers, or as lists of 0s and 1s, in order.",
        parse=lambda text: text.split(","),
    )
    rename: Mapping[str, str] | None = option(
        None, "OLD=NEW", "Give labels new names.", parse=_renaming, repeat=True, edits=True
    )
    drop_labels: Sequence[str] = option(
        (), "LABEL", "Remove these labels.", flag="--drop-label", repeat=True, edits=True
    )
    drop_unlabelled: bool = switch("Leave out records that have no labels.", edits=True)
    dedupe: bool = switch(
        "Keep one copy of each text. Where the copies disagree, the later one.", edits=True
    )
    corrections: Files | None = option(
        None,
        "DATA",
        "Reviewed records. Each replaces the one with its text or id, in whichever set that is.",
        edits=True,
    )
    max_tokens: int | None = option(
        None,
        "N",
        "Split documents that have more than N tokens, never inside a span.",
        ge=1,
        edits=True,
    )


@dataclass(frozen=True, kw_only=True)
class _Sets(Options):
    train: Files = option(MISSING, "DATA", "The training data: files, folders, globs or a corpus.")
    dev: Files | None = option(
        None,
        "DATA",
        "The data that picks the best model. By default, a tenth of the training data.",
    )
    test: Files | None = option(
        None, "DATA", "The data for the final scores. By default, the dev data."
    )
    unlabelled: Files | None = option(
        None, "DATA", "Text that a teacher labels, so that a small model learns from it too."
    )


@dataclass(frozen=True, kw_only=True)
class Data(Annotations, _Sets):
    """The annotated data, and how to read it."""

    def inputs(self) -> dict[str, list[str]]:
        """Return the paths of each annotated set that has any."""
        given = {"train": self.train, "dev": self.dev, "test": self.test}
        return {role: as_list(files) for role, files in given.items() if files is not None}


@dataclass(frozen=True, kw_only=True)
class ClusterOptions(Options):
    """Where the work runs. By default, on this machine's cores."""

    workers: int | None = option(None, "N", "How many CPU workers to start or use.", ge=1)
    address: str | None = option(None, "", "A running Dask scheduler, such as tcp://host:8786.")
    kind: str = option(
        "local", "", "The cluster to start: local, slurm, kubernetes, or a class as package.Class."
    )
    options: dict[str, Any] = option({}, "", "The arguments of the cluster's class.")
    gpu_options: dict[str, Any] = option({}, "", "The arguments that differ for GPU workers.")
    wait: float = option(3600.0, "", "How many seconds to wait for the first worker.", gt=0)

    def __post_init__(self) -> None:
        if self.kind == "local" and (self.options or self.gpu_options):
            raise ValueError("options need a kind, such as slurm")
        if self.kind != "local" and self.address:
            raise ValueError("give an address or a kind, not both")
        if self.kind != "local" and not self.workers:
            raise ValueError(f"a {self.kind} cluster needs a number of workers")

    @property
    def is_local(self) -> bool:
        """Whether the work runs on this machine's own workers."""
        return self.kind == "local" and not self.address


@dataclass(frozen=True, kw_only=True)
class Gate(Options):
    """What a model must reach to become model-current. Scores are between 0 and 1."""

    margin: float = option(
        0.01, "", "How much worse than the current model the new one may be.", gt=0, lt=1
    )
    score: str | None = option(
        None, "", "The score to compare. By default, the config's weighted score."
    )
    floors: dict[str, float] = option({}, "", "The lowest acceptable value of some scores.")
    label_floors: dict[str, float] = option({}, "", "The lowest acceptable F of some labels.")
    min_documents: int = option(
        100, "", "How many test documents it takes to promote a model.", ge=1
    )

    slice_floors: dict[str, float] = option(
        {}, "", 'The lowest acceptable score of some slices, as "channel=email" = 0.8.'
    )
    min_speed: float | None = option(
        None, "", "The fewest words a second, as a share of the current model's.", gt=0
    )
    max_megabytes: float | None = option(None, "", "The most that the model may take.", gt=0)
    approval: Literal["automatic", "manual"] = option(
        "automatic", "", "With manual, a model that passes waits for `oarlock promote`."
    )

    def __post_init__(self) -> None:
        for floors in (self.floors, self.label_floors, self.slice_floors):
            for name, floor in floors.items():
                if not 0 <= floor <= 1:
                    raise ValueError(f"the floor of {name} is {floor:g}. Give one between 0 and 1")
        for name in self.slice_floors:
            if not all(map(str.strip, name.partition("="))):
                raise ValueError(f'{name!r} is no slice. Write it as "COLUMN=VALUE"')

    @property
    def slices(self) -> dict[tuple[str, str], float]:
        """The floor of each slice, under its column and its value."""
        parted = ((name.partition("="), floor) for name, floor in self.slice_floors.items())
        return {(column.strip(), value.strip()): floor for (column, _, value), floor in parted}


@dataclass(frozen=True, kw_only=True)
class Checks(Options):
    """What stops a run before it trains. A job with a gate has them even without this section."""

    new_labels: Literal["alike", "fail", "warn"] = option(
        "alike",
        "",
        "With alike, the default, a new label stops the run if it looks like an old one. With "
        "fail, any new label does. With warn, none does.",
    )
    lost_labels: Literal["fail", "warn"] = option(
        "fail", "", "With fail, the default, a label that training has lost stops the run. Or warn."
    )
    max_rejected: float = option(
        0.01, "", "The share of a new or changed file's records that may be rejected.", ge=0, le=1
    )


@dataclass(frozen=True, kw_only=True)
class Mlflow(Options):
    """The MLflow server that is told of each training and promotion. It needs the extra mlflow."""

    uri: str = option(MISSING, "", "The tracking server, such as http://localhost:5000.")
    name: str | None = option(
        None, "", "The experiment and the registered model. By default, the job's name."
    )


@dataclass(frozen=True, kw_only=True)
class Command(Options):
    """Output."""

    debug: bool = switch("Show tracebacks, those of workers too, and libraries' warnings.")


@dataclass(frozen=True, kw_only=True)
class Workers(Command):
    """Where the work runs."""

    workers: int | None = option(
        None, "N", "Use at most N workers. By default, one for each core.", ge=1, per_call=True
    )
    cluster: ClusterOptions = option(
        ClusterOptions(),
        "ADDRESS",
        "Run on a Dask cluster in place of this machine's cores.",
        parse=str,
    )
    client: Client | None = option(
        None, "", "A Dask client whose workers are to be used.", flag=None, per_call=True
    )
    dashboard: bool = switch("Serve Dask's dashboard on loopback, and print its address.")


@dataclass(frozen=True, kw_only=True)
class Pipeline(Options):
    """How spaCy runs."""

    code: File | None = option(
        None,
        "FILE",
        "A Python file or package that registers custom spaCy functions. It may import modules "
        "beside it.",
        short="-c",
    )
    no_accel: bool = switch(
        "Run spaCy's own code in place of Oarlock's faster paths.", changes_weights=True
    )


@dataclass(frozen=True, kw_only=True)
class Prediction(Pipeline):
    """How spaCy runs."""

    gpus: int | None = option(None, "N", "Run the model on N GPUs. By default, on CPUs.", ge=0)
    gpu_id: int | None = option(
        None, "ID", "Run the model on this one GPU, as in spaCy. -1 means CPUs.", short="-g"
    )
    precision: Literal["fp32", "bf16"] = option(
        "fp32",
        "TYPE",
        "fp32, or bf16 for a transformer: that is faster, and changes the recipe.",
        changes_weights=True,
    )

    @property
    def asks_for_gpus(self) -> bool:
        """Whether --gpus or --gpu-id asks for a GPU."""
        return bool(self.gpus) or (self.gpu_id is not None and self.gpu_id >= 0)


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(Prediction):
    """How to train."""

    overrides: Mapping[str, Any] | None = option(
        None, "", 'Settings that replace the config\'s, as {"training.max_steps": 200}.', flag=None
    )
    ranks: int | None = option(
        None,
        "N",
        "Split each batch into N parts, which train in parallel. By default, one for each worker "
        "if the batches are large enough.",
        ge=1,
    )
    batch_scale: float = option(
        1, "K", "Multiply the config's batch size by K. This changes what the model learns.", gt=0
    )
    keep: int = option(5, "N", "Keep the N trainings that were used last in the output.", ge=1)
    restart: bool = switch(
        "Train from the start, even if a training could be resumed or reused.", per_call=True
    )
    dry_run: bool = switch(
        "Check the data, the config and the workers, but do not train.", per_call=True
    )
    max_time: float | None = _time(None, "Save and stop after this long. The same command resumes.")
    checkpoint_every: float = _time(300.0, "Save a checkpoint this often, and at each evaluation.")
    stall_timeout: float = _time(600.0, "Replace a rank that makes no progress for this long.")

    @property
    def asks_for_gradients(self) -> bool:
        """Whether an option would mean nothing to a solver."""
        named = any(name.startswith("training.") for name in self.overrides or ())
        return named or self.ranks is not None or self.batch_scale != 1


# The commands. What comes before KW_ONLY is given by position.


@dataclass(frozen=True, kw_only=True)
class Job(Workers, TrainingOptions):
    """Preprocess, train and evaluate, from annotation files to a model and a report."""

    name: str | None = option(
        None,
        "",
        "The job's name in Prefect and in the report. By default, the job file's name.",
        pattern=r"^[^/%&<>]+$",
        flag=None,
    )
    output: File = _output("DIR", "The folder for the corpora, models, scores and log.")
    data: Data = option(MISSING, "", "The annotated data, and how to read it.", flag=None)
    config: File | None = option(
        None, "CFG", "A spaCy config. By default, one is made for the annotations in the data."
    )
    base: File | None = option(None, "MODEL", "A model to fine-tune, in place of a config.")
    encoder: str | None = option(
        None, "NAME", "A Hugging Face model or folder, on which the generated config is built."
    )
    vectors: str | None = option(
        None, "NAME", "A spaCy package, model folder or vectors file, for the generated config."
    )
    teacher: str | None = option(
        None,
        "NAME",
        "What labels the unlabelled text: a Hugging Face encoder, which is fine-tuned first, or a "
        "spaCy model. By default, an ensemble of small models.",
    )
    gate: Gate | None = option(
        None, "", "What the model must reach to become model-current.", flag=None
    )
    checks: Checks | None = option(None, "", "What stops the run before it trains.", flag=None)
    by: Sequence[str] = _by()
    mlflow: Mlflow | None = option(None, "", "Where to track the trainings.", flag=None)
    retries: int = option(
        2, "", "How often to try again after losing the cluster or the storage.", ge=0, flag=None
    )

    def __post_init__(self) -> None:
        if self.config and self.base:
            raise ValueError("give a config or a base, not both")
        given = [name for name in ("config", "base", "encoder", "vectors") if getattr(self, name)]
        if len(given) > 1:
            raise ValueError(f"give {given[0]} or {given[1]}, not both")
        for name in ("base", "teacher"):
            if "://" in str(getattr(self, name) or "").removeprefix("file://"):
                raise ValueError(f"{name} must be a local folder or an installed package")
        distils = self.data.unlabelled is not None
        if self.teacher and not distils:
            raise ValueError("a teacher needs text to label. Give it with --unlabelled")
        if distils and self.encoder:
            raise ValueError("with unlabelled text, give the encoder as --teacher")
        if distils and self.precision != "fp32" and not self.teacher:
            raise ValueError("with unlabelled text, --precision is for a --teacher. Leave it out")
        refuse_credentials(self.table())


def _tried(text: str) -> tuple[str, list[Any]]:
    key, equals, values = text.partition("=")
    if not (key and equals and values):
        raise ValueError(f"{text!r} is not KEY=VALUE,VALUE")

    def parsed(value: str) -> Any:
        with suppress(ValueError):
            return json.loads(value)
        return value

    whole = parsed(f"[{values}]")
    return key, whole if isinstance(whole, list) else list(map(parsed, values.split(",")))


@dataclass(frozen=True, kw_only=True)
class Tune(Job):
    """Train several recipes side by side, and keep the one that does best on the dev data."""

    tries: Mapping[str, Sequence[Any]] | None = option(
        None,
        "KEY=V1,V2",
        "Try these values of a config's setting, or of encoder or vectors, in every combination. "
        "By default, a few recipes for the task are tried.",
        flag="--try",
        parse=_tried,
        repeat=True,
    )
    seeds: int = option(1, "N", "Train each recipe with N seeds.", ge=1)
    folds: int | None = option(None, "N", "Cross-validate on N parts of the training data.", ge=2)
    budget: float | None = _time(None, "End within about this time, and stop weak trials early.")
    no_curve: bool = switch("Do not train the winner on a quarter and a half of the data too.")

    def __post_init__(self) -> None:
        super().__post_init__()
        tries = self.tries or {}
        if self.data.unlabelled is not None and (self.folds or "encoder" in tries):
            raise ValueError("unlabelled text goes with neither --folds nor --try encoder")
        for key, values in tries.items():
            is_option = key in RECIPE_OPTIONS and not (self.config or self.base)
            is_setting = "." in key and key not in ("system.seed", "training.seed")
            if not values or not (is_setting or is_option):
                raise ValueError(
                    f"--try {key} needs a config's setting and values, as in training.dropout=0.1,"
                    "0.2. Seeds are set by --seeds, and encoder and vectors go without --config"
                )
        count = math.prod(map(len, tries.values())) * self.seeds * (self.folds or 1)
        if count > MOST_TRIALS:
            raise ValueError(
                f"That is {count:,} trials, and the limit is {MOST_TRIALS:,}. Try fewer"
            )


@dataclass(frozen=True)
class Preprocess(Workers, Pipeline, Annotations):
    """Turn annotation files into a Parquet corpus."""

    inputs: Files = _data("INPUT")
    output: File = _output("CORPUS", "The folder for the corpus.")
    _: KW_ONLY
    config: File | None = option(None, "CFG", "A spaCy config whose tokenizer is to be used.")


@dataclass(frozen=True)
class Export(Command):
    """Write a corpus as one .spacy, .jsonl, .json, .csv or .conllu file."""

    data: Files = _data("CORPUS")
    output: File = _output("FILE", "The file to write. Its ending picks the format.")
    _: KW_ONLY
    lang: str | None = option(
        None, "CODE", "The language of input that is not tokenized. By default, as in preprocess."
    )
    to: Tool | None = _tool("the file")


@dataclass(frozen=True)
class Train(Workers, TrainingOptions):
    """Train a spaCy config on several workers, or resume doing so."""

    config: File = option(MISSING, "CFG", "A spaCy config.")
    output: File = _output("DIR", "The folder for the models and the log.")


@dataclass(frozen=True)
class Evaluate(Workers, Prediction):
    """Score a model on annotated data."""

    model: File = _model()
    data: Files = _data()
    output: File | None = _output("FILE", "A JSON file for the scores.", None)
    _: KW_ONLY
    report: File | None = option(None, "FILE", "An HTML file for the report.")
    by: Sequence[str] = _by()


@dataclass(frozen=True)
class Compare(Workers, Prediction):
    """Show how model B differs from model A on annotated data."""

    model_a: File = _model("MODEL_A")
    model_b: File = _model("MODEL_B")
    data: Files = _data()
    _: KW_ONLY
    show: int = option(10, "N", "List the N documents on which B is worst beside A.", ge=0)
    by: Sequence[str] = _by()


@dataclass(frozen=True)
class Annotate(Workers, Prediction, Texts):
    """Write a model's predictions and their scores, as a corpus or a file."""

    model: File = _model()
    inputs: Files = _data("INPUT")
    output: File | None = _output(
        "OUTPUT", "A .csv, .jsonl or .json file, or the folder for a corpus.", None, required=True
    )
    _: KW_ONLY
    to: Tool | None = _tool("the file")
    pick: int | None = option(
        None, "N", "Keep only the N texts that are most worth labelling.", ge=1, le=10_000
    )
    min_score: float | None = option(
        None, "P", "Leave out the entities, spans and classes that score under P.", ge=0, le=1
    )
    columns: Sequence[str] = option(
        (),
        "A,B,...",
        "Further columns: words, lemmas, tags, pos, morphs, deps, ent_ids, ent_kb_ids, or a "
        "custom extension as _.NAME.",
        parse=lambda text: [name.strip() for name in text.split(",")],
    )


@dataclass(frozen=True)
class Audit(Workers, Prediction, Annotations):
    """List the labels that are most likely wrong, with models that never saw them."""

    data: Files = _data()
    output: File = _output("DIR", "The folder for the lists and the report.")
    _: KW_ONLY
    test: Files | None = option(None, "DATA", "Test data, in which to look for near duplicates.")
    folds: int = option(4, "N", "Train N models, each without one part of the data.", ge=2, le=100)
    config: File | None = option(None, "CFG", "A spaCy config. By default, one is generated.")
    encoder: str | None = _like(Job, "encoder")
    overrides: Mapping[str, Any] | None = _like(Job, "overrides")
    to: Tool | None = _tool("the suspects")


@dataclass(frozen=True)
class History(Command):
    """List a folder's trainings, with what changed, their scores and their verdicts."""

    folder: File = option(MISSING, "DIR", "The output folder of a run.")


@dataclass(frozen=True)
class Rollback(History):
    """Make the previous model the current one again."""


@dataclass(frozen=True)
class Promote(History):
    """Make any version that the folder keeps the current one."""

    version: str = option(MISSING, "VERSION", "A version that `oarlock history` lists, as 3.0.0.")


@dataclass(frozen=True)
class Drift(Workers, Prediction, Texts):
    """Compare new text with what the current model was trained and tested on."""

    folder: File = _like(History, "folder")
    data: Files = _data()
    output: File | None = _output("FILE", "A JSON file for the measures.", None)
    _: KW_ONLY
    report: File | None = _like(Evaluate, "report")


@dataclass(frozen=True)
class Package(History):
    """Make a wheel of the current model, or else of the best one."""

    output: File = _output("DIST", "The folder for the wheel.")
    _: KW_ONLY
    code: File | None = option(
        None, "FILE", "The custom code to include. By default, the training's.", short="-c"
    )


@dataclass(frozen=True)
class Serve(Command):
    """Make jobs Prefect deployments, and run them when asked or on a schedule."""

    job: Files = option(MISSING, "JOB.toml", "One job file or several.")
    _: KW_ONLY
    cron: str | None = option(None, "EXPR", "Run each job on this cron schedule, in UTC.")


@dataclass(frozen=True)
class Worker(Command):
    """Offer this machine's cores or GPUs to a Dask scheduler."""

    address: str = option(MISSING, "ADDRESS", "The scheduler, such as tcp://host:8786.")
    _: KW_ONLY
    gpu: bool = switch("Start a worker for each GPU, not for each core.")
    workers: int | None = option(None, "N", "Start N workers.", ge=1)


@dataclass(frozen=True)
class Doctor(Workers):
    """Check the workers, and time how fast they sum gradients."""

    folders: Files = option((), "FOLDER", "Folders that every worker must be able to write to.")


COMMANDS: dict[str, type[Command]] = {
    "run": Job,
    "tune": Tune,
    **{kind.__name__.lower(): kind for kind in (Preprocess, Export, Train, Evaluate, Compare)},
    **{kind.__name__.lower(): kind for kind in (Annotate, Audit, Drift, History, Promote)},
    **{kind.__name__.lower(): kind for kind in (Rollback, Package, Serve, Worker, Doctor)},
}
NOT_PARAMETERS = ("client", "dry_run", "gpu_id", "name", "workers")
"""Of a flow. A deployment has its own name, and has its workers in `cluster`."""


def is_required(one: Field) -> bool:
    """Say whether a command and a flow need this option.

    The Python function can do without one that is only marked `required`.
    """
    return one.default is MISSING or "required" in one.metadata


def flag_of(one: Field) -> str | None:
    """Return an option's flag, or None if it has none."""
    return one.metadata.get("flag", f"--{one.name.replace('_', '-')}")


def advised(message: str, command: type) -> str:
    """Return a message, with where to give any reading option that it names and a command lacks."""
    own = {one.name for one in fields(command)}
    flags = [str(flag_of(one)) for one in fields(Annotations) if one.name not in own]
    if named := [flag for flag in flags if re.search(rf"(?<!preprocess ){flag}\b", message)]:
        return (
            f"{message} Give {' or '.join(named)} to `oarlock preprocess`, with the model's config "
            "if there is one, and use the corpus that it makes here."
        )
    return message


def section_of(one: Field) -> Any:
    """Return the group of options that a field holds, if it holds one."""
    return next(filter(is_dataclass, (one.type, *get_args(one.type))), None)


def as_list(files: Files) -> list[str]:
    """Return one path or several as a list of strings."""
    return [os.fspath(one) for one in ([files] if isinstance(files, str | os.PathLike) else files)]


def refuse_credentials(value: Any) -> None:
    """Refuse a URL that holds a secret, because Prefect stores and shows a run's parameters."""
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            refuse_credentials(inner)
    elif isinstance(value, str) and _WITH_CREDENTIALS.search(value):
        raise ValueError(
            "a URL holds a password or a signature, which would be stored with the run. Give "
            "credentials in the environment, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )


def checked(
    kind: type[T], given: Mapping[str, Any], place: Callable[[str], str] | None = None
) -> T:
    """Return the options as an object, or raise `InputError`. None stands for the default.

    `place` says where in a file a key stands. Without it, a message names the option's flag.
    """
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(kind).validate_python(_prepared(kind, given))
    except ValidationError as error:
        # A misspelt key also makes its right spelling missing, and is the better clue.
        faults = error.errors()
        fault: Any = min(faults, key=lambda f: ("unexpected" not in f["type"], len(f["loc"])))
    keys, siblings = _path_to(fault, kind)
    field_at_fault = siblings.get(keys[-1]) if keys else None
    name = ".".join(keys)
    if field_at_fault and not place and keys[0] not in ("gate", "checks", "mlflow", "cluster"):
        name = flag_of(field_at_fault) or name
    choices = [key for key, one in siblings.items() if not (place and one.metadata.get("per_call"))]
    cause = _cause_of(fault, name, choices)
    raise InputError(f"{place(keys[-1] if keys else '')}: {cause}." if place else f"{cause}.")


def _path_to(fault: Any, kind: Any) -> tuple[list[str], dict[str, Field]]:
    """Return the keys that lead to the option at fault, and the options of its section."""
    keys: list[str] = []
    siblings: dict[str, Field] = {}
    for key in map(str, fault["loc"]):
        if kind is None:  # The rest leads into the option's value.
            break
        keys.append(key)
        siblings = {one.name: one for one in fields(kind)}
        if key in siblings:
            kind = section_of(siblings[key])
    return keys, siblings


def _cause_of(fault: Any, name: str, choices: list[str]) -> str:
    """Return one of pydantic's errors in words."""
    limit, value = next(iter(fault.get("ctx", {}).values()), None), fault["input"]
    if isinstance(limit, float):
        limit = f"{limit:g}"
    causes = {
        "unexpected_keyword_argument": f"{name} is not a setting. Choose from {', '.join(choices)}",
        "missing": f"{name} is missing. Add it",
        "greater_than_equal": f"{name} must be {limit} or more, not {value}",
        "greater_than": f"{name} must be more than {limit}, not {value}",
        "less_than_equal": f"{name} must be {limit} or less, not {value}",
        "less_than": f"{name} must be less than {limit}, not {value}",
    }
    message = fault["msg"].removeprefix("Value error, ")
    return causes.get(fault["type"], f"{name}: {message}" if name else message)


def _prepared(kind: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options as pydantic takes them.

    Python and job files may give a time as its flag does, a cluster as its address, and one column
    without a list.
    """
    table = _plain(given)
    for one in fields(kind):
        if one.metadata.get("parse") is duration and isinstance(table.get(one.name), str):
            try:
                table[one.name] = duration(table[one.name])
            except ValueError as error:
                raise InputError(f"{one.name}: {error}.") from None
    for name in ("by", "columns"):
        if isinstance(table.get(name), str):
            table[name] = [table[name]]
    if issubclass(kind, Workers):
        cluster = table.get("cluster", {})
        table["cluster"] = cluster = {"address": cluster} if isinstance(cluster, str) else cluster
        if "workers" in table and isinstance(cluster, dict):
            cluster["workers"] = table["workers"]
    return table


def _plain(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that are set. A None inside a value stays, as an override's null."""

    def plain(value: Any) -> Any:
        if isinstance(value, Options):
            return value.table()
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, Mapping):
            return {key: plain(inner) for key, inner in value.items()}
        is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes)
        return list(map(plain, value)) if is_list else value

    return {name: plain(value) for name, value in options.items() if value is not None}
