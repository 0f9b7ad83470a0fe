"""Data that grows from night to night, and what must hold of a run's folder after each."""

import json

from support import documents
from support.corpora import jsonl

GATE = {"margin": 0.1, "min_documents": 20}


def _write(file, count, seed, person="PER"):
    names = {"PER": person, "LOC": "LOC"}
    records = (
        {
            "text": f"{doc.text} {seed * 1000 + number}",
            "spans": [[e.start_char, e.end_char, names[e.label_]] for e in doc.ents],
        }
        for number, doc in enumerate(documents.make(count, seed))
    )
    file.write_text(jsonl(*records))
    return str(file)


def begin(folder):
    (folder / "data").mkdir()
    add(folder, "monday", 1)
    sets = {
        role: _write(folder / f"{role}.jsonl", 60, seed) for role, seed in (("dev", 8), ("test", 9))
    }
    return {"train": str(folder / "data"), **sets}


def add(folder, name, seed, person="PER", count=100):
    _write(folder / "data" / f"{name}.jsonl", count, seed, person)


def assert_reports_match(out):
    for model, suffix in (("model-best", ""), ("model-current", "-current")):
        meta = out / model / "meta.json"
        scores = meta.exists() and json.loads(meta.read_text()).get("oarlock", {}).get("scores")
        metrics, report = out / f"metrics{suffix}.json", out / f"report{suffix}.html"
        assert metrics.exists() == report.exists() == bool(scores)
        if scores:
            assert json.loads(metrics.read_text())["ents_f"] == scores["ents_f"]
            assert f'class="big">{100 * scores["ents_f"]:.1f}<' in report.read_text()
