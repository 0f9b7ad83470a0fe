"""The corpus does not depend on how the work was cut, and no finished work is done twice."""

import gzip
import json
import signal
import tempfile
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from spacy.tokens import DocBin

import oarlock
from oarlock.formats.record import ReadOptions
from oarlock.formats.sources import find_sources
from oarlock.model.device import Device, Gpu
from oarlock.model.loading import TokenizerSpec
from oarlock.preprocess import pieces
from oarlock.preprocess.convert import Converter
from oarlock.preprocess.pieces import PieceReader
from oarlock.preprocess.reading import ReadTask
from oarlock.preprocess.sequence import Sequence
from oarlock.preprocess.survey import Item, SurveyTask, surveyed
from oarlock.runtime.journal import Journal
from oarlock.runtime.partitions import Chunk
from oarlock.storage.location import Location
from support import commands, configs, documents
from support.commands import OARLOCK, background, wait_until
from support.corpora import Read, jsonl, read_path
from support.training import FAULTS

RECORDS = [{"text": f"Å row {n}", "label": [[0, 1 + n % 2, "X"]]} for n in range(12)]
FILES = {
    "a.conll": "\ufeffÅ B-X\r\nb O\r\n \r\n\r\n# note\r\nc O\r\nbad\r\n\t\r\n\r\n" * 4 + "d I-X",
    "a.conllu": "\n# id\n1\tÅ\tå\tX\t_\t_\t0\troot\t_\t_\n2\tb\tb\tx\t_\t_\t1\tdep\t_\t_\n\n" * 5,
    "a.jsonl": jsonl(*RECORDS[:6]) + "\n{broken\n\n" + jsonl(*RECORDS[6:]).rstrip(),
    "a.json": json.dumps(RECORDS, indent=1),
    "a.csv": "text,label\n" + '"two\nlines",a\n\nbad\nplain,b\n' * 4,
    "a.txt": "one\n\n\ntwo Å\n \nthree\n" * 3,
    "a.gz": gzip.compress(jsonl(*RECORDS).encode()),
    "a.spacy": None,
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for name, content in FILES.items():
        if content is None:
            documents.save(documents.make(9, seed=0), folder / name)
        else:
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def read_in_chunks(file, cuts, survey):
    with tempfile.TemporaryDirectory() as scratch:
        journal, options = Journal(Location.of(scratch), durable=False), ReadOptions()
        item = Item(find_sources([file])[0], "key")
        if survey:
            journal.note(SurveyTask(journal.folder, "mark", options, "").run([item.whole]))
            item = surveyed(item, journal, journal.folder)
        task = ReadTask(journal.folder, "mark", options, Converter(TokenizerSpec()), False)
        size = item.whole.stop
        for start, stop in pairwise(sorted({0, size, *(cut % size for cut in cuts)})):
            journal.note(task.run([Chunk(item, start, stop)]))
        sequence = Sequence({item.key: str(item.source)}, journal, journal.folder)
        reader = PieceReader(journal.folder)
        rows = [row for p in sequence.placed for row in reader.rows(p.segment.piece).to_pylist()]
        rows = [{**row, "line": sequence.place_of(number)} for number, row in enumerate(rows)]
        return rows, list(sequence.problems())


@pytest.mark.parametrize("name", FILES)
@settings(max_examples=25)
@given(cuts=st.lists(st.integers(0, 10_000), max_size=12), survey=st.booleans())
def test_any_cuts_give_the_same_rows_problems_and_lines(inputs, name, cuts, survey):
    whole = read_in_chunks(inputs / name, [], False)
    assert len(whole[0]) > 3
    assert read_in_chunks(inputs / name, cuts, survey) == whole


@pytest.mark.parametrize("name", ["a.conll", "a.txt"])
def test_a_cut_at_every_byte_gives_the_same(inputs, name):
    assert read_in_chunks(inputs / name, range(999), True) == read_in_chunks(
        inputs / name, [], False
    )


@pytest.mark.parametrize("written", [0, 2000, 1 << 30])
def test_a_piece_holds_the_same_rows_however_they_are_batched(inputs, monkeypatch, written):
    whole = read_in_chunks(inputs / "a.jsonl", [], False)
    monkeypatch.setattr(pieces, "CONVERTED_CHARACTERS", 10)
    monkeypatch.setattr(pieces, "WRITTEN_BYTES", written)
    assert read_in_chunks(inputs / "a.jsonl", [], False) == whole


def test_a_spacy_file_is_unpacked_once_for_all_its_partitions(tmp_path, monkeypatch):
    file = documents.save(documents.make(9, seed=1), tmp_path / "a.spacy")
    unpack, calls = DocBin.from_bytes, []
    monkeypatch.setattr(DocBin, "from_bytes", lambda *given: calls.append(1) or unpack(*given))
    rows, _ = read_in_chunks(file, [200, 400, 600], survey=True)
    assert (len(rows), len(calls)) == (9, 1)


def many(start, stop):
    return jsonl(
        *(
            {"text": f"Record {n} of many", "label": [[0, 6 + n % 2, "X"]]}
            for n in range(start, stop)
        )
    )


def test_any_number_of_workers_gives_the_same_corpus(inputs, client, tmp_path):
    (tmp_path / "large.jsonl").write_text(many(0, 8000))
    (tmp_path / "large.gz").write_bytes(gzip.compress(many(8000, 16_000).encode()))
    given = [inputs, tmp_path / "large.jsonl", tmp_path / "large.gz"]
    inline = read_path(tmp_path, given, workers=1)
    assert inline.column("line")[-1] == 8000
    for workers in (1, 3):
        spread = read_path(tmp_path, given, client=client, workers=workers)
        assert (spread.rows, spread.problems) == (inline.rows, inline.problems)
        assert spread.manifest["fingerprint"] == inline.manifest["fingerprint"]
    traces = json.loads((spread.folder / "_partitions.json").read_text())
    assert len({partition["worker"] for partition in traces[1]["partitions"]}) > 1


@pytest.fixture
def fragile(tmp_path):
    """Options for a tokenizer that notes what it reads, waits at WAIT and dies at POISON."""
    tokenizer = {"nlp.tokenizer": {"@tokenizers": "fragile", "log": str(tmp_path / "log")}}
    configs.tiny(["ner"], tokenizer).to_disk(tmp_path / "config.cfg")
    return {"config": tmp_path / "config.cfg", "code": FAULTS}


def tokenized(tmp_path):
    lines = (tmp_path / "log").read_text().splitlines()
    (tmp_path / "log").write_text("")
    return lines


def test_of_many_files_only_the_changed_one_is_read_again(fragile, tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(200):
        (tmp_path / f"in/{number:03}.jsonl").write_text(many(number * 2, number * 2 + 2))
    oarlock.preprocess(tmp_path / "in", tmp_path / "out", **fragile)
    assert len(tokenized(tmp_path)) == 400
    assert oarlock.preprocess(tmp_path / "in", tmp_path / "out", **fragile).reused
    (tmp_path / "in/077.jsonl").write_text(many(900, 901))
    (tmp_path / "in/100.jsonl").unlink()
    again = Read(oarlock.preprocess(tmp_path / "in", tmp_path / "out", **fragile))
    assert tokenized(tmp_path) == ["Record 900 of many"]
    assert again.rows == read_path(tmp_path, tmp_path / "in", **fragile).rows


@pytest.mark.slow
def test_after_a_kill_only_what_is_missing_is_read(fragile, tmp_path):
    (tmp_path / "in.jsonl").write_text(many(0, 6000) + jsonl({"text": "WAIT"}) + many(6000, 8000))
    command = ["preprocess", tmp_path / "in.jsonl", "-o", tmp_path / "out", "--workers", 1]
    command += ["--config", fragile["config"], "--code", FAULTS]
    with background(*OARLOCK, *command, log=tmp_path / "output") as job:
        wait_until(lambda: (tmp_path / "log").exists() and "WAIT" in (tmp_path / "log").read_text())
        job.signal_all(signal.SIGKILL)
    assert not list((tmp_path / "out").glob("*.parquet"))
    tokenized(tmp_path)
    (tmp_path / "log.go").touch()
    summary = json.loads(commands.oarlock(*command, "--json").stdout)
    read_again = tokenized(tmp_path)
    assert "WAIT" in read_again and "Record 0 of many" not in read_again and len(read_again) < 7500
    assert (
        Read(oarlock.CorpusResult(**summary)).rows
        == read_path(tmp_path, tmp_path / "in.jsonl", **fragile).rows
    )


@pytest.mark.slow
@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_record_that_kills_its_process_is_found_and_the_rest_are_kept(
    fragile, tmp_path, request, on_cluster
):
    (tmp_path / "in.jsonl").write_text(many(0, 3) + jsonl({"text": "POISON"}) + many(3, 6))
    client = request.getfixturevalue("client") if on_cluster else None
    got = read_path(tmp_path, tmp_path / "in.jsonl", client=client, **fragile)
    assert got.column("line") == [1, 2, 3, 5, 6, 7]
    assert (4, "crash", "rejected") in got.kinds and got.result.rejected == 1


def test_on_a_gpu_a_model_is_given_rows_for_batches_of_its_size(in_process, tmp_path, monkeypatch):
    (tmp_path / "texts.txt").write_text("\n".join(f"Ada sails to Oslo {n}." for n in range(1400)))
    sizes = []
    monkeypatch.setattr(Converter, "finish", lambda _, rows: sizes.append(len(rows)) or rows)
    oarlock.preprocess(tmp_path / "texts.txt", tmp_path / "on a cpu")
    monkeypatch.setattr(Device, "current", Gpu)
    oarlock.preprocess(tmp_path / "texts.txt", tmp_path / "on a gpu")
    assert max(sizes[:-1]) < 1000 and sizes[-1] == 1400
