"""Reading small inputs into corpora, and looking at the result."""

import io
import json
import zipfile
from pathlib import Path

import openpyxl

import oarlock
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.schema import DOC_COLUMNS, entities, offsets
from oarlock.storage.location import Location, unique_name


def jsonl(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


class Read:
    def __init__(self, result):
        self.result = result
        self.folder = Path(result.corpus)
        corpus = Corpus.open(Location.of(result.corpus))
        self.manifest = corpus.manifest
        self.rows = [
            row
            for table in corpus.tables([*DOC_COLUMNS, "id", "meta", "line"])
            for row in table.to_pylist()
        ]
        lines = (self.folder / "_problems.jsonl").read_text().splitlines()
        self.problems = [json.loads(line) for line in lines]

    def column(self, name):
        return [row[name] for row in self.rows]

    @property
    def ents(self):
        found = []
        for row in self.rows:
            starts, ends = offsets(row)
            spans = entities(row["ents"] or [])
            found.append([(row["text"][starts[a] : ends[b - 1]], label) for a, b, label in spans])
        return found

    @property
    def cats(self):
        return [{c["label"]: c["value"] for c in row["cats"] or ()} for row in self.rows]

    @property
    def kinds(self):
        return [(problem["line"], problem["kind"], problem["action"]) for problem in self.problems]

    @property
    def content(self):
        return [{name: row[name] for name in DOC_COLUMNS} for row in self.rows]


def read(folder, name, content, **options):
    file = folder / name
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_path(folder, file, **options)


def read_path(folder, inputs, **options):
    return Read(oarlock.preprocess(inputs, folder / f".corpus-{unique_name()}", **options))


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return data.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(data := io.BytesIO())
    return data.getvalue()
