"""The longest time without output during a training whose evaluations are slow."""

import argparse
import os
import pty
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy
import spacy
from spacy.cli.init_config import init_config
from spacy.tokens import Doc, DocBin
from spacy.vectors import Vectors

from measuring import OARLOCK, SPACY, machine, measure

SLOW = """
import time
from spacy.language import Language

@Language.component("slow")
def slow(doc):
    time.sleep(len(doc) / 2500)
    return doc
"""


def longest_pause(command: list[object], terminal: bool) -> tuple[float, str]:
    """From the command's start to its end. Also returns what it wrote."""
    reader, writer = pty.openpty() if terminal else os.pipe()
    times, output = [time.monotonic()], b""
    environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(
        list(map(str, command)), stdout=writer, stderr=writer, env=environment
    ) as process:
        os.close(writer)
        with open(reader, "rb", buffering=0) as stream, suppress(OSError):
            while more := stream.read(65536):
                times.append(time.monotonic())
                output += more
    if process.returncode:
        sys.exit(output.decode())
    return float(numpy.diff([*times, time.monotonic()]).max()), output.decode()


def documents(corpus: Path, work: Path, long: int, short: int) -> Path:
    """A dev set of some documents made of 500 sentences, and some of one."""
    docs = list(DocBin().from_disk(corpus).get_docs(spacy.blank("en").vocab))
    joined = [Doc.from_docs(docs[n * 500 : n * 500 + 500]) for n in range(long)]
    DocBin(docs=joined + docs[-short:]).to_disk(work / "dev.spacy")
    return work / "dev.spacy"


def slow_component(corpus: Path, work: Path) -> list[object]:
    config = init_config(lang="en", pipeline=["ner"])
    config["nlp"]["pipeline"].append("slow")
    config["components"]["slow"] = {"factory": "slow"}
    config.to_disk(work / "config.cfg")
    (work / "code.py").write_text(SLOW)
    return [
        "--paths.dev",
        documents(corpus, work, 4, 1496),
        "--code",
        work / "code.py",
        "--training.max_steps",
        20,
    ]


def large_model(corpus: Path, work: Path) -> list[object]:
    nlp = spacy.blank("en")
    rows = numpy.random.default_rng(0).random((25_000, 5000), "float32")
    nlp.vocab.vectors = Vectors(
        strings=nlp.vocab.strings, data=rows, keys=list(map(str, range(len(rows))))
    )
    nlp.to_disk(work / "vectors")
    init_config(lang="en", pipeline=["ner"]).to_disk(work / "config.cfg")
    return [
        "--paths.dev",
        documents(corpus, work, 0, 34),
        "--paths.vectors",
        work / "vectors",
        "--training.max_steps",
        20,
    ]


def distilbert(corpus: Path, work: Path) -> list[object]:
    config = init_config(lang="en", pipeline=["ner"], gpu=True)
    config["components"]["transformer"]["model"]["name"] = "distilbert/distilbert-base-uncased"
    config["training"]["batcher"]["size"] = 200
    config.to_disk(work / "config.cfg")
    return ["--paths.dev", documents(corpus, work, 0, 500), "--training.max_steps", 4]


def spare_worker(corpus: Path, work: Path) -> list[object]:
    init_config(lang="en", pipeline=["ner"]).to_disk(work / "config.cfg")
    return ["--paths.dev", documents(corpus, work, 0, 1000), "--training.max_steps", 1000]


CASES: dict[str, Callable[[Path, Path], list[object]]] = {
    case.__name__: case for case in (slow_component, large_model, distilbert, spare_worker)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="at least 3,500 sentences with entities")
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--storage", help="a folder for the output, such as one on a slow disk")
    options = parser.parse_args()
    print(machine())
    with (
        tempfile.TemporaryDirectory() as scratch,
        tempfile.TemporaryDirectory(dir=options.storage) as out,
    ):
        work = Path(scratch)
        measure(*OARLOCK, "export", options.data, "-o", work / "train.spacy")
        recipe = ["train", work / "config.cfg", "--paths.train", work / "train.spacy"]
        recipe += CASES[options.case](work / "train.spacy", work)
        runs = {
            "Oarlock, terminal": (OARLOCK, True),
            "Oarlock, log": (OARLOCK, False),
            "spaCy, terminal": (SPACY, True),
        }
        if options.case == "spare_worker":
            runs = {"Oarlock, log": (OARLOCK, False)}
            recipe += ["--ranks", 1, "--workers", 2]
        for number, (name, (program, terminal)) in enumerate(runs.items()):
            pause, said = longest_pause([*program, *recipe, "-o", f"{out}/{number}"], terminal)
            print(
                f"{name}: {pause:.1f} s",
                *re.findall(r"Time spent: [^\r\n]*", said)[-1:],
                flush=True,
            )


if __name__ == "__main__":
    main()
