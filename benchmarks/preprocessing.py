"""`oarlock preprocess` beside `spacy convert` and a DocBin script, on 100 MB of each format.

The inputs are real corpora, repeated. In each copy of a record, one word in 25 is respelt at
random, so no two documents are alike and the vocabulary never stops growing.
"""

import json
import random
import re
import sys
import zlib
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from measuring import OARLOCK, SPACY, Measurement, Row, measure, prepared

MEGABYTES = 100
WORKERS = 2
WORDS_PER_NEW_WORD = 25
TREEBANKS = ("ud_english_pud", "ud_afrikaans_afribooms")
ENTITY_CORPORA = ("bc5cdr", "brat_anem", "prodigy_fashion_brands", "uner_english_pud", "wnut17")

# The script under "Preparing training data" in spaCy's guide, with the settings that speed it up:
# only the tokenizer runs, and only the attributes that an entity recognizer needs are stored.
DOCBIN_SCRIPT = """
import sys

import spacy
import srsly
from spacy.tokens import DocBin

nlp = spacy.blank("en")
docs = DocBin(attrs=["ENT_IOB", "ENT_TYPE"])
for record in srsly.read_jsonl(sys.argv[1]):
    doc = nlp.make_doc(record["text"])
    spans = [doc.char_span(start, end, label=label) for start, end, label in record["entities"]]
    doc.ents = [span for span in spans if span is not None]
    docs.add(doc)
docs.to_disk(sys.argv[2])
"""


class Template(NamedTuple):
    record: str
    words: list[str]
    """Those that can be respelt without touching the annotation."""
    changes: int


def template(record: str, text: str, annotation: str) -> Template:
    words = sorted({word for word in re.findall(r"\b[a-z]{6,}\b", text) if word not in annotation})
    changes = max(round(len(text.split()) / WORDS_PER_NEW_WORD), 1)
    return Template(record, words, min(changes, len(words)))


def sentences(data: Path) -> Iterator[Template]:
    for file in (file for name in TREEBANKS for file in sorted((data / name).glob("*.conllu"))):
        for block in file.read_text(encoding="utf-8").strip().split("\n\n"):
            rows = [line.split("\t") for line in block.split("\n") if not line.startswith("#")]
            text = " ".join(row[1] for row in rows)
            yield template(block + "\n\n", text, " ".join(" ".join(row[3:]) for row in rows))


def texts_with_entities(data: Path, work: Path) -> Iterator[Template]:
    from oarlock.corpus.manifest import Corpus
    from oarlock.corpus.schema import entities, offsets
    from oarlock.storage.location import Location

    measure(*OARLOCK, "preprocess", *(data / name for name in ENTITY_CORPORA), "-o", work / "seed")
    for row in Corpus.open(Location.of(work / "seed")).rows(["text", "words", "spaces", "ents"]):
        starts, ends = offsets(row)
        spans = [(starts[a], ends[b - 1], label) for a, b, label in entities(row["ents"])]
        record = json.dumps({"text": row["text"], "entities": spans}, ensure_ascii=False)
        yield template(record + "\n", row["text"], f"entities {spans}")


def write_varied(file: Path, templates: Iterator[Template], megabytes: float) -> None:
    draw = random.Random(0)
    usable = [one for one in templates if one.words]
    draw.shuffle(usable)
    letters = bytes(ord("a") + byte % 26 for byte in range(256))
    with file.open("wb") as stream:
        for record, words, changes in cycle(usable):
            for word in draw.sample(words, changes):
                record = record.replace(word, draw.randbytes(len(word)).translate(letters).decode())
            stream.write(record.encode())
            if stream.tell() >= megabytes * 1e6:
                return


def with_oarlock(file: Path, folder: Path) -> Measurement:
    command = ["preprocess", file, "--output", folder / "corpus", "--workers", WORKERS]
    run = measure(*OARLOCK, *command, memory=True)
    manifest = json.loads((folder / "corpus" / "_manifest.json").read_text(encoding="utf-8"))
    run.remark = f"{manifest['docs']:,} documents, {manifest['tokens']:,} tokens"
    return run


def with_peer(folder: Path, *command: object) -> Measurement:
    import srsly

    run = measure(*command, memory=True)
    (file,) = folder.glob("*.spacy")
    # Only the lengths are wanted, and `DocBin` would rebuild every array.
    lengths = memoryview(srsly.msgpack_loads(zlib.decompress(file.read_bytes()))["lengths"])
    run.remark = f"{len(lengths.cast('i')):,} documents, {sum(lengths.cast('i')):,} tokens"
    return run


def write_inputs(data: Path, work: Path) -> None:
    write_varied(work / "trees.conllu", sentences(data), MEGABYTES)
    write_varied(work / "entities.jsonl", texts_with_entities(data, work), MEGABYTES)


def inputs(data: Path, work: Path) -> Path:
    return prepared(work / "large", lambda folder: write_inputs(data, folder))


def conllu_rows(data: Path, work: Path) -> Iterator[Row]:
    conllu = inputs(data, work) / "trees.conllu"
    # Ten sentences to a document is faster than the default of one.
    convert = [*SPACY, "convert", "--n-sents", 10]
    yield Row(
        f"Preprocessing {MEGABYTES} MB of CoNLL-U",
        {
            "spacy convert": lambda folder: with_peer(folder, *convert, conllu, folder),
            "oarlock preprocess": lambda folder: with_oarlock(conllu, folder),
        },
    )


def jsonl_rows(data: Path, work: Path) -> Iterator[Row]:
    jsonl, script = inputs(data, work) / "entities.jsonl", work / "to_docbin.py"
    script.write_text(DOCBIN_SCRIPT)
    yield Row(
        f"Preprocessing {MEGABYTES} MB of JSONL with entity offsets",
        {
            "DocBin script": lambda folder: with_peer(
                folder, sys.executable, script, jsonl, folder / "docs.spacy"
            ),
            "oarlock preprocess": lambda folder: with_oarlock(jsonl, folder),
        },
    )
