"""`run --base` beside plain `spacy train` from the same base: the new label, and the old ones."""

import argparse
import json
import tempfile
from pathlib import Path

import spacy

from measuring import OARLOCK, SPACY, machine, measure

CHARACTERS = 4000
"""Taken from the start of each address."""


def entities(model: str | Path, texts: list[str], labels: set[str]) -> set[tuple]:
    docs = spacy.load(model).pipe(texts, batch_size=8)
    found = {
        (n, e.start_char, e.end_char, e.label_) for n, doc in enumerate(docs) for e in doc.ents
    }
    return {entity for entity in found if entity[3] in labels}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds prodigy_fashion_brands and sotu")
    parser.add_argument("base", help="en_core_web_sm, as a package or a folder")
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    files = options.data / "prodigy_fashion_brands"
    train, test = files / "fashion_brands_training.jsonl", files / "fashion_brands_eval.jsonl"
    steps = ["--training.max_steps", options.steps]
    print(f"{machine()}; {options.steps} steps")
    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs = Path(scratch, "ours"), Path(scratch, "theirs")
        measure(
            *OARLOCK,
            "run",
            "--base",
            options.base,
            "--train",
            train,
            "--test",
            test,
            "-o",
            ours,
            *steps,
        )
        data = {role: Path(scratch, f"{role}.spacy") for role in ("train", "dev", "test")}
        for role, file in data.items():
            measure(*OARLOCK, "export", ours / "corpus" / role, "-o", file)
        paths = ["--paths.train", data["train"], "--paths.dev", data["dev"]]
        measure(*SPACY, "train", ours / "config.cfg", "-o", theirs, *paths, *steps)

        texts = [file.read_text()[:CHARACTERS] for file in sorted(options.data.glob("sotu/*.txt"))]
        labels = set(spacy.load(options.base).get_pipe("ner").labels)
        before = entities(options.base, texts, labels)
        for name, folder in (("Oarlock", ours), ("spaCy", theirs)):
            scores = Path(scratch, f"{name}.json")
            measure(
                *SPACY, "benchmark", "accuracy", folder / "model-best", data["test"], "-o", scores
            )
            new = json.loads(scores.read_text())["ents_per_type"]["FASHION_BRAND"]["f"]
            after = entities(folder / "model-best", texts, labels)
            agreement = 2 * len(before & after) / (len(before) + len(after))
            print(f"{name}: new label F {100 * new:.1f}; old labels agree, F {100 * agreement:.1f}")


if __name__ == "__main__":
    main()
