"""Documents as one file: for spaCy, a treebank's tools, a spreadsheet or an annotation tool."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import IO, Any

import orjson

from oarlock import log
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.marks import ENTS, SPANS, marks_of
from oarlock.corpus.schema import (
    DOC_COLUMNS,
    LABELLED_BY,
    SPANS_KEY,
    Row,
    entities,
    joined,
    offsets,
)
from oarlock.corpus.views import SOURCE_COLUMNS, in_real_text
from oarlock.errors import InputError
from oarlock.formats import tools
from oarlock.formats.conllu import escaped
from oarlock.formats.sheets import write_csv
from oarlock.formats.tools import TOOLS, Contents
from oarlock.storage import owned
from oarlock.storage.location import Location

_WHITE = re.compile(r"[\t\n\r]")
_LOST_WHITE = re.compile(r"[\t\n\r]|  |^ ")


COLUMNS = [*DOC_COLUMNS, "id", "meta", "predictions", *SOURCE_COLUMNS]
UNKNOWN_ENTITIES, UNKNOWN_CATEGORIES = "unannotated tokens", "unannotated categories"
_HIDDEN = ("ent_ids", "norms", "user_data")
_GRAMMAR = ("tags", "pos", "morphs", "lemmas", "deps", "sent_starts", "ent_kb_ids")
_LACKS = {
    ".spacy": ("id", "meta"),
    ".jsonl": _HIDDEN,
    ".conllu": ("cats", "spans", "ent_kb_ids", *_HIDDEN, "meta"),
    ".json": _HIDDEN,
    ".csv": (*_GRAMMAR, *_HIDDEN),
}
"""Each ending's format has no place for these columns. A tool's format lacks what CSV lacks."""
_TOKEN_KEYS = {
    "tag": "tags",
    "pos": "pos",
    "morph": "morphs",
    "lemma": "lemmas",
    "dep": "deps",
    "head": "heads",
}
"""Each key of a token in `Doc.to_json` takes its value from this column."""


@dataclass(frozen=True)
class OutputFile:
    """A file to export documents to. Making one checks that the file can be written."""

    location: Location
    tool: str | None = None
    is_annotated: bool = False
    """Whether this very command has annotated the documents.

    Their JSON then has a classifier's choice too, as `label` and `score`.
    """

    def __post_init__(self) -> None:
        if self.tool:
            _, endings = TOOLS[self.tool]
            cause = f"that is what {self.tool} imports"
        else:
            endings = tuple(_LACKS)
            cause = "the ending picks the format"
        if self.ending not in endings:
            raise InputError(f"{self.location} must end in {', '.join(endings)}: {cause}.")
        owned.check_replaceable(self.location)
        if self._config:
            owned.check_replaceable(self._config)

    @property
    def ending(self) -> str:
        """The file name's ending in lower case, such as `.jsonl`, which picks the format."""
        return f".{self.location.name.lower().rpartition('.')[2]}"

    @property
    def _config(self) -> Location | None:
        """The place of Label Studio's labelling config, or None for any other tool."""
        name = f"{self.location.name.rpartition('.')[0]}.xml"
        return self.location.parent / name if self.tool == "label-studio" else None

    def write_corpus(self, corpus: Corpus, labels: Iterable[str] = ()) -> dict[str, int]:
        """Write all documents of a corpus, and return what the format had no place for."""
        return self.write(lambda: map(_with_real_spaces, corpus.rows(COLUMNS)), corpus.docs, labels)

    def write(
        self, read: Callable[[], Iterable[Row]], docs: int, labels: Iterable[str] = ()
    ) -> dict[str, int]:
        """Write the rows that `read` gives. Return what has no place, with its number of rows.

        `read` is called twice if the format must know all columns and labels first. A tool offers
        the span labels in `labels` even if no row uses them.
        """
        lost = Counter[str]()
        is_surveyed = self.tool or self.ending in (".csv", ".conllu") or self.is_annotated

        def rows(contents: Contents | None = None) -> Iterator[Row]:
            for row in read():
                if contents:
                    lost.update(self._losses(row, contents))
                progress.done += 1
                yield row

        with (
            owned.replacing(self.location) as stream,
            log.phase("Exporting", docs * (2 if is_surveyed else 1), "documents") as progress,
        ):
            contents = Contents.of(rows()) if is_surveyed else Contents()
            contents.span_labels.update(dict.fromkeys(labels))
            if self.tool == "doccano" and contents.has_spans and self.ending == ".json":
                raise InputError(f"doccano imports spans only from .jsonl. Rename {self.location}.")
            self._write(rows(contents), contents, stream)
        log.info(f"Wrote {log.plural(docs, 'document')} to {self.location}")
        if self._config:
            with owned.replacing(self._config) as stream:
                stream.write(tools.labelling_config(contents))
            log.info(f"  Its labelling config is {self._config}")
        left_out = dict(sorted(lost.items()))
        if named := [f"{what} ({count:,})" for what, count in left_out.items()]:
            log.info(f"  This format has no place for, in so many documents: {', '.join(named)}.")
        if lost.keys() & {UNKNOWN_ENTITIES, UNKNOWN_CATEGORIES}:
            log.warning(
                f"what is not annotated reads as a negative example from {self.location}. A .jsonl "
                "or .spacy file keeps the difference."
            )
        return left_out

    def _losses(self, row: Row, contents: Contents) -> Iterator[str]:
        """Yield the name of each thing of a row that the file cannot hold."""
        is_flat = bool(self.tool) or self.ending == ".csv"
        for column in (*_LACKS[".csv" if is_flat else self.ending], "source_text"):
            # A model's norms are only its tokenizer's.
            if row.get(column) and not (self.is_annotated and column == "norms"):
                yield column
        if self.ending == ".conllu" and _LOST_WHITE.search(row["text"]):
            yield "line breaks, tabs or repeated spaces"
        if not is_flat:
            return
        if any(group["name"] != SPANS_KEY for group in row.get("spans") or ()):
            yield "names of span groups"
        if self.tool == "prodigy":
            return
        # A spreadsheet's empty cell says nothing, and an empty list in a tool's file says "none".
        lacks_spans = self.tool and contents.has_spans and not tools.has_spans(row)
        if lacks_spans or None in (row.get("ents") or ()):
            yield UNKNOWN_ENTITIES
        if len(cats := row.get("cats") or ()) < len(contents.categories) and (cats or self.tool):
            yield UNKNOWN_CATEGORIES

    def _write(self, rows: Iterator[Row], contents: Contents, stream: IO[bytes]) -> None:
        if self.ending == ".spacy":
            _write_spacy(rows, stream)
        elif self.ending == ".conllu":
            _write_conllu(rows, contents, stream)
        elif self.ending == ".csv":
            write_csv(tools.table(rows, contents), stream)
        else:
            self._write_json(rows, contents, stream)

    def _write_json(self, rows: Iterator[Row], contents: Contents, stream: IO[bytes]) -> None:
        if self.tool:
            record_of, _ = TOOLS[self.tool]
        elif self.is_annotated:
            record_of = _predicted
        else:
            record_of = _exported
        lines = (orjson.dumps(record_of(row, contents)) for row in rows)
        if self.ending == ".jsonl":
            stream.writelines(line + b"\n" for line in lines)
            return
        stream.write(b"[\n" + next(lines, b""))
        stream.writelines(b",\n" + line for line in lines)
        stream.write(b"\n]\n")


