"""A corpus's documents as a model will meet them: in their real text, and several in a row."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, cycle, groupby, islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from oarlock.corpus.manifest import Corpus, in_blocks, to_rows
from oarlock.corpus.schema import DOC_COLUMNS, SCHEMA, TOKEN_COLUMNS, Row, joined, to_batch

SOURCE_COLUMNS = ["source_text", "source_starts"]
UNSPACED = "\u0e00-\u0e7f\u3001-\u30ff\u3400-\u9fff\uff01-\uff60"
_IS_UNSPACED = re.compile(f"[{UNSPACED}]")
"""This matches Thai, Chinese and Japanese, which are written without spaces."""


def note_source(row: Row, text: str, forms: Sequence[str | None]) -> None:
    """Keep a record's real text in its row, with the offset at which each word starts there.

    `forms` has None for each further word of a multiword token. Nothing is kept if the forms do not
    spell the text, or if the row's words and spaces already do.
    """
    if text == joined(row["words"], row.get("spaces")) and "spaces" in row:
        return
    starts = []
    position = start = 0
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
    """Keep the real text of a row that is mostly in a language without spaces.

    Such tokens were not apart in their text, whatever the file shows.
    """
    words = row["words"]
    unspaced = [bool(_IS_UNSPACED.search(word)) for word in words]
    if 2 * sum(unspaced) > len(words):
        neighbours = zip(unspaced, [*unspaced[1:], True], strict=True)
        spaces = [not (left or right) for left, right in neighbours]
        note_source(row, joined(words, spaces), words)


def in_real_text(row: Row) -> Row:
    """Return the row with the words and spaces of its real text, if it has kept one.

    The words of a multiword token become one, which is annotated as the word that heads them.
    """
    if not (text := row.get("source_text")):
        return row
    # Each group holds the words of one real token, which all have the same start.
    by_start = groupby(range(len(row["words"])), row["source_starts"].__getitem__)
    groups = [list(words) for _, words in by_start]
    token_of = {word: token for token, group in enumerate(groups) for word in group}
    heads = row.get("heads")

    def depth(word: int) -> int:
        steps = 0
        while heads and heads[word] not in (None, word):
            word = heads[word]
            steps += 1
        return steps

    head_words = [min(group, key=depth) if group[1:] else group[0] for group in groups]
    real = dict(row)
    for name in TOKEN_COLUMNS:
        if row.get(name):
            real[name] = [row[name][word] for word in head_words]
    starts = [row["source_starts"][group[0]] for group in groups]
    ends = [*starts[1:], len(text)]
    spaced_tokens = [text[start:end] for start, end in zip(starts, ends, strict=True)]
    real["words"] = [token.rstrip() for token in spaced_tokens]
    real["spaces"] = [token != token.rstrip() for token in spaced_tokens]
    real["text"] = joined(real["words"], real["spaces"])
    if heads:
        real["heads"] = [None if head is None else token_of[head] for head in real["heads"]]
    if row.get("sent_starts"):
        real["sent_starts"] = [row["sent_starts"][group[0]] for group in groups]
    if (ents := row.get("ents")) and len(groups) < len(ents):
        real["ents"] = _merged_tags(ents, groups)
    return real


def in_real_texts(table: pa.Table) -> pa.Table:
    """Return a table with `in_real_text` of each row."""
    if table["source_text"].null_count == len(table):
        return table
    return pa.Table.from_batches([to_batch(list(map(in_real_text, to_rows(table))), table.schema)])


def _merged_tags(ents: list[str | None], groups: list[list[int]]) -> list[str | None]:
    """Return for each group of words its first tag other than O, as valid IOB2."""
    merged = []
    previous = None
    for group in groups:
        tag = next((ents[word] for word in group if ents[word] != "O"), "O")
        if tag and tag[0] == "I" and (previous or "")[2:] != tag[2:]:
            tag = f"B{tag[1:]}"
        merged.append(tag)
        previous = tag
    return merged


def join_rows(rows: Sequence[Row]) -> Row:
    """Join several sentences into one document, which has the first one's file and line."""
    if len(rows) == 1:
        return rows[0]
    document = dict(rows[0])
    shifts = list(accumulate((len(row["words"]) for row in rows), initial=0))
    for name in TOKEN_COLUMNS:
        if any(row.get(name) for row in rows):
            document[name] = []
            for row in rows:
                document[name].extend(row.get(name) or [None] * len(row["words"]))
    if all(row.get("spaces") for row in rows):
        # A space parts the sentences, unless their language is written without spaces.
        for end, row in zip(shifts[1:-1], rows, strict=False):
            last_character = row["words"][-1][-1:]
            if not _IS_UNSPACED.match(last_character):
                document["spaces"][end - 1] = True
    else:
        document["spaces"] = None
    groups: dict[str, list[Row]] = {}
    for shift, row in zip(shifts, rows, strict=False):
        for at, head in enumerate(row.get("heads") or (), shift):
            document["heads"][at] = None if head is None else head + shift
        for group in row.get("spans") or ():
            moved = groups.setdefault(group["name"], [])
            for span in group["spans"]:
                moved.append({**span, "start": span["start"] + shift, "end": span["end"] + shift})
    document["spans"] = [{"name": name, "spans": spans} for name, spans in groups.items()] or None
    document["text"] = joined(document["words"], document["spaces"])
    return document


def join_in_groups(rows: Iterable[Row], lengths: Iterable[int]) -> Iterator[Row]:
    """Join consecutive rows into documents, whose numbers of rows cycle through `lengths`."""
    stream = iter(rows)
    for length in cycle(lengths):
        sentences = list(islice(stream, length))
        if not sentences:
            return
        yield join_rows(sentences)


def has_lone_sentences(corpus: Corpus) -> bool:
    """Say whether the corpus marks where sentences start, and no document has a second sentence."""
    if "sent_starts" not in corpus.manifest["annotated"]:
        return False
    for table in corpus.tables(["sent_starts"]):
        after_first_token = pc.list_flatten(pc.list_slice(table["sent_starts"], 1))
        if pc.any(after_first_token).as_py():
            return False
    return True


@dataclass(frozen=True)
class CorpusView:
    """A training or dev corpus in the form that a config's `[oarlock]` section asks for."""

    corpus: Corpus
    real_text: bool = False
    sentences: int = 1
    """Documents are joined in runs of 1, 2 and so on up to this many, and then 1 again."""

    @classmethod
    def of(cls, corpus: Corpus, section: dict[str, Any]) -> "CorpusView":
        """Return the view of a corpus that a config's `[oarlock]` section describes."""
        return cls(corpus, section.get("real_text", False), section.get("sentences", 1))

    def rows(self) -> Iterator[Row]:
        """Return the documents, in their real text and joined if the view asks for that."""
        columns = [*DOC_COLUMNS, *SOURCE_COLUMNS] if self.real_text else DOC_COLUMNS
        rows = self.corpus.rows(columns)
        return join_in_groups(map(in_real_text, rows), range(1, self.sentences + 1))

    def tables(self, size: int) -> Iterator[pa.Table]:
        """Yield the same documents in tables of this size."""
        if self.sentences == 1 and not self.real_text:
            yield from in_blocks(self.corpus.tables(), size)
            return
        rows, schema = self.rows(), pa.schema(map(SCHEMA.field, DOC_COLUMNS))
        while block := list(islice(rows, size)):
            yield pa.Table.from_batches([to_batch(block, schema)])
