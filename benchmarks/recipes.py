"""`oarlock run` with no options on each corpus, beside a release, a baseline and `spacy train`.

Every spaCy model is scored by today's `oarlock evaluate`, so all are scored in one way.
"""

import argparse
import csv
import json
import random
import tempfile
from pathlib import Path

from baselines import crf, scikit_learn
from measuring import OARLOCK, SPACY, machine, measure, of_checkout
from tasks import TASKS, Task

SCORES = ("cats_score", "ents_f", "tag_acc", "dep_las", "sents_f")


def _task(folder: str, lang: str, pipeline: str, *files: str | None) -> Task:
    return Task(folder, (*files, None, None)[:3], lang, pipeline, SCORES)


def _prodigy(name: str, pipeline: str) -> Task:
    files = f"{name}_training.jsonl", None, f"{name}_eval.jsonl"
    return _task(f"prodigy_{name}", "en", pipeline, *files)


CORPORA = {
    task.folder: task
    for task in (
        TASKS["banking77"],
        _prodigy("docs_issues", "textcat_multilabel"),
        TASKS["afrikaans_all"],
        _task("ud_english_pud", "en", TASKS["afrikaans_all"].pipeline, "en_pud-ud-test.conllu"),
        TASKS["bc5cdr"],
        TASKS["wnut17"],
        TASKS["danish"],
        _task("uner_english_pud", "en", "ner", "en_pud-ud-test.iob2"),
        _prodigy("fashion_brands", "ner"),
        _task("brat_anem", "en", "ner", "."),
        _task("doccano_bsner", "tn", "ner", "admin.jsonl"),
    )
}


def scored(model: Path, corpus: Path) -> str:
    file = model.parent / "scores.json"
    measure(*OARLOCK, "evaluate", model, corpus, "--output", file, "--workers", 1)
    found = json.loads(file.read_text())
    return ", ".join(
        f"{key} {100 * found[key]:.2f}" for key in SCORES if found.get(key) is not None
    )


def with_rows(count: int, inputs: list[object], work: Path, seed: int) -> list[object]:
    """The same options, with only so many rows of the training table."""
    with Path(str(inputs[1])).open(newline="") as stream:
        header, *rows = csv.reader(stream)
    work.mkdir(parents=True, exist_ok=True)
    with (file := work / "rows.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([header, *random.Random(seed).sample(rows, count)])
    return [inputs[0], file, *inputs[2:]]


def compare(task: Task, options: argparse.Namespace, work: Path, seed: int) -> None:
    given = [*task.inputs(options.data.resolve()), "--workers", options.workers]
    if options.rows:
        given = with_rows(options.rows, given, work, seed)
    overrides = ["--system.seed", seed]
    is_first = seed == options.seeds[0]
    if options.steps and not task.pipeline.startswith("textcat"):
        overrides += ["--training.max_steps", options.steps]
    sides = {"Oarlock": OARLOCK}
    if options.release and is_first:
        sides["The release"] = of_checkout(options.release)
    corpora = work / "Oarlock" / "corpus"
    test = corpora / ("test" if task.files[2] else "dev")

    def show(name: str, result: str) -> None:
        print(f"{task.folder} ({test.name}), seed {seed}, {name}: {result}", flush=True)

    for name, program in sides.items():
        seconds = measure(*program, "run", *given, *overrides, "-o", work / name).seconds
        show(name, f"{seconds:.0f} s, {scored(work / name / 'model-best', test)}")
    # A baseline has no use for a held-out dev set, and learns that too.
    train = [corpora / "train", *([corpora / "dev"] if task.files[2] and not task.files[1] else [])]
    if task.pipeline.startswith("textcat") and (is_first or options.rows):
        show("scikit-learn", scikit_learn(train, test))
    if task.pipeline == "ner" and is_first:
        show("CRF", crf(train, test))
    if options.spacy:
        settings = [config := work / "config.cfg", *overrides]
        measure(*SPACY, "init", "config", "-F", "-l", task.lang, "-p", task.pipeline, config)
        for role in ("train", "dev"):
            measure(*OARLOCK, "export", corpora / role, "-o", file := work / f"{role}.spacy")
            settings += [f"--paths.{role}", file]
        seconds = measure(*SPACY, "train", *settings, "-o", work / "spacy").seconds
        show("spacy train", f"{seconds:.0f} s, {scored(work / 'spacy' / 'model-best', test)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds each corpus's folder")
    parser.add_argument("--only", nargs="+", choices=CORPORA, default=list(CORPORA))
    parser.add_argument(
        "--release", type=Path, help="a checkout of an earlier release, for the first seed"
    )
    parser.add_argument("--spacy", action="store_true", help="add `spacy train`, which takes hours")
    parser.add_argument("--steps", type=int, help="a limit for all but the classifiers")
    parser.add_argument("--rows", type=int, help="train on so many rows of a table, drawn by seed")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="a folder in which the models stay")
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as work:
        for name in options.only:
            for seed in options.seeds:
                folder = (options.keep or Path(work)) / f"{name}-{options.rows or 'all'}-{seed}"
                compare(CORPORA[name], options, folder, seed)


if __name__ == "__main__":
    main()
