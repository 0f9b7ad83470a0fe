"""Test scores over several seeds: `oarlock train` on two ranks or on GPUs, beside `spacy train`."""

import argparse
import tempfile
from pathlib import Path

from measuring import OARLOCK, SPACY, machine
from tasks import TASKS
from training import train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds each corpus's folder")
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--gpus", type=int, default=0, help="beside spaCy's --gpu-id 0")
    parser.add_argument("--no-peer", action="store_true", help="spaCy's scores are repeatable")
    options = parser.parse_args()
    ours = ["--gpus", options.gpus] if options.gpus else ["--workers", 2, "--ranks", 2]
    sides = {"Oarlock": (OARLOCK, ours)}
    if not options.no_peer:
        sides["spaCy"] = SPACY, ["--gpu-id", 0 if options.gpus else -1]
    print(f"{options.task}, {options.steps} steps; {machine()}")
    with tempfile.TemporaryDirectory() as work:
        task = TASKS[options.task]
        ready = task.prepare(options.data.resolve(), Path(work))
        for seed in range(options.seeds):
            for name, (program, own) in sides.items():
                output = Path(work, f"{name}-{seed}")
                run = train(task, ready, options.steps, seed, program, own, output)
                print(f"{name}, seed {seed}: {run.seconds:.0f} s, {run.remark}", flush=True)


if __name__ == "__main__":
    main()
