"""Oarlock beside its peers: each side in turn, for several rounds, as whole processes."""

import argparse
import importlib
import tempfile
from pathlib import Path
from statistics import median

from measuring import Measurement, Row, machine

GROUPS = ("training", "scaling", "preprocessing", "predicting", "commands")
"""Modules whose `rows(data, work)` prepares its inputs in `work` and yields the comparisons."""


def compare(row: Row, rounds: int, work: Path) -> None:
    runs: dict[str, list[Measurement]] = {name: [] for name in row.sides}
    for _ in range(rounds):
        for name, side in row.sides.items():
            with tempfile.TemporaryDirectory(dir=work) as folder:
                runs[name].append(side(Path(folder)))
    print(f"\n{row.title}")
    peer = median(run.seconds for run in next(iter(runs.values())))
    for name, found in runs.items():
        seconds = [run.seconds for run in found]
        memory = median(run.total_memory for run in found) / 1e6
        cells = [
            name,
            f"{median(seconds):.4g} s ({min(seconds):.4g} to {max(seconds):.4g})",
            f"{peer / median(seconds):.2f} times as fast",
            f"{memory:,.0f} MB" if memory else "",
            "; ".join(dict.fromkeys(run.remark for run in found)),
        ]
        print(" | ".join(cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds each corpus's folder")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(machine())
    for group in options.only:
        with tempfile.TemporaryDirectory() as work:
            for row in importlib.import_module(group).rows(options.data.resolve(), Path(work)):
                compare(row, options.rounds, Path(work))


if __name__ == "__main__":
    main()
