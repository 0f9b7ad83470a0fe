"""`oarlock run` with no options on each corpus, beside a release, scikit-learn and `spacy train`.

Every spaCy model is scored by today's `oarlock evaluate`, so all are scored in one way.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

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


def scikit_learn(train: Path, test: Path) -> str:
    """TF-IDF of words and a linear SVM, both with their defaults."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.metrics import f1_score, roc_auc_score
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    from oarlock.corpus.manifest import Corpus
    from oarlock.storage.location import Location

    def read(folder: Path) -> tuple[list[str], list[str]]:
        rows = list(Corpus.open(Location.of(folder)).rows(["text", "cats"]))
        best = (max(row["cats"], key=lambda cat: cat["value"]) for row in rows)
        return [row["text"] for row in rows], [cat["label"] * (cat["value"] > 0) for cat in best]

    learnt, (texts, classes), start = read(train), read(test), time.perf_counter()
    model = make_pipeline(TfidfVectorizer(), LinearSVC()).fit(*learnt)
    if "" in classes:  # One label that holds or not, which spaCy scores by AUC.
        score = roc_auc_score(classes, model.decision_function(texts))
    else:
        score = f1_score(classes, model.predict(texts), average="macro")
    return f"{time.perf_counter() - start:.0f} s, cats_score {100 * score:.2f}"


def compare(task: Task, options: argparse.Namespace, work: Path) -> None:
    given = [*task.inputs(options.data.resolve()), "--workers", options.workers]
    overrides = ["--system.seed", options.seed]
    if options.steps and not task.pipeline.startswith("textcat"):
        overrides += ["--training.max_steps", options.steps]
    sides = {"Oarlock": OARLOCK}
    if options.release:
        sides["The release"] = of_checkout(options.release)
    corpora = work / "Oarlock" / "corpus"
    test = corpora / ("test" if task.files[2] else "dev")

    def show(name: str, result: str) -> None:
        print(f"{task.folder} ({test.name}), {name}: {result}", flush=True)

    for name, program in sides.items():
        seconds = measure(*program, "run", *given, *overrides, "-o", work / name).seconds
        show(name, f"{seconds:.0f} s, {scored(work / name / 'model-best', test)}")
    if task.pipeline.startswith("textcat"):
        show("scikit-learn", scikit_learn(corpora / "train", test))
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
    parser.add_argument("--release", type=Path, help="a checkout of an earlier release")
    parser.add_argument("--spacy", action="store_true", help="add `spacy train`, which takes hours")
    parser.add_argument("--steps", type=int, help="a limit for all but the classifiers")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="a folder in which the models stay")
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as work:
        for name in options.only:
            compare(CORPORA[name], options, (options.keep or Path(work)) / f"{name}-{options.seed}")


if __name__ == "__main__":
    main()
