"""Costs that must not grow faster than the job: start-up, memory, labels, length, and a kill."""

import argparse
import json
import random
import re
import subprocess
import tempfile
import time
from itertools import islice
from pathlib import Path

import psutil
import pyarrow.dataset

from measuring import OARLOCK, SPACY, machine, measure
from partitions import records

EXAMPLE = Path(__file__).parents[1] / "examples" / "harbour" / "job.toml"


def texts(work: Path, count: int) -> Path:
    """Of 61 tokens each."""
    if not (file := work / f"{count}.jsonl").exists():
        with file.open("w") as stream:
            stream.writelines(islice(records(count), count))
    return file


def corpus(work: Path, count: int) -> Path:
    measure(*OARLOCK, "preprocess", texts(work, count), "-o", work / f"corpus-{count}")
    return work / f"corpus-{count}"


def training(work: Path, data: Path, output: Path, steps: int) -> list[object]:
    if not (config := work / "config.cfg").exists():
        measure(*SPACY, "init", "config", "-p", "ner", config)
    paths = "--paths.train", data, "--paths.dev", texts(work, 100)
    return ["train", config, "-o", output, *paths, "--training.max_steps", steps, "--restart"]


def model(work: Path) -> Path:
    if not (work / "model").exists():
        measure(*OARLOCK, *training(work, texts(work, 1000), work / "model", 50))
    return work / "model" / "model-last"


def start(work: Path) -> None:
    for count in (10_000, 1_000_000):
        run = measure(*OARLOCK, *training(work, corpus(work, count), work / "started", 1))
        first = next(at for at, line in run.lines if re.match(r"\s+0\s+0\s", line))
        print(f"{count:,} documents: the first step is scored after {first:.1f} s", flush=True)


def example(work: Path) -> None:
    for number in range(4):
        run = measure(*OARLOCK, "run", EXAMPLE, "-o", work / f"example-{number}")
        began, ended = (
            next(at for at, line in run.lines if line.startswith(words))
            for words in ("Training on", "Training: done")
        )
        first = f"first line after {run.lines[0][0]:.1f} s"
        print(
            f"The example: {run.seconds:.1f} s, training {ended - began:.1f} s, {first}", flush=True
        )


def memory(work: Path) -> None:
    peaks: dict[str, list[float]] = {}
    for count in (5000, 50_000):
        file, made, out = texts(work, count), corpus(work, count), work / f"out-{count}"
        commands = {
            "preprocess": ["preprocess", file, "-o", out / "corpus"],
            "train": training(work, made, out / "trained", 200),
            "evaluate": ["evaluate", model(work), made, "--report", out / "report.html"],
            "annotate": ["annotate", model(work), file, "-o", out / "picked.csv", "--pick", 100],
        }
        commands = {name: [*words, "--workers", 1] for name, words in commands.items()}
        commands["export"] = ["export", made, "-o", out / "all.spacy"]
        for name, words in commands.items():
            run = measure(*OARLOCK, *words, memory=True)
            peaks.setdefault(name, []).extend([run.total_memory / 1e6, run.seconds])
    for name, (small, before, large, after) in peaks.items():
        times = f"{before:.1f} s, then {after:.1f} s"
        print(f"{name}: {small:.0f} MB, then {large:.0f} MB: {large / small:.2f} times; {times}")


def labels(work: Path) -> None:
    """An untrained bag of words, which costs the same to score."""
    import spacy

    for count, docs in ((200, 4000), (2000, 4000), (200, 40_000)):
        nlp, names = spacy.blank("en"), [f"class {number}" for number in range(count)]
        settings = {
            "@architectures": "spacy.TextCatBOW.v3",
            "exclusive_classes": True,
            "length": 512,
        }
        settings.update(ngram_size=1, no_output_layer=False)
        nlp.add_pipe("textcat", config={"model": settings}).initialize(
            lambda nlp=nlp: [spacy.training.Example(nlp.make_doc("a"), nlp.make_doc("a"))],
            labels=names,
        )
        nlp.to_disk(work / "classifier")
        rows = ({"text": f"text {n}", "label": names[n % count]} for n in range(docs))
        (file := work / "classes.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        measure(*OARLOCK, "preprocess", file, "-o", work / "classes", "--format", "jsonl")
        run = measure(
            *OARLOCK, "evaluate", work / "classifier", work / "classes", "--workers", 1, memory=True
        )
        print(f"{count} labels, {docs} texts: {run.seconds:.1f} s, {run.total_memory / 1e6:.0f} MB")


def length(work: Path) -> None:
    text = " ".join(json.loads(line)["text"] for line in islice(records(0), 1800))
    spans = [[*found.span(), "FIRST"] for found in re.finditer(r"(?<=\. )\w+", text)]
    (file := work / "long.jsonl").write_text(json.dumps({"text": text, "label": spans}))
    for words in (training(work, file, work / "long", 2), ["evaluate", model(work), file]):
        run = measure(*OARLOCK, *words, "--workers", 1, memory=True)
        print(f"{words[0]}, one document of 109,800 tokens: {run.total_memory / 1e6:.0f} MB")


def kill(work: Path) -> None:
    count, output = 820_000, work / "annotated"
    command = [*OARLOCK, "annotate", model(work), texts(work, count), "-o", output, "--workers", 2]
    began, sizes, is_killed = time.perf_counter(), [], False
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as process:
        while time.sleep(2) or process.poll() is None:
            children = (own := psutil.Process(process.pid)).children()
            sizes.append(sum(one.memory_info().rss for one in [own, *children]) / 1e6)
            if len(sizes) > 30 and not is_killed:
                random.choice(children).kill()
                is_killed = True
    seconds = time.perf_counter() - began
    lines = pyarrow.dataset.dataset(output).to_table(["line"])["line"].to_pylist()
    traces = json.loads((output / "_partitions.json").read_text())
    crashes = sum(one["crashes"] for trace in traces for one in trace["partitions"])
    quarters = [
        round(max(sizes[n * len(sizes) // 4 : (n + 1) * len(sizes) // 4])) for n in range(4)
    ]
    print(f"50 million words: {seconds:.0f} s, {crashes} killed, peaks by quarter {quarters} MB")
    print(f"Every document once and in order: {lines == list(range(1, count + 1))}")


def main() -> None:
    rows = {one.__name__: one for one in (start, example, memory, labels, length, kill)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=rows, default=list(rows))
    parser.add_argument(
        "--work", type=Path, help="a folder that keeps the inputs for the next time"
    )
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as work:
        for name in options.only:
            rows[name](options.work or Path(work))


if __name__ == "__main__":
    main()
