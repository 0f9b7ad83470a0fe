"""A script for release 0.1.0. It makes a corpus, a table and a checkpoint, or reuses them."""

import dataclasses
import json
import sys
from pathlib import Path

import pyarrow.compute as pc

import oarlock


def lengths(batch):
    return {"length": pc.utf8_length(batch["text"])}


def main(steps):
    one = {"workers": 1, "client": None}
    cpu = {"gpus": None, "gpu_id": -1, **one}
    corpus = oarlock.preprocess(
        [Path("train.spacy")],
        Path("corpus"),
        lang="en",
        rename={"LOC": "PLACE"},
        drop_labels=["ORG"],
        dedupe=True,
        max_tokens=500,
        **one,
    )
    oarlock.preprocess("dev.spacy", "dev-corpus", rename={"LOC": "PLACE"}, **one)
    table = oarlock.map(lengths, "corpus", "table", batch_size=50, version="1", **one)
    overrides = {"paths.train": Path("corpus"), "paths.dev": "dev-corpus"}
    overrides["training.max_steps"] = steps
    trained = oarlock.train("config.cfg", "trained", overrides=overrides, ranks=2, keep=2, **cpu)
    model = trained.model_last
    results = {
        "preprocess": corpus,
        "map": table,
        "train": trained,
        "evaluate": oarlock.evaluate(model, "dev-corpus", "scores.json", report="r.html", **cpu),
        "compare": oarlock.compare(model, trained.model_best, ["dev-corpus"], show=1, **cpu),
        "annotate": oarlock.annotate(model, "dev.spacy", "annotated", strict=True, **cpu),
        "export": oarlock.export("corpus", "corpus.jsonl", lang="en"),
    }
    return {name: dataclasses.asdict(result) for name, result in results.items()}


if __name__ == "__main__":
    print(json.dumps(main(int(sys.argv[1]))))
