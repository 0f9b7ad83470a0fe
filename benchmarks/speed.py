"""Oarlock beside its peers: each side in turn, for several rounds, as whole processes."""

import argparse
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import median

import commands
import encoders
import predicting
import preprocessing
import scaling
import training
from measuring import PROGRAMS, SAMPLES, Measurement, Row, machine, matrix_rate, of_checkout
from profiles import share_of_products

RELEASE = ", the release"
ROWS = {
    **{name: partial(training.rows, name) for name in training.STEPS},
    **{name: partial(encoders.rows, plan) for name, plan in encoders.PLANS.items()},
    "steps": scaling.step_rows,
    "conllu": preprocessing.conllu_rows,
    "jsonl": preprocessing.jsonl_rows,
    **{f"evaluate-{name}": partial(predicting.evaluate_rows, name) for name in predicting.COPIES},
    "frame": predicting.frame_rows,
    "annotate": predicting.annotate_rows,
    "allreduce": scaling.allreduce_rows,
    "help": commands.help_rows,
    "run": commands.run_rows,
    "example": commands.example_rows,
    "indonesian": commands.indonesian_rows,
}
"""Each takes the folder of corpora and one to prepare its inputs in, and yields comparisons."""


def spread(values: Sequence[float], unit: str) -> str:
    return f"{median(values):.4g} {unit} ({min(values):.4g} to {max(values):.4g})"


def compare(row: Row, rounds: int, peer_rounds: int, work: Path) -> None:
    runs: dict[str, list[Measurement]] = {name: [] for name in row.sides}
    rates = []
    for number in range(rounds):
        for name, side in list(row.sides.items())[0 if number < peer_rounds else row.peers :]:
            rates.append(matrix_rate())
            with tempfile.TemporaryDirectory(dir=work) as folder:
                runs[name].append(run := side(Path(folder)))
            print(f"  {row.title}, {name}: {run.seconds:.4g} s", file=sys.stderr, flush=True)
    print(f"\n{row.title}; {rounds} round(s); one core gave {spread(rates, 'GFLOP/s')}")
    firsts = list(runs.values())[: row.peers or 1]
    peer = min(median(run.seconds for run in found) for found in firsts)
    for name, found in runs.items():
        seconds = [run.seconds for run in found]
        memory = median(run.total_memory for run in found) / 1e6
        cells = [
            name,
            spread(seconds, "s"),
            f"{peer / median(seconds):.2f} times as fast",
            f"{memory:,.0f} MB" if memory else "",
            "; ".join(dict.fromkeys(run.remark for run in found)),
        ]
        print(" | ".join(cells), flush=True)


def profile(row: Row, work: Path) -> None:
    """Run each side of this version of Oarlock once more, under the profiler."""
    for name, side in list(row.sides.items())[row.peers :]:
        if RELEASE in name:
            continue
        with tempfile.TemporaryDirectory(dir=work) as folder, tempfile.NamedTemporaryFile() as file:
            SAMPLES.append(Path(file.name))
            side(Path(folder))
            if SAMPLES.pop().stat().st_size:
                share = share_of_products(Path(file.name))
                print(f"{row.title}, {name}: {share:.0%} in matrix products", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds each corpus's folder")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-rounds", type=int, help="fewer rounds for the slow peers")
    parser.add_argument("--work", help="a folder that keeps the prepared inputs for the next time")
    parser.add_argument("--release", type=Path, help="a checkout of a release, to run in turn too")
    parser.add_argument("--sides", default="", help="run only the sides that match this pattern")
    parser.add_argument("--profile", action="store_true", help="add a run under py-spy")
    options = parser.parse_args()
    if options.release:
        PROGRAMS[RELEASE] = of_checkout(options.release)
    print(machine())
    with nullcontext(options.work) if options.work else tempfile.TemporaryDirectory() as folder:
        work = Path(folder).resolve()
        work.mkdir(parents=True, exist_ok=True)
        # The first preparation creates Prefect's database, as a user's first run does.
        os.environ["PREFECT_HOME"] = str(work / "prefect")
        for name in options.only:
            for whole in ROWS[name](options.data.resolve(), work):
                row = whole.matching(options.sides)
                if options.rounds and row.sides:
                    compare(row, options.rounds, options.peer_rounds or options.rounds, work)
                if options.profile:
                    profile(row, work)


if __name__ == "__main__":
    main()