def _with_real_spaces(row: Row) -> Row:
    """Return the row in its source's text, if that differs from its words only in the spaces."""
    if row.get("source_text") and (real := in_real_text(row))["words"] == row["words"]:
        return {**real, "source_text": None}
    return row


def _write_spacy(rows: Iterator[Row], stream: IO[bytes]) -> None:
    from oarlock.corpus.docbin import write_docbin

    write_docbin(rows, stream)


def _exported(row: Row, contents: Contents) -> dict[str, Any]:
    """Return a row's JSON with the input's other columns, which yield to a key of their name."""
    return tools.columns_of(row) | _json(row)


def _predicted(row: Row, contents: Contents) -> dict[str, Any]:
    """Return a row's JSON with its chosen class, and the input's columns renamed where taken."""
    chosen = tools.class_columns(marks_of(row), contents.is_exclusive) if row.get("cats") else {}
    return tools.beside(_json(row) | chosen, tools.columns_of(row))


def _json(row: Row) -> dict[str, Any]:
    """Return a row in the shape of `Doc.to_json`, with its id and a model's scores of spans."""
    starts, ends = offsets(row)
    record = tools.text_and_id(row)
    tokens = record["tokens"] = [
        {"id": number, "start": start, "end": end}
        for number, (start, end) in enumerate(zip(starts, ends, strict=True))
    ]
    for name, column in _TOKEN_KEYS.items():
        for token, value in zip(tokens, row.get(column) or (), strict=False):
            if value is not None:
                token[name] = value
    scores = {mark[:4]: mark.score for mark in marks_of(row)} if row.get("predictions") else {}

    def span_json(kind: str, start: int, end: int, label: str, kb_id: str | None) -> dict[str, Any]:
        start_char, end_char = starts[start], ends[end - 1]
        span = {"start": start_char, "end": end_char, "label": label}
        if kb_id:
            span["kb_id"] = kb_id
        score = scores.get((kind, start_char, end_char, label))
        if score is not None:
            span["score"] = score
        return span

    if row.get("ents"):
        links = row.get("ent_kb_ids") or [None] * len(tokens)
        record["ents"] = [
            span_json(ENTS, start, end, label, links[start])
            for start, end, label in entities(row["ents"])
        ]
        for token, tag in zip(tokens, row["ents"], strict=True):
            if tag is None:
                token["ent_unknown"] = True
    if row.get("ents") or row.get("spans"):
        record["spans"] = {}
        for group in row.get("spans") or ():
            kind = SPANS + group["name"]
            record["spans"][group["name"]] = [
                span_json(kind, span["start"], span["end"], span["label"], span["kb_id"])
                for span in group["spans"]
            ]
    if row.get("sent_starts"):
        record["sents"] = [
            {"start": starts[start], "end": ends[end - 1]} for start, end in _sentences(row)
        ]
    if row.get("cats"):
        record["cats"] = {category["label"]: category["value"] for category in row["cats"]}
    return record


