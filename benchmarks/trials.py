"""Eight equal trials of `oarlock tune` on BC5CDR, on one worker and on two."""

import argparse
import csv
import tempfile
from pathlib import Path

from measuring import OARLOCK, machine, measure
from tasks import TASKS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds each corpus's folder")
    parser.add_argument("--steps", type=int, default=400)
    options = parser.parse_args()
    search = ["--try", "training.dropout=0.1,0.2", "--seeds", 4]
    search += ["--training.max_steps", options.steps, *TASKS["bc5cdr"].inputs(options.data)]
    print(machine())
    for workers in (1, 2):
        with tempfile.TemporaryDirectory() as work:
            run = measure(*OARLOCK, "tune", *search, "--workers", workers, "-o", work)
            with Path(work, "trials.csv").open() as stream:
                scores = [row["score"] for row in csv.DictReader(stream)]
        during = [at for at, line in run.lines if line.startswith("Trials")]
        print(f"{workers} at once: {run.seconds:.0f} s, trials {during[-1] - during[0]:.0f} s")
        print(f"  {' '.join(scores)}", flush=True)


if __name__ == "__main__":
    main()
