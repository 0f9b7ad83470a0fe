"""What `drift` and `--by` cost, and how often `drift` raises an alarm on real text."""

import argparse
import json
import logging
import random
import tempfile
from collections.abc import Callable
from pathlib import Path

import oarlock
from measuring import OARLOCK, machine, measure
from oarlock.runtime.cluster import in_one_process
from recipes import CORPORA

TASKS = ("banking77", "bc5cdr", "prodigy_fashion_brands")
Records = list[dict]


def save(records: Records, file: Path) -> Path:
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def records_of(name: str, data: Path, work: Path) -> Records:
    """All the records of a corpus's files, in their order."""
    task = CORPORA[name]
    files = [data / task.folder / file for file in task.files if file]
    oarlock.export(files, file := work / f"{name}.jsonl")
    return [json.loads(line) for line in file.read_text().splitlines()]


def shuffled(records: Records, run: int, seed: int) -> Records:
    """The records in another order, in which so many neighbours stay together."""
    runs = [records[at : at + run] for at in range(0, len(records), run)]
    random.Random(seed).shuffle(runs)
    return [record for some in runs for record in some]


def trained(records: Records, name: str, work: Path) -> tuple[Path, Records]:
    """A model of a third of the records, which is tested on a tenth, and the other records."""
    third, tenth = len(records) // 3, len(records) // 10
    sets = {"train": records[:third], "test": records[third : third + tenth]}
    files = {role: save(some, work / f"{role}.jsonl") for role, some in sets.items()}
    steps = {} if name == "banking77" else {"training.max_steps": 600}
    oarlock.run(**files, output=work / "out", overrides=steps, restart=True)
    return work / "out", records[third + tenth :]


def alarms(name: str, records: Records, other: Records, work: Path, runs: int) -> None:
    """Sentences of BC5CDR are drawn in runs, as they come from one abstract."""
    run = 10 if name == "bc5cdr" else 1
    kinds: dict[str, Callable[[Records], Records]] = {
        "the same kind": lambda some: some,
        "a fifth from another corpus": lambda some: (
            some[len(some) // 5 :] + other[: len(some) // 5]
        ),
    }
    counts = dict.fromkeys(kinds, 0)
    for seed in range(4):
        out, rest = trained(shuffled(records, run, seed), name, work)
        for draw in range(runs // 4):
            some = shuffled(rest, run, draw)[: (100, 300, 1000)[draw % 3]]
            for kind, change in kinds.items():
                texts = save([{"text": one["text"]} for one in change(some)], work / "new.jsonl")
                counts[kind] += oarlock.drift(out, texts).drifted
    said = "; ".join(f"{kind}: {count}" for kind, count in counts.items())
    print(f"{name}, alarms in {runs // 4 * 4} runs on 100 to 1,000 texts: {said}", flush=True)


def costs(name: str, records: Records, work: Path) -> None:
    out, rest = trained(shuffled(records, 1, 0), name, work)
    evaluate = [*OARLOCK, "evaluate", out / "model-best", work / "texts.jsonl", "--workers", 1]
    commands = {
        "evaluate": evaluate,
        "--by 5 values": [*evaluate, "--by", "few"],
        "--by 1,000 values": [*evaluate, "--by", "many"],
        "drift": [*OARLOCK, "drift", out, work / "texts.jsonl", "--workers", 1],
    }
    for docs in (5000, 50_000):
        copies = (rest[at % len(rest)] | {"few": at % 5, "many": at % 1000} for at in range(docs))
        numbered = [{**one, "text": f"{one['text']} {at}"} for at, one in enumerate(copies)]
        save(
            [{key: one[key] for key in one if key != "tokens"} for one in numbered],
            work / "texts.jsonl",
        )
        rounds = [
            {side: measure(*one, memory=True) for side, one in commands.items()} for _ in range(3)
        ]
        for side in commands:
            seconds = min(one[side].seconds for one in rounds)
            memory = max(one[side].total_memory for one in rounds) / 1e6
            print(
                f"{name}, {docs:,} documents, {side}: {seconds:.2f} s, {memory:.0f} MB", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds each corpus's folder")
    parser.add_argument("what", choices=["alarms", "costs"])
    parser.add_argument("--only", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--runs", type=int, default=60)
    options = parser.parse_args()
    logging.getLogger("oarlock").setLevel(logging.ERROR)
    print(machine())
    with tempfile.TemporaryDirectory() as folder, in_one_process():
        work = Path(folder)
        for name in options.only:
            records = records_of(name, options.data, work)
            if options.what == "costs":
                costs(name, records, work)
            else:
                alarms(name, records, records_of("wnut17", options.data, work), work, options.runs)


if __name__ == "__main__":
    main()
