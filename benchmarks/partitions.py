"""How busy `preprocess` keeps two workers on awkward inputs, and how it scales with size."""

import argparse
import json
import random
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from measuring import OARLOCK, machine, measure

WORKERS = 2
NEW_WORD_SHARE = 0.05


def records(seed: int, padding: int = 0) -> Iterator[str]:
    """Records of 60 words, of which one in twenty has never been seen before."""
    draw = random.Random(seed)
    usual = ["".join(draw.choices("etaoinshrdlu", k=draw.randint(3, 11))) for _ in range(3000)]
    while True:
        words = draw.choices(usual, k=60)
        for place in draw.sample(range(60), int(60 * NEW_WORD_SHARE)):
            words[place] = f"w{draw.getrandbits(40):x}"
        record = {"text": " ".join(words) + ".", "label": [[0, len(words[0]), "FIRST"]]}
        # White space around JSON costs next to nothing to read.
        yield json.dumps(record) + " " * padding + "\n"


def write(file: Path, lines: Iterator[str], megabytes: float) -> None:
    with file.open("a") as stream:
        size = 0
        while size < megabytes * 1e6:
            size += stream.write(next(lines))


def preprocess(name: str, inputs: Path, output: Path) -> tuple[float, int]:
    run = measure(*OARLOCK, "preprocess", inputs, "-o", output, "--workers", WORKERS, memory=True)
    traces = json.loads((output / "_partitions.json").read_text())
    reading = next(trace for trace in traces if trace["name"] == "Reading")
    remote = [p for p in reading["partitions"] if p["worker"] != "inline"]
    busy = "ran inline"
    if remote:
        spans = [(p["ended"] - p["seconds"] - p["setup_seconds"], p["ended"]) for p in remote]
        window = max(end for _, end in spans) - min(start for start, _ in spans)
        busy = f"workers busy {sum(end - start for start, end in spans) / window / WORKERS:.1%}"
        busy += f" of their {window:.0f} s"
    print(f"{name}: {run.seconds:.1f} s, {run.total_memory / 1e6:.0f} MB, {busy}", flush=True)
    return run.seconds, run.total_memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=100, help="of the smaller JSONL file")
    size = parser.parse_args().megabytes
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        (work / "tiny").mkdir()
        for number, line in enumerate(islice(records(0), 50_000)):
            (work / f"tiny/{number:05}.jsonl").write_text(line)
        preprocess("50,000 tiny files", work / "tiny", work / "a")

        write(work / "skewed.jsonl", records(1, padding=4500), size * 2.7)
        write(work / "skewed.jsonl", records(2), size * 0.3)
        preprocess("last tenth holds half the records", work / "skewed.jsonl", work / "b")

        results = []
        for megabytes in (size, size * 10):
            file = work / f"{megabytes}.jsonl"
            write(file, records(3), megabytes)
            results.append(preprocess(f"one file of {megabytes} MB", file, work / str(megabytes)))
        time, memory = (large / small for small, large in zip(*results, strict=True))
        print(f"ten times the data: {time:.1f} times the time, {memory:.2f} times the memory")


if __name__ == "__main__":
    main()
