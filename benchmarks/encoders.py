"""spaCy's transformer NER on BC5CDR, trained and scored by spaCy and by Oarlock."""

import json
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from measuring import OARLOCK, PROGRAMS, SPACY, Measurement, Row, measure, prepared
from tasks import TASKS


@dataclass(frozen=True)
class Plan:
    encoder: str
    steps: int
    dev_docs: int
    gpu: bool = False
    scored: str = "test.spacy"
    """What is predicted, in the task's prepared folder."""

    @property
    def name(self) -> str:
        return Path(self.encoder).name

    @property
    def device(self) -> list[object]:
        return ["--gpu-id", 0] * self.gpu


PLANS = {
    "minilm": Plan("sentence-transformers/all-MiniLM-L6-v2", steps=250, dev_docs=1000),
    "distilbert": Plan("distilbert/distilbert-base-uncased", steps=40, dev_docs=100),
}
PEER_BATCHES = {"all at once": 100_000, "the config's": 128}
"""Values of `nlp.batch_size`. spaCy sorts by length within each such batch."""


def write_config(plan: Plan, folder: Path) -> None:
    """Its schedule is shortened to the run, and both sides take the batches in the file's order."""
    from spacy.cli.init_config import init_config

    config = init_config(lang="en", pipeline=["ner"], optimize="accuracy", gpu=True)
    config["components"]["transformer"]["model"]["name"] = plan.encoder
    schedule = {
        "warmup_steps": plan.steps // 10 + 1,
        "total_steps": plan.steps + 2,
        "initial_rate": 2e-4,
    }
    config["training"]["optimizer"]["learn_rate"].update(schedule)
    config.to_disk(folder / "config.cfg")


def train(
    plan: Plan, config: Path, ready: Path, program: list[str], own: list, output: Path
) -> Measurement:
    """The remark has the time between the first and the last evaluation's line, and the last F."""
    settings = ["--training.max_steps", plan.steps, "--training.eval_frequency", plan.steps]
    settings += [
        "--training.max_epochs",
        -1,
        "--corpora.dev.limit",
        plan.dev_docs,
        *plan.device,
        *own,
    ]
    for role in ("train", "dev"):
        settings += [
            f"--paths.{role}",
            ready / (f"{role}.spacy" if program is SPACY else f"corpus/{role}"),
        ]
    run = measure(*program, "train", config, "-o", output, *settings, memory=True)
    first, last = (at for at, line in run.lines if re.match(r" +\d+ +\d+ +[\d.]+ ", line))
    score = json.loads((output / "model-last/meta.json").read_text())["performance"]["ents_f"]
    run.remark = f"{1000 * (last - first) / plan.steps:.4g} ms a step, dev F {100 * score:.2f}"
    if program is OARLOCK and not own:
        shutil.copytree(output / "model-last", config.parent / "model", dirs_exist_ok=True)
    return run


def score(plan: Plan, command: list, folder: Path) -> Measurement:
    run = measure(*command, *plan.device, "--output", folder / "scores.json", memory=True)
    scores = json.loads((folder / "scores.json").read_text())
    run.remark = (
        f"F {100 * scores['ents_f']:.4f}, {scores['speed']:,.0f} words a second in each process"
    )
    return run


def score_with_spacy(plan: Plan, model: Path, docs: Path, size: int, folder: Path) -> Measurement:
    config = Path(shutil.copytree(model, folder / "model"), "config.cfg")
    config.write_text(re.sub(r"(?m)^batch_size = \d+", f"batch_size = {size}", config.read_text()))
    return score(plan, [*SPACY, "benchmark", "accuracy", config.parent, docs], folder)


def rows(plan: Plan, data: Path, work: Path) -> Iterator[Row]:
    """The second row predicts with the model that Oarlock has trained in the first."""
    ready = TASKS["bc5cdr"].prepare(data, work)
    folder = prepared(work / f"{plan.name}-{plan.steps}", partial(write_config, plan))
    training, bf16 = partial(train, plan, folder / "config.cfg", ready), ["--precision", "bf16"]
    yield Row(
        f"Train {plan.name}, {plan.steps:,} steps",
        {
            "spacy train": partial(training, SPACY, []),
            **{f"Oarlock{name}": partial(training, one, []) for name, one in PROGRAMS.items()},
            "Oarlock, bf16": partial(training, OARLOCK, bf16),
        },
    )
    model, docs = folder / "model", ready / plan.scored
    ours = [*OARLOCK, "evaluate", model, docs]
    sides = {
        **{
            f"spacy benchmark accuracy, {name}": partial(score_with_spacy, plan, model, docs, size)
            for name, size in PEER_BATCHES.items()
        },
        **{
            f"Oarlock{name}": partial(score, plan, [*one, "evaluate", model, docs])
            for name, one in PROGRAMS.items()
        },
        "Oarlock, bf16": partial(score, plan, [*ours, *bf16]),
    }
    yield Row(f"Predict with {plan.name}", sides, peers=len(PEER_BATCHES))
