"""`oarlock evaluate` and `annotate` beside spaCy's ways. The second needs `en_core_web_sm`."""

import json
import sys
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from measuring import OARLOCK, PROGRAMS, SPACY, Measurement, Row, measure, prepared
from tasks import TASKS

COPIES = {"bc5cdr": 3, "danish": 10}
"""Of a whole corpus, which make a million words."""
MODEL = "en_core_web_sm"
PIPE = """
import pathlib, sys, spacy
from spacy.tokens import DocBin
model, folder, processes, output = sys.argv[1:]
texts = [file.read_text("utf-8") for file in sorted(pathlib.Path(folder).glob("*.txt"))]
# With the default batch size, one process would get all of these long texts.
docs = DocBin(docs=spacy.load(model).pipe(texts, n_process=int(processes), batch_size=1))
docs.to_disk(output)
print(sum(map(len, docs.tokens)))
"""
FRAME = """
import functools, pathlib, re, sys, dask.dataframe, distributed, pandas

@functools.cache
def loaded(name):
    import spacy
    return spacy.load(name)

def by_hand(frame, name):
    import frame as module  # Dask would send the cache along with a function of __main__.
    docs = module.loaded(name).pipe(frame["text"], batch_size=64)
    return frame.assign(ents=[[(e.start_char, e.end_char, e.label_) for e in d.ents] for d in docs])

if __name__ == "__main__":
    model, folder, side = sys.argv[1:]
    files = sorted(pathlib.Path(folder).glob("*.txt"))[::3]
    texts = [one for file in files for one in re.split(r"(?<=\\.) ", file.read_text("utf-8"))]
    frame = dask.dataframe.from_pandas(pandas.DataFrame({"text": texts}), 16)
    with distributed.Client(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0"):
        if side == "oarlock":
            import oarlock
            frame = oarlock.annotate(model, frame)
        else:
            frame = frame.map_partitions(by_hand, model, meta=frame._meta.assign(ents=None))
        print(len(texts), "texts,", frame.compute()["ents"].map(len).sum(), "entities")
"""


def evaluate(command: list, folder: Path) -> Measurement:
    run = measure(*command, "--output", folder / "scores.json", memory=True)
    run.remark = f"F {100 * json.loads((folder / 'scores.json').read_text())['ents_f']:.4f}"
    return run


def pipe(texts: Path, processes: int, folder: Path) -> Measurement:
    run = measure(sys.executable, "-c", PIPE, MODEL, texts, processes, folder / "out", memory=True)
    run.remark = f"{int(run.output.split()[-1]):,} tokens"
    return run


def annotate(program: list, texts: Path, folder: Path) -> Measurement:
    options = "-o", folder / "out", "--workers", 2, "--json"
    run = measure(*program, "annotate", MODEL, texts, *options, memory=True)
    summary = next(line for line in run.output.splitlines() if line.startswith("{"))
    run.remark = f"{json.loads(summary)['tokens']:,} tokens"
    return run


def prepare_million(name: str, data: Path, config: Path, work: Path) -> None:
    task, corpus, docs = TASKS[name], work / "million", work / "million.spacy"
    files = [data / task.folder / str(name) for name in task.files]
    short = "--training.max_steps", 400, "--corpora.dev.limit", 100
    paths = "--paths.train", files[0], "--paths.dev", files[1]
    measure(*OARLOCK, "train", config, "-o", work, *paths, *short)
    whole = work / f"million{files[0].suffix}"
    whole.write_bytes(b"\n".join(map(Path.read_bytes, files * COPIES[name])))
    measure(*OARLOCK, "preprocess", whole, "-o", corpus)
    measure(*OARLOCK, "export", corpus, "-o", docs)


def evaluate_rows(name: str, data: Path, work: Path) -> Iterator[Row]:
    config = TASKS[name].prepare(data, work) / "config.cfg"
    ready = prepared(work / f"million-{name}", partial(prepare_million, name, data, config))
    model, docs = ready / "model-last", ready / "million.spacy"
    commands = {"spacy benchmark accuracy": [*SPACY, "benchmark", "accuracy", model, docs]}
    for version, program in PROGRAMS.items():
        commands[f"2 workers{version}"] = [*program, "evaluate", model, docs, "--workers", 2]
    sides = {name: partial(evaluate, command) for name, command in commands.items()}
    yield Row(f"Evaluate NER on a million words of {name}", sides)


def annotate_rows(data: Path, work: Path) -> Iterator[Row]:
    if not find_spec(MODEL):
        print(f"\nAnnotating is left out, because {MODEL} is not installed.")
        return
    texts = data / "sotu"
    sides = {"nlp.pipe, 2 processes": partial(pipe, texts, 2)}
    for version, program in PROGRAMS.items():
        sides[f"2 workers{version}"] = partial(annotate, program, texts)
    yield Row(f"Annotate sotu with {MODEL}", sides)


def frame_rows(data: Path, work: Path) -> Iterator[Row]:
    """The sentences of every third address, on two Dask workers."""
    (work / "frame.py").write_text(FRAME)

    def side(name: str, _: Path) -> Measurement:
        run = measure(sys.executable, work / "frame.py", MODEL, data / "sotu", name, memory=True)
        run.remark = next(line for line in run.output.splitlines() if line.endswith("entities"))
        return run

    sides = {"map_partitions": partial(side, "by hand"), "Oarlock": partial(side, "oarlock")}
    yield Row(f"Annotate a Dask DataFrame with {MODEL}", sides)
