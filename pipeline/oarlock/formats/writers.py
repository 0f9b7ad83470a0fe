"""Documents as one file: for spaCy, a treebank's tools, a spreadsheet or an annotation tool."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import IO, Any

import orjson

from oarlock import log
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.marks import ENTS, SPANS, marks_of
from oarlock.corpus.schema import DOC_COLUMNS, Row, entities, joined, offsets
from oarlock.errors import InputError
from oarlock.formats import tools
from oarlock.formats.conllu import escaped
from oarlock.formats.sheets import write_csv
from oarlock.formats.tools import TOOLS, Contents
from oarlock.storage import owned
from oarlock.storage.location import Location

_WHITE = re.compile(r"[\t\n\r]")
_LOST_WHITE = re.compile(r"[\t\n\r]|  |^ ")


COLUMNS = [*DOC_COLUMNS, "id", "meta", "predictions"]
_HIDDEN = ("ent_ids", "norms", "user_data")
_GRAMMAR = ("tags", "pos", "morphs", "lemmas", "deps", "sent_starts", "ent_kb_ids")
_LACKS = {
    ".spacy": ("id", "meta"),
    ".jsonl": _HIDDEN,
    ".conllu": ("cats", "spans", "ent_kb_ids", *_HIDDEN, "meta"),
    ".json": _HIDDEN,
    ".csv": (*_GRAMMAR, *_HIDDEN),
}
"""Each ending, and the columns that its format has no place for. The tools' are those of CSV."""


@dataclass(frozen=True)
class OutputFile:
    """Making one checks that it can be written."""

    location: Location
    tool: str | None = None
    is_annotated: bool = False
    """By this very command, so its JSON has a classifier's choice too, as `label` and `score`."""

    def __post_init__(self) -> None:
        if self.ending not in (endings := TOOLS[self.tool][1] if self.tool else list(_LACKS)):
            cause = (
                f"that is what {self.tool} imports" if self.tool else "the ending picks the format"
            )
            raise InputError(f"{self.location} must end in {', '.join(endings)}: {cause}.")
        for file in filter(None, (self.location, self._config)):
            owned.check_replaceable(file)

    @property
    def ending(self) -> str:
        return f".{self.location.name.lower().rpartition('.')[2]}"

    @property
    def _config(self) -> Location | None:
        name = f"{self.location.name.rpartition('.')[0]}.xml"
        return self.location.parent / name if self.tool == "label-studio" else None

    def write_corpus(self, corpus: Corpus, labels: Iterable[str] = ()) -> list[str]:
        return self.write(partial(corpus.rows, COLUMNS), corpus.docs, labels)

    def write(
        self, read: Callable[[], Iterable[Row]], docs: int, labels: Iterable[str] = ()
    ) -> list[str]:
        """Returns what the format had no place for. `labels` of spans are offered though unused."""
        lacks, met = _LACKS[".csv" if self.tool else self.ending], set[str]()
        lacks = tuple(set(lacks) - {"norms"}) if self.is_annotated else lacks  # The tokenizer's.
        is_surveyed = self.tool or self.ending == ".csv" or self.is_annotated

        def rows() -> Iterator[Row]:
            for row in read():
                met.update(filter(row.get, lacks))
                if self.ending == ".conllu" and _LOST_WHITE.search(row["text"]):
                    met.add("line breaks, tabs or repeated spaces")
                shown.done += 1
                yield row

        with (
            owned.replacing(self.location) as stream,
            log.phase("Exporting", docs * (2 if is_surveyed else 1), "documents") as shown,
        ):
            contents = Contents.of(rows() if is_surveyed else ())
            contents.span_labels.update(dict.fromkeys(labels))
            self._write(rows(), contents, stream)
        log.info(f"Wrote {log.plural(docs, 'document')} to {self.location}")
        if self._config:
            with owned.replacing(self._config) as stream:
                stream.write(tools.labelling_config(contents))
            log.info(f"  Its labelling config is {self._config}")
        if met:
            log.info(f"  This format has no place for: {', '.join(sorted(met))}.")
        return sorted(met)

    def _write(self, rows: Iterator[Row], contents: Contents, stream: IO[bytes]) -> None:
        if self.ending in (".spacy", ".conllu"):
            return (_spacy if self.ending == ".spacy" else _conllu)(rows, stream)
        if self.ending == ".csv":
            return write_csv(tools.table(rows, contents), stream)
        shape = TOOLS[self.tool][0] if self.tool else _predicted if self.is_annotated else _exported
        lines = (orjson.dumps(shape(row, contents)) for row in rows)
        if self.ending == ".jsonl":
            return stream.writelines(line + b"\n" for line in lines)
        stream.write(b"[\n" + next(lines, b""))
        stream.writelines(b",\n" + line for line in lines)
        return stream.writelines([b"\n]\n"])


