"""A rank's peak private memory on ten times the text and the steps, beside `spacy train`'s."""

import argparse
import tempfile
from itertools import islice
from pathlib import Path

from measuring import OARLOCK, SPACY, machine, measure
from partitions import records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--docs", type=int, default=3000, help="of 61 tokens, in the smaller run")
    parser.add_argument("--steps", type=int, default=100, help="of the smaller run")
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        work, peaks = Path(scratch), {"Oarlock": [], "spaCy": []}
        measure(*SPACY, "init", "config", "-p", "ner", work / "config.cfg")
        for name, count in (("dev", 100), ("1", options.docs), ("10", options.docs * 10)):
            (work / f"{name}.jsonl").write_text("".join(islice(records(count), count)))
            measure(*OARLOCK, "export", work / f"{name}.jsonl", "-o", work / f"{name}.spacy")
        for scale in (1, 10):
            recipe = [work / "config.cfg", "--paths.train", work / f"{scale}.spacy"]
            recipe += ["--paths.dev", work / "dev.spacy", "--training.patience", 0]
            recipe += ["--training.max_steps", options.steps * scale]
            # A fixed batch size, so that only the data and the steps grow.
            recipe += ["--training.batcher.size", 250]
            ours = measure(
                *OARLOCK, "train", *recipe, "-o", work / f"o{scale}", "--ranks", 2, memory=True
            )
            theirs = measure(*SPACY, "train", *recipe, "-o", work / f"s{scale}", memory=True)
            peaks["Oarlock"].append(ours.private_memory["oarlock-rank"] / 1e6)
            peaks["spaCy"].append(theirs.private_memory["main"] / 1e6)
    for name, (small, large) in peaks.items():
        print(f"{name}: {small:.0f} MB, then {large:.0f} MB: {large / small:.2f} times")


if __name__ == "__main__":
    main()
