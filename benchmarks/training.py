"""`oarlock train` beside `spacy train`, each on its own prepared data, with a seed per round."""

from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path

from measuring import PROGRAMS, SPACY, Measurement, Row, measure
from tasks import TASKS, Task

STEPS = {"bc5cdr": 2000, "danish": 2000, "accuracy": 400, "afrikaans": 1000, "banking77": 1000}
ALSO_ON_ONE_WORKER = ("bc5cdr", "danish", "banking77")


def train(
    task: Task, ready: Path, steps: int, seed: int, program: list[str], own: list, output: Path
) -> Measurement:
    settings = ["--training.max_steps", steps, "--system.seed", seed, *own]
    for role in ("train", "dev"):
        data = f"{role}.spacy" if program is SPACY else f"corpus/{role}"
        settings += [f"--paths.{role}", ready / data]
    run = measure(*program, "train", ready / "config.cfg", "-o", output, *settings, memory=True)
    run.remark = task.accuracy(output / "model-best", ready)
    return run


def side(name: str, ready: Path, program: list[str], *own: object) -> Callable:
    seeds, task = count(), TASKS[name]
    return lambda output: train(task, ready, STEPS[name], next(seeds), program, list(own), output)


def rows(name: str, data: Path, work: Path) -> Iterator[Row]:
    ready = TASKS[name].prepare(data, work)
    sides = {"spacy train": side(name, ready, SPACY)}
    for version, program in PROGRAMS.items():
        if name in ALSO_ON_ONE_WORKER:
            sides[f"1 worker{version}"] = side(name, ready, program, "--workers", 1)
        sides[f"2 workers{version}"] = side(name, ready, program, "--workers", 2)
    yield Row(f"Train {TASKS[name].pipeline} on {name}, {STEPS[name]:,} steps", sides)