def _sentences(row: Row) -> list[tuple[int, int]]:
    """Return each sentence's start and end in tokens. A row without marks is one sentence."""
    starts = [i for i, start in enumerate(row.get("sent_starts") or ()) if start and i > 0]
    return list(pairwise([0, *starts, len(row["words"])]))


def _write_conllu(rows: Iterator[Row], contents: Contents, stream: IO[bytes]) -> None:
    for row in rows:
        if contents.has_spans and not row.get("ents"):  # A word without a tag would read as O.
            row = {**row, "ents": [None] * len(row["words"])}
        lines = [f"# newdoc id = {' '.join(row['id'].split())}" if row.get("id") else "# newdoc"]
        if teacher := tools.columns_of(row).get(LABELLED_BY):
            lines.append(f"# {LABELLED_BY} = {' '.join(str(teacher).split())}")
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
            lines += [
                _word_line(row, i, numbers, space) for i, space in zip(kept, spaces, strict=True)
            ]
            lines.append("")
        stream.write("\n".join([*lines, ""]).encode())


def _word_line(row: Row, index: int, numbers: dict[int, int], space: bool) -> str:
    """Return a word's line of CoNLL-U. `numbers` maps the sentence's token indices to their ids."""

    def value(column: str) -> Any:
        return row[column][index] if row.get(column) else None

    head = 0 if value("heads") == index else numbers.get(value("heads"))
    dep = "root" if value("deps") == "ROOT" else value("deps")
    misc = [] if space else ["SpaceAfter=No"]
    if row.get("ents"):
        misc.append(f"name={escaped(value('ents') or '_')}")
    fields = [numbers[index], *map(value, ("words", "lemmas", "pos", "tags", "morphs"))]
    fields += [head, dep, None, "|".join(misc)]
    return "\t".join(
        "_" if field in (None, "") else _WHITE.sub(" ", str(field)) for field in fields
    )
