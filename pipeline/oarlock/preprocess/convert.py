"""Records to corpus rows: tokenize, align the spans, apply the edits."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from operator import add, gt
from typing import Any

from oarlock import log
from oarlock.accel.shared.tokenizer import Affixes, Splitter, Tokens
from oarlock.corpus.schema import ANNOTATIONS, SPANS_KEY, TOKEN_COLUMNS, Row, joined
from oarlock.corpus.views import note_unspaced
from oarlock.formats.record import Record, Rejected, shown
from oarlock.model.loading import ModelSpec, TokenizerSpec, loaded
from oarlock.preprocess.align import Aligner, TokenSpan
from oarlock.preprocess.edits import Edits, split_row
from oarlock.storage.fingerprint import fingerprint

MAX_CHARACTERS = 1_000_000
"""spaCy's own limit on a text."""
SAFE_RUN = 2000
"""Characters without white space. The tokenizer's time grows with the square of such a run."""


@dataclass(frozen=True)
class Converter:
    """The `Conversion` that makes corpus rows with a record's own annotation."""

    tokenizer: TokenizerSpec | ModelSpec
    edits: Edits = field(default_factory=Edits)
    no_accel: bool = False

    @property
    def isolation(self) -> str:
        """The name of the user's code that the tokenizer loads. See `Task.isolation`."""
        return self.tokenizer.isolation

    @property
    def digest(self) -> str:
        """A fingerprint of the settings that decide which rows a record gives."""
        marks = []
        if self.no_accel:
            marks.append("--no-accel")
        if self.edits.max_tokens:
            marks.append("document_hash")
        return fingerprint(self.tokenizer.digest, self.edits, *marks)

    def describe(self) -> dict[str, Any]:
        """Return the manifest's entry for the tokenizer."""
        return {"tokenizer": {"name": self.tokenizer.name, "digest": self.tokenizer.digest}}

    def prepare(self, needs_tokens: bool) -> None:
        """Load the tokenizer, if some of the files to read come without tokens."""
        if needs_tokens:
            _tokenizing(self.tokenizer, self.no_accel)

    def convert(self, record: Record) -> list[Row]:
        """Return the record's row: none if an option drops it, and several if it is split."""
        self.edits.apply_to_record(record)
        text = text_of(record, None if self.edits.max_tokens else MAX_CHARACTERS)
        row = record.row
        if len(text) > SAFE_RUN and ("words" not in row or "spaces" in row):
            check_runs(text, self.tokenizer)
        row["text"] = text
        if "predictions" in row and self.edits != Edits():  # They would not match it any more.
            del row["predictions"]
        if "words" not in row:
            if record.tokens is None:
                row["words"], row["spaces"] = self._tokenize(text)
            else:
                row["words"], row["spaces"] = _own_tokens(text, record)
        if not (text.isascii() or row.keys() & {"spaces", "source_text"} or record.spans):
            note_unspaced(row)
        if record.spans is not None or record.groups is not None:
            _add_spans(record, Aligner(row, record.problems, record.counts_utf16))
        if record.cats is not None:
            row["cats"] = [{"label": label, "value": value} for label, value in record.cats.items()]
            row["only_positive"] = record.only_positive
        elif record.is_submitted and not any(row.get(kind) for kind in ANNOTATIONS):
            row["only_positive"] = True
        if not self.edits.apply_to_row(record):
            return []
        return split_row(row, self.edits.max_tokens) if self.edits.max_tokens else [row]

    def finish(self, rows: list[Row]) -> list[Row]:
        """Return the rows as they are, because `convert` has done all the work."""
        return rows

    @cached_property
    def _tokenize(self) -> Callable[[str], Tokens]:
        return _tokenizing(self.tokenizer, self.no_accel)


@lru_cache(maxsize=1)
def _tokenizing(spec: TokenizerSpec | ModelSpec, no_accel: bool) -> Callable[[str], Tokens]:
    from spacy.tokenizer import Tokenizer  # type: ignore[import-not-found]

    from oarlock.patches.special_cases import without_special_cases

    rules = None
    if not no_accel and isinstance(spec, TokenizerSpec) and spec.is_standard:
        with without_special_cases():
            nlp = spec.build()
        rules = nlp.Defaults.tokenizer_exceptions
    else:
        nlp = loaded(spec).nlp
    if no_accel or type(nlp.tokenizer) is not Tokenizer:
        return partial(_through_doc, spec)
    log.debug("Accelerated in preprocessing: the tokenizer.")
    return Splitter(nlp.tokenizer, rules)


