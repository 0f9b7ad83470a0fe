"""What `audit` finds of mistakes that were put in, what `--pick` gains, and the cost of twins."""

import argparse
import random
import sys
import tempfile
from pathlib import Path

import pandas

from measuring import OARLOCK, machine, measure

TWINS = """
import sys
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.near_duplicates import find_near_duplicates
from oarlock.storage.location import Location
corpora = [Corpus.open(Location.of(name)) for name in sys.argv[1:]]
print(len(find_near_duplicates(*corpora).positions))
"""


def audit(file: Path, spoilt: set[int], work: Path) -> None:
    """`spoilt` are the lines at which the changed records start."""
    run = measure(*OARLOCK, "audit", file, "-o", work / f"{file.stem}-audit")
    first = pandas.read_csv(work / f"{file.stem}-audit" / "suspects.csv")["line"][: len(spoilt)]
    found = first.isin(spoilt).sum()
    print(f"{file.name}: {found} of {len(spoilt)} ({found / len(spoilt):.1%}), {run.seconds:.0f} s")


def classes(data: Path, work: Path, draw: random.Random) -> None:
    table = pandas.read_csv(data / "banking77" / "train.csv")
    names, rows = (
        sorted(set(table["category"])),
        draw.sample(range(len(table)), len(table) * 3 // 100),
    )
    for row in rows:
        table.at[row, "category"] = draw.choice(
            [n for n in names if n != table.at[row, "category"]]
        )
    table.to_json(file := work / "banking77.jsonl", orient="records", lines=True)
    audit(file, {row + 1 for row in rows}, work)


def entities(data: Path, work: Path, draw: random.Random) -> None:
    text = (data / "bc5cdr" / "train.tsv").read_text()
    sentences = [block.splitlines() for block in text.strip().split("\n\n")]
    starts = [[at for at, line in enumerate(lines) if "\tB-" in line] for lines in sentences]
    chosen = set(draw.sample([n for n, some in enumerate(starts) if some], len(sentences) // 20))
    spoilt, number = set(), 1
    for index, lines in enumerate(sentences):
        if index in chosen:
            spoilt.add(number)
            at = first = draw.choice(starts[index])
            while at == first or (at < len(lines) and "\tI-" in lines[at]):
                lines[at], at = lines[at].split("\t")[0] + "\tO", at + 1
        number += len(lines) + 1
    (file := work / "bc5cdr.tsv").write_text("\n\n".join(map("\n".join, sentences)) + "\n")
    audit(file, spoilt, work)


def picking(data: Path, work: Path, draw: random.Random) -> None:
    """Both sides start from the same 1,000 texts, and share 300 more as their dev set."""
    import oarlock

    table = pandas.read_csv(data / "banking77" / "train.csv").drop_duplicates("text")
    table = table.sample(frac=1, random_state=draw.randrange(1000))
    dev, pool, test = table[:300], table[300:], data / "banking77" / "test.csv"
    chosen = pool[:1000]

    def score(labelled: pandas.DataFrame, name: str) -> float:
        # The solver named here keeps a weak start from trying a network too.
        given = {"dev": dev, "test": test, "overrides": {"oarlock.solver": "svm"}}
        return oarlock.run(train=labelled, output=work / name, **given).scores["cats_score"]

    for size in (1000, 1500, 2000, 2500):
        if size > len(chosen):
            model, file = work / "picked" / "model-best", work / "next.jsonl"
            oarlock.annotate(model, pool[["text"]], file, pick=size - len(chosen))
            picked = pandas.read_json(file, lines=True)["text"]
            chosen = pandas.concat([chosen, pool[pool["text"].isin(picked)]])
        ours = score(chosen, "picked")
        other = score(pool[:size], "random") if size > 1000 else ours
        print(
            f"{len(chosen):,} labels: picked {100 * ours:.2f}, at random {100 * other:.2f}",
            flush=True,
        )


def twins(data: Path, work: Path, draw: random.Random) -> None:
    """Each text is two of BANKING77's. A tenth of them is the test set."""
    texts = [text.split() for text in pandas.read_csv(data / "banking77" / "train.csv")["text"]]
    for size in (100_000, 1_000_000):
        for role, count in (("test", size // 10), ("train", size - size // 10)):
            lines = (" ".join(draw.choice(texts) + draw.choice(texts)) for _ in range(count))
            table = pandas.DataFrame({"text": lines})
            table.to_json(file := work / f"{role}.jsonl", orient="records", lines=True)
            measure(*OARLOCK, "preprocess", file, "-o", work / role)
        run = measure(sys.executable, "-c", TWINS, work / "test", work / "train", memory=True)
        memory = run.total_memory / 1e6
        print(
            f"{size:,} texts: {run.seconds:.1f} s, {memory:.0f} MB, {run.output.split()[-1]} twins"
        )


def main() -> None:
    rows = {one.__name__: one for one in (classes, entities, picking, twins)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds each corpus's folder")
    parser.add_argument("--only", nargs="+", choices=rows, default=list(rows))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder in which the outputs stay")
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as work:
        for name in options.only:
            rows[name](options.data, options.keep or Path(work), random.Random(options.seed))


if __name__ == "__main__":
    main()
