"""Random corpora, written to every form and read back."""

import json
import random

import pytest

import oarlock
from oarlock.corpus.marks import marks_of, span_marks
from oarlock.formats.writers import UNKNOWN_CATEGORIES, UNKNOWN_ENTITIES
from support.corpora import jsonl, read, read_path

pytestmark = pytest.mark.usefixtures("in_process")
SCRIPTS = {
    "xx": (["Oslo", "rain", "Åse", "🎉", "👍🏽", "=sum", "naïve", "𠮷", "Привет", "x"], " "),
    "zh": ([*"北京工作上海大学", "🎉", "𠮷"], ""),
}
FORMS = [
    *((None, ending) for ending in ("spacy", "jsonl", "json", "csv", "conllu")),
    *(("prodigy", "jsonl"), ("doccano", "jsonl"), ("label-studio", "json")),
]


def record(draw, lang, task, has_gaps):
    letters, space = SCRIPTS[lang]
    words = draw.choices(letters, k=draw.randint(2, 9))
    starts = [len(space.join([*words[:at], ""])) for at in range(len(words))]
    tokens = [{"start": at, "end": at + len(word)} for at, word in zip(starts, words, strict=True)]
    made = {"text": space.join(words), "tokens": tokens}
    if "ents" in task and not (has_gaps and draw.random() < 0.2):
        first = draw.randrange(len(words))
        last = draw.randrange(first, min(first + 3, len(words)))
        place = {"start": tokens[first]["start"], "end": tokens[last]["end"]}
        made["ents"] = [{**place, "label": draw.choice("AB")}][: draw.choice([0, 1, 1])]
        if has_gaps and first and draw.random() < 0.3:
            tokens[0]["ent_unknown"] = True
    if "cats" in task and not (has_gaps and draw.random() < 0.2):
        labels = draw.sample("XYZ", draw.randint(1, 3)) if has_gaps else "XYZ"
        made["cats"] = {label: draw.randint(0, 1) for label in labels}
    return made


def annotation(got):
    """Each document's text, spans, characters that are not annotated, and categories."""
    found = []
    for row, cats in zip(got.rows, got.cats, strict=True):
        tags = row["ents"] or [None] * len(row["words"])
        unknown = "".join(word for word, tag in zip(row["words"], tags, strict=True) if not tag)
        spans = [mark[1:4] for mark in span_marks(marks_of(row))]
        found.append({"text": row["text"], "spans": spans, "unknown": unknown, "cats": cats})
    return found


@pytest.mark.parametrize(("tool", "ending"), FORMS)
@pytest.mark.parametrize("lang", SCRIPTS)
def test_each_annotation_comes_back_or_is_named_and_counted(tmp_path, lang, tool, ending):
    for seed, task in enumerate(["ents", "cats", "ents cats"] * 2):
        draw, has_gaps = random.Random(seed), seed > 2
        records = [record(draw, lang, task, has_gaps) for _ in range(25)]
        before = read(tmp_path, "given.jsonl", jsonl(*records), lang=lang)
        file = tmp_path / f"{seed}.{ending}"
        left_out = oarlock.export(before.folder, file, to=tool).left_out_docs
        if tool == "label-studio":  # Someone submits each task as it is.
            tasks = json.loads(file.read_text())
            file.write_text(
                json.dumps([{**one, "annotations": one["predictions"]} for one in tasks])
            )
        after = read_path(tmp_path, file, lang=lang)
        pairs = list(zip(annotation(before), annotation(after), strict=True))
        allowed = {"text": 0, "spans": 0, "unknown": left_out.get(UNKNOWN_ENTITIES, 0)}
        allowed["cats"] = left_out.get(UNKNOWN_CATEGORIES, 0) + left_out.get("cats", 0)
        for key, count in allowed.items():
            changed = [(old, new) for old, new in pairs if old[key] != new[key]]
            assert len(changed) <= count, (task, key, changed[0])
        if "cats" not in left_out:
            for old, new in pairs:
                applying = (
                    {key for key, one in side["cats"].items() if one} for side in (old, new)
                )
                assert next(applying) == next(applying)
        assert has_gaps or not left_out.keys() & {UNKNOWN_ENTITIES, UNKNOWN_CATEGORIES}


def test_every_row_for_doccano_has_the_same_keys_and_no_null(tmp_path):
    records = [
        {"id": 1, "text": "a b", "label": [], "x": 1, "y": 2},
        {"text": "c", "label": [[0, 1, "A"]], "x": 3},
    ]
    oarlock.export(
        read(tmp_path, "a.jsonl", jsonl(*records)).folder,
        file := tmp_path / "b.jsonl",
        to="doccano",
    )
    assert list(map(json.loads, file.read_text().splitlines())) == [
        {"x": 1, "text": "a b", "label": [], "extra": {"y": 2, "id": "1"}},
        {"x": 3, "text": "c", "label": [[0, 1, "A"]], "extra": {}},
    ]


def test_the_sources_text_is_exported_where_the_words_spell_it_and_else_named(tmp_path):
    spaced = "# text = Hi, Bo!\nHi\tO\n,\tO\nBo\tB-PER\n!\tO\n"
    result = oarlock.export(read(tmp_path, "a.conll", spaced).folder, tmp_path / "a.spacy")
    got = read_path(tmp_path, result.output)
    assert (got.column("text"), got.ents, result.left_out) == (["Hi, Bo!"], [[("Bo", "PER")]], [])
    rest = "\t_" * 8
    merged = f"# text = zum Meer\n1-2\tzum{rest}\n1\tzu{rest}\n2\tdem{rest}\n3\tMeer{rest}\n\n"
    result = oarlock.export(read(tmp_path, "b.conllu", merged).folder, tmp_path / "b.spacy")
    assert result.left_out_docs == {"source_text": 1}
