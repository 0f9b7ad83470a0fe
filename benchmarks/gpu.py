"""The GPU tests, then Oarlock beside spaCy on one GPU, then training on 1 to 16 cores."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from spacy.tokens import DocBin
from spacy.vocab import Vocab

import encoders
import scaling
from measuring import OARLOCK, SPACY, Measurement, Row, machine
from oarlock.runtime.child import usable_cores
from speed import compare
from tasks import ROLES, TASKS

TESTS = [
    sys.executable,
    "-m",
    "pytest",
    "-q",
    "-m",
    "gpu",
    "-n",
    "3",
    "--dist",
    "loadfile",
    "tests/gpu",
]
STEPS, SMALL_STEPS, DEV_DOCS, PREDICTED_DOCS, WORDS = 120, 600, 200, 9000, 4000


def rows(options: argparse.Namespace, work: Path) -> Iterator[Row]:
    def scaled(size: int) -> int:
        return max(round(size * options.scale), 2)

    ready = TASKS["bc5cdr"].prepare(options.data, work)
    files = (DocBin().from_disk(ready / f"{role}.spacy") for role in ROLES)
    docs = [doc for file in files for doc in file.get_docs(Vocab())]
    DocBin(docs=docs[: scaled(PREDICTED_DOCS)]).to_disk(ready / "predicted.spacy")
    plan = encoders.Plan(options.encoder, scaled(STEPS), scaled(DEV_DOCS), True, "predicted.spacy")
    yield from encoders.rows(plan, options.data, work)

    plan, config = replace(plan, steps=scaled(SMALL_STEPS)), ready / "config.cfg"
    training = partial(encoders.train, plan, config, ready)
    sides = {"spacy train": partial(training, SPACY, []), "Oarlock": partial(training, OARLOCK, [])}
    yield Row(f"Train the efficiency NER on a GPU, {plan.steps:,} steps", sides)

    def on_cores(ranks: int, folder: Path) -> Measurement:
        corpus, steps = ready / "corpus/train", scaled(scaling.STEPS // 2)
        return Measurement(scaling.step(config, corpus, WORDS, ranks, folder, steps)[1])

    counts = [count for count in (1, 2, 4, 8, 16) if count <= usable_cores()]
    yield Row(
        f"A step of {WORDS:,} words on CPUs", {f"{n} rank(s)": partial(on_cores, n) for n in counts}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds bc5cdr")
    parser.add_argument(
        "encoder", help="a Hugging Face model's folder or name, such as roberta-base"
    )
    parser.add_argument("--scale", type=float, default=1, help="multiplies the steps and documents")
    parser.add_argument("--minutes", type=float, default=8, help="no row is begun after this long")
    options, began = parser.parse_args(), time.monotonic()
    options.data = options.data.resolve()
    print(machine(), flush=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(TESTS, cwd=Path(__file__).parents[1]) as tests,
    ):
        # The data is prepared while the tests run, and nothing is timed until they have ended.
        for row in rows(options, Path(folder)):
            tests.wait()
            if time.monotonic() - began < 60 * options.minutes:
                compare(row, 1, Path(folder))
            else:
                print(f"\n{row.title}: left out, because --minutes have passed.")
    verdict = "FAILED" if tests.returncode else "passed"
    print(f"\nThe GPU tests {verdict}. All of this took {time.monotonic() - began:.0f} s.")
    sys.exit(tests.returncode)


if __name__ == "__main__":
    main()
