"""A corpus's documents as a model will meet them: in their real text, and several in a row."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, cycle, groupby, islice
from typing import Any

import pyarrow.compute as pc

from oarlock.corpus.manifest import Corpus
from oarlock.corpus.schema import DOC_COLUMNS, TOKEN_COLUMNS, Row, joined

SOURCE_COLUMNS = ["source_text", "source_starts"]
_UNSPACED = "\u0e00-\u0e7f\u3001-\u30ff\u3400-\u9fff\uff01-\uff60"
_IS_UNSPACED = re.compile(f"[{_UNSPACED}]")
"""Thai, Chinese and Japanese, which are written without spaces."""


def note_source(row: Row, text: str, forms: Sequence[str | None]) -> None:
    """Keep a record's real text. `forms` has None for each further word of a multiword token."""
    if text == joined(row["words"], row.get("spaces")) and "spaces" in row:
        return
    starts, position, start = [], 0, 0
    for form in forms:
        if form is not None:
            start = text.find(form, position)
            if start < 0 or text[position:start].strip():
                return
            position = start + len(form)
        starts.append(start)
    if not text[position:].strip():
        row.update(source_text=text, source_starts=starts)


def note_unspaced(row: Row) -> None:
    """Tokens of a language without spaces were not apart in their text, whatever the file shows."""
    words = row["words"]
    marked = [bool(_IS_UNSPACED.search(word)) for word in words]
    if 2 * sum(marked) > len(words):
        spaces = [
            not (one or other) for one, other in zip(marked, [*marked[1:], True], strict=True)
        ]
        note_source(row, joined(words, spaces), words)


def in_real_text(row: Row) -> Row:
    """The words of a multiword token become one, which is annotated as the one that heads them."""
    if not (text := row.get("source_text")):
        return row
    groups = [
        list(run) for _, run in groupby(range(len(row["words"])), row["source_starts"].__getitem__)
    ]
    place = {word: number for number, group in enumerate(groups) for word in group}
    heads = row.get("heads")

    def depth(word: int) -> int:
        steps = 0
        while heads and heads[word] not in (None, word):
            word, steps = heads[word], steps + 1
        return steps

    chosen = [min(group, key=depth) if group[1:] else group[0] for group in groups]
    real = {
        **row,
        **{name: [row[name][at] for at in chosen] for name in TOKEN_COLUMNS if row.get(name)},
    }
    starts = [row["source_starts"][group[0]] for group in groups]
    pieces = [text[a:b] for a, b in zip(starts, [*starts[1:], len(text)], strict=True)]
    real["words"] = [piece.rstrip() for piece in pieces]
    real["spaces"] = [piece != piece.rstrip() for piece in pieces]
    real["text"] = joined(real["words"], real["spaces"])
    if heads:
        real["heads"] = [None if head is None else place[head] for head in real["heads"]]
    if row.get("sent_starts"):
        real["sent_starts"] = [row["sent_starts"][group[0]] for group in groups]
    if (ents := row.get("ents")) and len(groups) < len(ents):
        tags = [next((ents[at] for at in group if ents[at] != "O"), "O") for group in groups]
        real["ents"] = [
            f"B{tag[1:]}" if tag and tag[0] == "I" and (before or "")[2:] != tag[2:] else tag
            for before, tag in zip([None, *tags], tags, strict=False)
        ]
    return real


def in_a_row(rows: Sequence[Row]) -> Row:
    """Several sentences as one document. It has the first one's file and line."""
    if len(rows) == 1:
        return rows[0]
    run, shifts = dict(rows[0]), list(accumulate((len(row["words"]) for row in rows), initial=0))
    for name in TOKEN_COLUMNS:
        if any(row.get(name) for row in rows):
            run[name] = [
                value for row in rows for value in row.get(name) or [None] * len(row["words"])
            ]
    if all(row.get("spaces") for row in rows):
        for end, row in zip(shifts[1:-1], rows, strict=False):
            run["spaces"][end - 1] |= not _IS_UNSPACED.match(row["words"][-1][-1:])
    else:
        run["spaces"] = None
    spans: dict[str, list[Row]] = {}
    for shift, row in zip(shifts, rows, strict=False):
        for at, head in enumerate(row.get("heads") or (), shift):
            run["heads"][at] = None if head is None else head + shift
        for group in row.get("spans") or ():
            moved = (
                {**s, "start": s["start"] + shift, "end": s["end"] + shift} for s in group["spans"]
            )
            spans.setdefault(group["name"], []).extend(moved)
    run["spans"] = [{"name": name, "spans": some} for name, some in spans.items()] or None
    return {**run, "text": joined(run["words"], run["spaces"])}


def in_runs(rows: Iterable[Row], lengths: Iterable[int]) -> Iterator[Row]:
    stream = iter(rows)
    for length in cycle(lengths):
        if not (run := list(islice(stream, length))):
            return
        yield in_a_row(run)


def has_lone_sentences(corpus: Corpus) -> bool:
    """Whether it marks where sentences start, and no document has a second one."""
    if "sent_starts" not in corpus.manifest["annotated"]:
        return False
    later = (
        pc.list_flatten(pc.list_slice(t["sent_starts"], 1)) for t in corpus.tables(["sent_starts"])
    )
    return not any(pc.any(starts).as_py() for starts in later)


@dataclass(frozen=True)
class CorpusView:
    """What a config's `[oarlock]` section asks of the training and dev data."""

    corpus: Corpus
    real_text: bool = False
    sentences: int = 1
    """Documents are joined in runs of 1, 2 and so on up to this many, and then 1 again."""

    @classmethod
    def of(cls, corpus: Corpus, section: dict[str, Any]) -> "CorpusView":
        return cls(corpus, section.get("real_text", False), section.get("sentences", 1))

    def rows(self) -> Iterator[Row]:
        rows = self.corpus.rows([*DOC_COLUMNS, *SOURCE_COLUMNS * self.real_text])
        return in_runs(map(in_real_text, rows), range(1, self.sentences + 1))
