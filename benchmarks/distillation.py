"""Distillation from few labels, with an encoder as the teacher and with none, and its memory."""

import argparse
import csv
import json
import random
import tempfile
from collections import defaultdict
from pathlib import Path

from measuring import OARLOCK, machine, measure

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def banking(data: Path, work: Path, seed: int) -> list[object]:
    """Ten labels for each of 20 classes. The other training texts of those are unlabelled."""
    by_class: dict[str, dict[str, list[str]]] = {}
    for role in ("train", "test"):
        by_class[role] = defaultdict(list)
        with (data / "banking77" / f"{role}.csv").open(newline="") as stream:
            for row in csv.DictReader(stream):
                by_class[role][row["category"]].append(row["text"])
    draw, sets = random.Random(seed), defaultdict(list)
    for name in draw.sample(sorted(by_class["train"]), 20):
        draw.shuffle(texts := by_class["train"][name])
        sets["train"] += [{"text": text, "label": name} for text in texts[:10]]
        sets["unlabelled"] += [{"text": text} for text in texts[10:]]
        sets["test"] += [{"text": text, "label": name} for text in by_class["test"][name]]
    for role, records in sets.items():
        (work / f"{role}.jsonl").write_text("".join(json.dumps(one) + "\n" for one in records))
    roles = ("train", "test", "unlabelled")
    return [word for role in roles for word in (f"--{role}", work / f"{role}.jsonl")]


def bc5cdr(data: Path, work: Path, seed: int) -> list[object]:
    """450 labelled sentences. The other training sentences are unlabelled."""
    sentences = (data / "bc5cdr/train.tsv").read_text().strip().split("\n\n")
    random.Random(seed).shuffle(sentences)
    (train := work / "train.tsv").write_text("\n\n".join(sentences[:450]) + "\n")
    texts = (" ".join(line.split("\t")[0] for line in one.split("\n")) for one in sentences[450:])
    (unlabelled := work / "unlabelled.txt").write_text("\n".join(texts) + "\n")
    return ["--train", train, "--test", data / "bc5cdr/test.tsv", "--unlabelled", unlabelled]


def compare(name: str, options: argparse.Namespace, work: Path, seed: int) -> None:
    *gold, _, unlabelled = TASKS[name](options.data.resolve(), work, seed)
    shared = [*gold, "--workers", options.workers, "--system.seed", seed]
    sides = {
        "gold": [],
        "none": ["--unlabelled", unlabelled],
        "encoder": ["--unlabelled", unlabelled, "--teacher", ENCODER],
    }
    for side in options.sides:
        seconds = measure(*OARLOCK, "run", *shared, *sides[side], "-o", work / side).seconds
        metrics = json.loads((work / side / "metrics.json").read_text())
        key = "cats_score" if name == "banking" else "ents_f"
        said = f"{name}, seed {seed}, {side}: {seconds:.0f} s, {key} {100 * metrics[key]:.2f}"
        if found := metrics.get("distillation"):
            teacher, student = found["teacher"], found["student"]
            said += f"; teacher {100 * teacher[key]:.2f}, {teacher['megabytes']:.0f} MB"
            said += f"; {student['speed']:,.0f} and {teacher['speed']:,.0f} words/s"
        print(said, flush=True)


def memory(options: argparse.Namespace, work: Path) -> None:
    """en_core_web_md labels a tenth of the addresses' million words, and then all."""
    files = sorted((options.data / "sotu").glob("*.txt"))
    gold = ["--train", options.data / "uner_english_pud/en_pud-ud-test.iob2"]
    gold += ["--rename", "PER=PERSON", "--rename", "LOC=GPE", "--teacher", "en_core_web_md"]
    for name, some in (("tenth", files[5::10]), ("whole", files)):
        given = [*gold, "--workers", options.workers, "--unlabelled", *some]
        run = measure(*OARLOCK, "run", *given, "-o", work / name, memory=True)
        words = sum(len(file.read_text().split()) for file in some)
        print(f"{words:,} words: {run.seconds:.0f} s, {run.total_memory / 1e6:.0f} MB", flush=True)


TASKS = {"banking": banking, "bc5cdr": bc5cdr}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds each corpus's folder")
    everything, sides = [*TASKS, "memory"], ["gold", "none", "encoder"]
    parser.add_argument("--only", nargs="+", choices=everything, default=everything)
    parser.add_argument("--sides", nargs="+", choices=sides, default=sides)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="a folder in which the models stay")
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.only:
            for seed in options.seeds if name in TASKS else [0]:
                (work := (options.keep or Path(scratch)) / f"{name}-{seed}").mkdir(
                    0o777, True, True
                )
                if name in TASKS:
                    compare(name, options, work, seed)
                else:
                    memory(options, work)


if __name__ == "__main__":
    main()
