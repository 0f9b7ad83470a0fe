"""Accuracy and wall time from annotation files to test scores: `oarlock run` beside spaCy alone.

Every Oarlock run and spaCy's first seed are timed with the machine to themselves. spaCy's other
seeds use one core each, and run side by side for their scores alone.
"""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

from measuring import OARLOCK, SPACY, machine, measure


@dataclass(frozen=True)
class Task:
    files: tuple[str, str | None, str]
    lang: str
    pipeline: str
    converter: str | None
    """None where `spacy convert` cannot read the files. Oarlock then exports them, untimed."""
    scores: tuple[str, ...]


TASKS = {
    "bc5cdr": Task(("train.tsv", "devel.tsv", "test.tsv"), "en", "ner", "ner", ("ents_f",)),
    "wnut17": Task(
        ("wnut17train.conll", "emerging.dev.conll", "emerging.test.annotated"),
        "en",
        "ner",
        None,
        ("ents_f",),
    ),
    "banking77": Task(("train.csv", None, "test.csv"), "en", "textcat", None, ("cats_score",)),
    "ud_afrikaans_afribooms": Task(
        tuple(f"af_afribooms-ud-{part}.conllu" for part in ("train", "dev", "test")),
        "af",
        "tagger,morphologizer,trainable_lemmatizer,parser",
        "conllu",
        ("tag_acc", "morph_acc", "lemma_acc", "dep_las"),
    ),
}


@dataclass(frozen=True)
class Bench:
    task: Task
    files: dict[str, Path]
    work: Path
    steps: int
    gpus: int

    def recipe(self, seed: int) -> list[object]:
        return ["--training.max_steps", self.steps, "--system.seed", seed]

    def oarlock(self, seed: int) -> tuple[float, dict]:
        output = self.work / f"oarlock-{seed}"
        data = [word for role, file in self.files.items() for word in (f"--{role}", file)]
        options = ["--config", self.work / "config.cfg", "--workers", 2]
        options += ["--gpus", self.gpus] if self.gpus else ["--ranks", 2]
        run = measure(*OARLOCK, "run", *data, "-o", output, *options, *self.recipe(seed))
        return run.seconds, json.loads((output / "metrics.json").read_text())

    def spacy(self, seed: int) -> tuple[float, dict]:
        output = self.work / f"spacy-{seed}"
        output.mkdir()
        seconds, data = 0.0, {}
        for role in ("train", "dev", "test"):
            if self.task.converter:
                file = self.files[role]
                seconds += measure(
                    *SPACY, "convert", file, output, "-c", self.task.converter
                ).seconds
                data[role] = output / f"{file.stem}.spacy"
            else:
                data[role] = output / f"{role}.spacy"
                measure(*OARLOCK, "export", self.work / "oarlock-0/corpus" / role, "-o", data[role])
        paths = ["--paths.train", data["train"], "--paths.dev", data["dev"]]
        train = ["train", self.work / "config.cfg", "-o", output, *paths, *self.recipe(seed)]
        score = [
            "benchmark",
            "accuracy",
            output / "model-best",
            data["test"],
            "-o",
            output / "m.json",
        ]
        device = ["--gpu-id", 0 if self.gpus else -1]
        seconds += sum(measure(*SPACY, *step, *device).seconds for step in (train, score))
        return seconds, json.loads((output / "m.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds each task's folder")
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--gpus", type=int, default=0, help="beside spaCy's --gpu-id 0")
    options = parser.parse_args()
    task = TASKS[options.task]
    named = zip(("train", "dev", "test"), task.files, strict=True)
    files = {role: options.data / options.task / name for role, name in named if name}
    print(f"{options.task}, {options.steps} steps; {machine()}")
    with tempfile.TemporaryDirectory() as work:
        bench = Bench(task, files, Path(work), options.steps, options.gpus)
        measure(
            *SPACY, "init", "config", "-l", task.lang, "-p", task.pipeline, f"{work}/config.cfg"
        )
        ours, theirs = [bench.oarlock(0)], [bench.spacy(0)]
        ours += [bench.oarlock(seed) for seed in range(1, options.seeds)]
        times = ", ".join(f"{seconds:.0f}" for seconds, _ in ours)
        ratio = theirs[0][0] / mean(seconds for seconds, _ in ours)
        print(f"seconds: spaCy {theirs[0][0]:.0f}; Oarlock {times}; {ratio:.2f} times as fast")
        with ThreadPoolExecutor(2) as pool:
            theirs += pool.map(bench.spacy, range(1, options.seeds))
    for key in task.scores:
        for name, runs in (("spaCy", theirs), ("Oarlock", ours)):
            values = [100 * scores[key] for _, scores in runs]
            print(f"{key} {name}: {mean(values):.2f} ({', '.join(f'{v:.2f}' for v in values)})")


if __name__ == "__main__":
    main()
