"""`oarlock evaluate` and `annotate` beside spaCy's ways. The second needs `en_core_web_sm`."""

import json
import sys
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from measuring import OARLOCK, SPACY, Measurement, Row, measure, prepared
from tasks import TASKS

COPIES = 3
"""Of all of BC5CDR, which make a million words."""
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


def evaluate(command: list, folder: Path) -> Measurement:
    run = measure(*command, "--output", folder / "scores.json", memory=True)
    run.remark = f"F {100 * json.loads((folder / 'scores.json').read_text())['ents_f']:.4f}"
    return run


def pipe(texts: Path, processes: int, folder: Path) -> Measurement:
    run = measure(sys.executable, "-c", PIPE, MODEL, texts, processes, folder / "out", memory=True)
    run.remark = f"{int(run.output.split()[-1]):,} tokens"
    return run


def annotate(texts: Path, workers: int, folder: Path) -> Measurement:
    options = "-o", folder / "out", "--workers", workers, "--json"
    run = measure(*OARLOCK, "annotate", MODEL, texts, *options, memory=True)
    run.remark = f"{json.loads(run.output.splitlines()[-1])['tokens']:,} tokens"
    return run


def prepare_million(data: Path, config: Path, work: Path) -> None:
    task, corpus, docs = TASKS["bc5cdr"], work / "million", work / "million.spacy"
    files = [data / task.folder / str(name) for name in task.files]
    short = "--training.max_steps", 400, "--corpora.dev.limit", 100
    paths = "--paths.train", files[0], "--paths.dev", files[1]
    measure(*OARLOCK, "train", config, "-o", work, *paths, *short)
    (work / "million.tsv").write_bytes(b"\n".join(map(Path.read_bytes, files * COPIES)))
    measure(*OARLOCK, "preprocess", work / "million.tsv", "-o", corpus)
    measure(*OARLOCK, "export", corpus, "-o", docs)


def evaluate_rows(data: Path, work: Path) -> Iterator[Row]:
    config = TASKS["bc5cdr"].prepare(data, work) / "config.cfg"
    ready = prepared(work / "million", partial(prepare_million, data, config))
    model, corpus, docs = ready / "model-last", ready / "million", ready / "million.spacy"
    ours = [*OARLOCK, "evaluate", model, corpus, "--workers"]
    commands = {
        "spacy benchmark accuracy": [*SPACY, "benchmark", "accuracy", model, docs],
        "1 worker": [*ours, 1],
        "2 workers": [*ours, 2],
    }
    sides = {name: partial(evaluate, command) for name, command in commands.items()}
    yield Row("Evaluate NER on a million words", sides)


def annotate_rows(data: Path, work: Path) -> Iterator[Row]:
    if not find_spec(MODEL):
        print(f"\nAnnotating is left out, because {MODEL} is not installed.")
        return
    texts = data / "sotu"
    yield Row(
        f"Annotate sotu with {MODEL}",
        {
            "nlp.pipe, 2 processes": partial(pipe, texts, 2),
            "nlp.pipe, 1 process": partial(pipe, texts, 1),
            "1 worker": partial(annotate, texts, 1),
            "2 workers": partial(annotate, texts, 2),
        },
    )