def _through_doc(spec: TokenizerSpec | ModelSpec, text: str) -> Tokens:
    doc = loaded(spec).nlp.tokenizer(text)
    starts, lengths, spaces = doc.to_array(["IDX", "LENGTH", "SPACY"]).T.tolist()
    if not starts or starts[-1] + lengths[-1] + spaces[-1] != len(text):
        raise Rejected("text-changed", "the tokenizer changes this text, so offsets would shift")
    return _cut(text, starts, list(map(add, starts, lengths)))


def _cut(text: str, starts: list[int], ends: list[int]) -> Tokens:
    words = [text[start:end] for start, end in zip(starts, ends, strict=True)]
    return words, list(map(gt, [*starts[1:], len(text)], ends))


def text_of(record: Record, limit: int | None) -> str:
    """Return a record's text. Reject one that is empty, badly encoded or longer than `limit`."""
    text = record.text
    if text is None and "words" in record.row:
        text = joined(record.row["words"], record.row.get("spaces"))
    if not text or text.isspace():
        raise Rejected("empty", "the record has no text")
    if limit and len(text) > limit:
        raise Rejected(
            "too-large",
            f"the text is over spaCy's {limit:,} characters. Split it with --max-tokens",
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Rejected(
            "bad-encoding",
            f"character {error.start + 1} is not valid in the file's encoding. Check --encoding",
        ) from None
    return text


def without_annotation(record: Record, limit: int | None) -> Row:
    """Return a record's id, metadata and text, and its words if it has no text of its own."""
    record.problems.clear()  # They concern annotation that is not used.
    row: Row = {name: record.row[name] for name in ("id", "meta") if name in record.row}
    row["text"] = text_of(record, limit)
    if "words" in record.row and "spaces" not in record.row:
        row["words"] = record.row["words"]
    return row


def check_runs(text: str, spec: TokenizerSpec | ModelSpec) -> None:
    """Reject a text with a long run without white space, on which the tokenizer would stall.

    spaCy searches the whole run again for each mark at its ends. Its patterns for URLs and for dots
    do so too, twenty times as fast, for each colon and each dot in a row.
    """
    for run in text.split():
        if len(run) > SAFE_RUN and hasattr(tokenizer := loaded(spec).nlp.tokenizer, "url_match"):
            most = SAFE_RUN**2 // len(run)
            inner = (run.count(":") + 2 * run.count("..")) // 20
            if Affixes(tokenizer).marks_at_ends(run, most) + inner > most:
                raise Rejected(
                    "too-tangled",
                    f"{shown(run)} is {len(run):,} characters without white space, with so many "
                    "marks that spaCy's tokenizer would stall. Remove it, or add spaces",
                )


def _own_tokens(text: str, record: Record) -> Tokens:
    """Return the record's own tokens, and a token for any white space beyond one trailing space."""
    assert record.tokens is not None
    tokens: list[tuple[int, int]] = []
    places = []
    position = 0
    for start, end in [*record.tokens, (len(text), len(text))]:
        gap = position
        if tokens and text[position : position + 1] == " ":
            gap += 1
        if gap < start:
            tokens.append((gap, start))
        places.append(len(tokens))
        tokens.append((start, end))
        position = end
    del tokens[-1], places[-1]
    if len(tokens) > len(places):
        for column in set(TOKEN_COLUMNS) & set(record.row):
            record.row[column] = _spread(column, record.row[column], places, len(tokens))
    return _cut(text, [start for start, _ in tokens], [end for _, end in tokens])


def _spread(column: str, values: list[Any], places: list[int], size: int) -> list[Any]:
    """Return a token column with its values moved to `places`, among added white-space tokens."""
    spread: list[Any] = [None] * size
    for place, value in zip(places, values, strict=True):
        spread[place] = places[value] if column == "heads" and value is not None else value
    if column == "ents":
        for index in reversed(sorted(set(range(size)) - set(places))):  # noqa: C413
            after = spread[index + 1] if index + 1 < size else None
            spread[index] = after if after and after[0] == "I" else "O"
    return spread


def _add_spans(record: Record, aligner: Aligner) -> None:
    groups = [_group(name, aligner.align(spans)) for name, spans in (record.groups or {}).items()]
    aligner.unknown = list(record.unknown)
    if record.spans is not None:
        spans = aligner.align(record.spans)
        if record.groups is None:
            groups.append(_group(SPANS_KEY, spans))
        if "ents" not in record.row:
            record.row["ents"], record.row["ent_kb_ids"] = aligner.tags(spans)
    if groups:
        record.row["spans"] = groups


def _group(name: str, spans: list[TokenSpan]) -> Row:
    fields = [
        {"start": start, "end": end, "label": label, "kb_id": kb_id}
        for start, end, label, kb_id in spans
    ]
    return {"name": name, "spans": fields}
