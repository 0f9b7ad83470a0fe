"""Models made of rules, whose mistakes are known."""

import json

import pytest
import spacy

import oarlock
from support import commands
from support.browser import HOSTILE, chromium
from support.corpora import jsonl


def ruled(folder, **patterns):
    nlp = spacy.blank("en")
    nlp.add_pipe("entity_ruler").add_patterns(
        [{"label": v, "pattern": k} for k, v in patterns.items()]
    )
    nlp.to_disk(folder)
    return folder


def records(count, label="LOC", tail=""):
    for number in range(count):
        place = "Oslo" if number % 4 else "Riga"
        yield {"text": f"Ada to {place} {number} {tail}", "spans": [[0, 3, "PER"], [7, 11, label]]}


def test_compare_gives_each_labels_difference_and_the_documents_that_got_worse(tmp_path):
    a, b = (
        ruled(tmp_path / "a", Ada="PER", Oslo="LOC", Riga="LOC"),
        ruled(tmp_path / "b", Ada="PER", Oslo="LOC", Riga="ORG"),
    )
    (tmp_path / "test.jsonl").write_text(jsonl(*records(200)))
    done = commands.oarlock("compare", a, b, tmp_path / "test.jsonl", "--show", 2, "--json")
    found = json.loads(done.stdout)
    labels = found["labels"]["ents_per_type"]
    assert labels["PER"] == {"a": 1, "b": 1, "difference": 0, "interval": [0, 0]}
    assert labels["LOC"]["b"] == pytest.approx(6 / 7) and labels["ORG"]["difference"] == 0
    low, high = found["scores"]["ents_f"]["interval"]
    assert -0.17 < low < found["scores"]["ents_f"]["difference"] == -0.125 < high < -0.08
    assert (found["better_docs"], found["worse_docs"]) == (0, 50)
    assert [(one["line"], one["new_mistakes"]) for one in found["worst"]] == [
        (line, ["wrong label: LOC as ORG 'Riga'"]) for line in (1, 5)
    ]
    assert "worse" in done.stderr and "test.jsonl, line 5" in done.stderr


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    model = ruled(folder / "model", Oslo=HOSTILE)
    config = (model / "config.cfg").read_text()
    secret = 'train = "https://me:hunter2@example.org/a?sig=hunter2"\napi_key = "hunter2"'
    (model / "config.cfg").write_text(config.replace("train = null", secret))
    (folder / "test.jsonl").write_text(jsonl(*records(40, HOSTILE, HOSTILE)) + "not json\n")
    oarlock.evaluate(model, folder / "test.jsonl", report=folder / "report.html")
    return folder / "report.html"


def test_the_report_holds_users_text_as_text_and_no_secret(report):
    page = report.read_text()
    assert page.count("<script") == 1 and "<img" not in page and "hunter2" not in page
    assert "&lt;script&gt;window.hacked" in page and "{{7*7}}" in page
    assert "50 missed" in page and "1 rejected" in page and "https://example.org/a" in page


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 375])
def test_in_a_browser_it_loads_nothing_fits_the_screen_and_filters(report, width):
    with chromium() as browser:
        page, heard = browser.new_page(viewport={"width": width, "height": 800}), []
        for event in ("console", "pageerror", "request"):
            page.on(event, lambda one: heard.append(getattr(one, "url", one)))
        page.goto(report.as_uri())
        assert "<script>window.hacked = 1</script>" in page.inner_text("#mistakes")
        assert page.inner_text("#shown") == "12 of 50"
        page.select_option("#label", index=1)
        assert page.locator("#list > li:visible").count() == 10
        page.select_option("#label", "PER")
        page.click("#more")
        assert page.inner_text("#shown") == "40 of 40"
        assert page.evaluate("[window.hacked, document.documentElement.scrollWidth]") == [
            None,
            width,
        ]
        assert heard == [report.as_uri()]


@pytest.mark.slow
def test_the_report_of_100_000_documents_with_many_labels_stays_small(tmp_path):
    many = (
        {"text": f"Ada {n} " + "a<&海a" * 25, "spans": [[0, 3, f"LABEL_{n % 900}"]]}
        for n in range(100_000)
    )
    (tmp_path / "test.jsonl").write_text(jsonl(*many))
    model = ruled(tmp_path / "model", Ada="LABEL_0")
    assert (
        oarlock.evaluate(model, tmp_path / "test.jsonl", report=tmp_path / "r.html").docs == 100_000
    )
    print(size := (tmp_path / "r.html").stat().st_size)
    assert size < 5_000_000