def _spacy(rows: Iterator[Row], stream: IO[bytes]) -> None:
    from oarlock.corpus.docbin import write_docbin

    write_docbin(rows, stream)


def _exported(row: Row, contents: Contents) -> dict[str, Any]:
    return tools.columns_of(row) | _json(row)


def _predicted(row: Row, contents: Contents) -> dict[str, Any]:
    chosen = tools.class_columns(marks_of(row), contents.is_exclusive) if row.get("cats") else {}
    return tools.beside(_json(row) | chosen, tools.columns_of(row))


def _json(row: Row) -> dict[str, Any]:
    """The shape of `Doc.to_json`, with the id, and with the scores of a model's spans."""
    starts, ends = offsets(row)
    record = tools.text_and_id(row)
    tokens = record["tokens"] = [
        {"id": i, "start": s, "end": e} for i, (s, e) in enumerate(zip(starts, ends, strict=True))
    ]
    for name in ("tag", "pos", "morph", "lemma", "dep", "head"):
        for token, value in zip(
            tokens, row.get(name if name == "pos" else f"{name}s") or (), strict=False
        ):
            if value is not None:
                token[name] = value
    scores = {mark[:4]: mark.score for mark in marks_of(row)} if row.get("predictions") else {}

    def span(kind: str, start: int, end: int, label: str, kb_id: str | None) -> dict[str, Any]:
        found = {"start": starts[start], "end": ends[end - 1], "label": label}
        more = {"kb_id": kb_id or None, "score": scores.get((kind, *found.values()))}  # type: ignore[arg-type]
        return found | {name: value for name, value in more.items() if value is not None}

    if row.get("ents"):
        links = row.get("ent_kb_ids") or [None] * len(tokens)
        record["ents"] = [span(ENTS, *entity, links[entity[0]]) for entity in entities(row["ents"])]
        for token, tag in zip(tokens, row["ents"], strict=True):
            token.update({"ent_unknown": True} if tag is None else {})
    if row.get("ents") or row.get("spans"):
        record["spans"] = {
            group["name"]: [
                span(SPANS + group["name"], s["start"], s["end"], s["label"], s["kb_id"])
                for s in group["spans"]
            ]
            for group in row.get("spans") or ()
        }
    if row.get("sent_starts"):
        record["sents"] = [{"start": starts[a], "end": ends[b - 1]} for a, b in _sentences(row)]
    if row.get("cats"):
        record["cats"] = {category["label"]: category["value"] for category in row["cats"]}
    return record


def _sentences(row: Row) -> list[tuple[int, int]]:
    starts = [i for i, start in enumerate(row.get("sent_starts") or ()) if start and i]
    return list(pairwise([0, *starts, len(row["words"])]))


def _conllu(rows: Iterator[Row], stream: IO[bytes]) -> None:
    for row in rows:
        lines = [f"# newdoc id = {' '.join(row['id'].split())}" if row.get("id") else "# newdoc"]
        for start, end in _sentences(row):
            # CoNLL-U has no tokens of white space, so a word before one has a space after it.
            kept = [i for i in range(start, end) if row["words"][i].strip()]
            if not kept:
                continue
            numbers = {index: number for number, index in enumerate(kept, 1)}
            spaces = [
                not row.get("spaces") or row["spaces"][i] or i + 1 not in numbers for i in kept
            ]
            text = joined([row["words"][i] for i in kept], spaces)
            lines.append(f"# text = {' '.join(text.split())}")
            lines += [_word(row, i, numbers, space) for i, space in zip(kept, spaces, strict=True)]
            lines.append("")
        stream.write("\n".join([*lines, ""]).encode())


def _word(row: Row, index: int, numbers: dict[int, int], space: bool) -> str:
    def value(column: str) -> Any:
        return row[column][index] if row.get(column) else None

    head = 0 if value("heads") == index else numbers.get(value("heads"))
    dep = "root" if value("deps") == "ROOT" else value("deps")
    misc = [] if space else ["SpaceAfter=No"]
    misc += [f"name={escaped(value('ents') or '_')}"] if row.get("ents") else []
    fields = [numbers[index], *map(value, ("words", "lemmas", "pos", "tags", "morphs"))]
    fields += [head, dep, None, "|".join(misc)]
    return "\t".join(
        "_" if field in (None, "") else _WHITE.sub(" ", str(field)) for field in fields
    )
