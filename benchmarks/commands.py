"""What a command costs besides its work: `--help`, starting, and the flow around the stages."""

import csv
import json
import random
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from measuring import OARLOCK, PROGRAMS, SPACY, Measurement, Row, measure
from tasks import ROLES, TASKS

TASK = TASKS["bc5cdr"]
STEPS = "--training.max_steps", 2000
WORKERS = "--workers", 2
EXAMPLE = Path(__file__).parents[1] / "examples/harbour/job.toml"
CALL = """
import sys, oarlock
if __name__ == "__main__":
    scores = oarlock.run(train=sys.argv[1], output=sys.argv[2], lang="id").scores
    print(f"Macro F {100 * scores['cats_macro_f']:.2f}")
"""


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


def example(program: list[str], folder: Path) -> Measurement:
    run = measure(*program, "run", EXAMPLE, "--output", folder / "out", memory=True)
    began, ended = (
        next(seconds for seconds, line in run.lines if line.startswith(start))
        for start in ("Training on", "Best dev score")
    )
    run.remark = f"{scored(folder / 'out')}, training {ended - began:.1f} s"
    return run


def call(program: list[str], script: Path, rows: Path, folder: Path) -> Measurement:
    python = program[: program.index(sys.executable) + 1]
    run = measure(*python, script, rows, folder / "out", memory=True)
    run.remark = next(line for line in run.output.splitlines() if line.startswith("Macro F"))
    return run


def example_rows(data: Path, work: Path) -> Iterator[Row]:
    sides = {f"oarlock run{name}": partial(example, one) for name, one in PROGRAMS.items()}
    for side in sides.values():  # The first run compiles kernels and makes Prefect's database.
        with TemporaryDirectory(dir=work) as folder:
            side(Path(folder))
    yield Row("The README's example", sides, peers=0)


def indonesian_rows(data: Path, work: Path) -> Iterator[Row]:
    """The rows are English. What is timed is the tokenizer with the most exceptions to load."""
    script, rows = work / "call.py", work / "rows.csv"
    script.write_text(CALL)
    with open(data / "banking77/train.csv", encoding="utf-8", newline="") as file:
        header, *records = csv.reader(file)
    with open(rows, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *random.Random(0).sample(records[:1000], 500)])
    sides = {
        f"oarlock.run{name}": partial(call, one, script, rows) for name, one in PROGRAMS.items()
    }
    yield Row('Classify 500 rows with lang="id"', sides, peers=0)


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
