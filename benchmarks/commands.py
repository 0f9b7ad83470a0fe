"""What a command costs besides its work: `--help`, and the Prefect flow around the stages."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from measuring import OARLOCK, SPACY, Measurement, Row, measure
from tasks import ROLES, TASKS

TASK = TASKS["bc5cdr"]
STEPS = "--training.max_steps", 2000
WORKERS = "--workers", 2


def scored(folder: Path) -> str:
    return f"F {100 * json.loads((folder / 'metrics.json').read_text())['ents_f']:.2f}"


def stages(data: Path, config: Path, folder: Path) -> Measurement:
    paths = "--paths.train", folder / "train", "--paths.dev", folder / "dev"
    outputs = "--output", folder / "metrics.json", "--report", folder / "report.html"
    commands = [
        *(
            ["preprocess", data / TASK.folder / str(name), "-o", folder / role, "--config", config]
            for role, name in zip(ROLES, TASK.files, strict=True)
        ),
        ["train", config, "-o", folder / "trained", *paths, *STEPS],
        ["evaluate", folder / "trained/model-best", folder / "test", *outputs],
    ]
    runs = [measure(*OARLOCK, *command, *WORKERS, memory=True) for command in commands]
    seconds, memory = sum(run.seconds for run in runs), max(run.total_memory for run in runs)
    return Measurement(seconds, memory, remark=scored(folder))


def flow(data: Path, config: Path, folder: Path) -> Measurement:
    options = "-o", folder, "--config", config, *STEPS, *WORKERS
    run = measure(*OARLOCK, "run", *TASK.inputs(data), *options, memory=True)
    run.remark = scored(folder)
    return run


def help_rows(data: Path, work: Path) -> Iterator[Row]:
    yield Row(
        "--help",
        {
            "spacy": lambda _: measure(*SPACY, "--help"),
            "oarlock": lambda _: measure(*OARLOCK, "--help"),
        },
    )


def run_rows(data: Path, work: Path) -> Iterator[Row]:
    config = TASK.prepare(data, work) / "config.cfg"
    sides = {
        "three stages": partial(stages, data, config),
        "oarlock run": partial(flow, data, config),
    }
    yield Row("From BC5CDR's files to a report, 2,000 steps, 2 workers", sides)
