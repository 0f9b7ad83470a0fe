"""The real corpora and the awkward cases in ../shared, each read with no options."""

import json
from pathlib import Path

import pytest

from oarlock import InputError
from support.corpora import read_path

CASES = sorted(
    file.parent.name for file in Path(__file__).parents[3].glob("shared/cases/*/expected.json")
)
LOST = ("span-inside-token", "span-not-found", "overlap")


@pytest.mark.parametrize("case", CASES)
def test_case(shared, tmp_path, case):
    folder = shared / "cases" / case
    expected, (given,) = json.loads((folder / "expected.json").read_text()), folder.glob("input*")
    if "refuse" in expected:
        with pytest.raises(InputError) as refusal:
            read_path(tmp_path, given)
        assert all(word in str(refusal.value) for word in expected["refuse"])
        return
    got = read_path(tmp_path, given)
    assert got.result.repaired + got.result.rejected == expected["problems"]
    for doc, row, ents, cats in zip(expected["docs"], got.rows, got.ents, got.cats, strict=True):
        found = {**row, "ents": [list(entity) for entity in ents], "cats": cats}
        assert {key: found[key] for key in doc} == doc


@pytest.mark.parametrize(
    ("name", "docs", "tokens", "spans"),
    [
        ("banking77", 13_083, None, 0),
        ("bc5cdr", 13_938, 360_373, 28_787),
        ("brat_anem", 500, None, 3135),
        ("doccano_bsner", 454, None, 444),
        ("labelstudio_biographynet", 2, None, 13),
        ("prodigy_docs_issues", 1161, None, 0),
        ("prodigy_fashion_brands", 1735, 80_451, 765),
        ("sotu", 113, None, 0),
        ("ud_afrikaans_afribooms", 1934, 49_258, 0),
        ("ud_english_pud", 1000, 21_180, 0),
        ("uner_danish_ddt", 5512, 100_733, 3854),
        ("uner_english_pud", 1000, 21_176, 1075),
        ("wnut17", 5690, 101_857, 3890),
    ],
)
@pytest.mark.slow
def test_a_corpus_has_its_published_counts(shared, tmp_path, name, docs, tokens, spans):
    got = read_path(tmp_path, shared / "data" / name)
    assert (got.result.docs, got.result.rejected) == (docs, 0)
    assert tokens in (None, got.result.tokens)
    lost = sum(kind in LOST for _, kind, _ in got.kinds)
    assert sum(map(len, got.ents)) + lost == spans and lost <= 0.03 * spans
    cats = got.result.labels.get("cats", {})
    expected = {"banking77": (77, 13_083), "prodigy_docs_issues": (1, 366)}.get(name, (0, 0))
    assert (len(cats), sum(cats.values())) == expected
