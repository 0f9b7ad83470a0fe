"""Corrected records, which take the place of those in the data that have their text or their id.

The text counts first, because an annotation tool may number its records anew.
"""

from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import islice
from typing import Any

import orjson

from oarlock import log, spec
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.schema import DOC_COLUMNS, SPANS_KEY, Row, entities, hash_of
from oarlock.errors import InputError
from oarlock.formats.detect import READERS, detect
from oarlock.formats.record import (
    Declined,
    Dropped,
    Layout,
    NotAnnotations,
    Problem,
    ReadOptions,
    Record,
    Rejected,
)
from oarlock.formats.sources import Source, find_sources
from oarlock.formats.tools import columns_of
from oarlock.formats.view import View
from oarlock.preprocess.convert import Converter, text_of
from oarlock.preprocess.edits import Edits
from oarlock.preprocess.findings import listed
from oarlock.preprocess.stage import Reading, make_corpus
from oarlock.runtime.cluster import Cluster
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location

MOST_CORRECTIONS = 100_000
"""They are held in memory, and go to every worker."""
_ANNOTATION = set(DOC_COLUMNS) - {"text", "words", "spaces"}
_ENTITIES = ("ents", "ent_kb_ids", "ent_ids", "spans")


@dataclass(frozen=True)
class Correction:
    """A record that someone has reviewed."""

    record: Record
    place: str
    rejects: bool = False

    @cached_property
    def text(self) -> str:
        """The record's text, also where its file has only words."""
        return text_of(self.record, None)


@dataclass(frozen=True)
class Corrected:
    """The `Conversion` that corrects each record before it is converted."""

    inner: Converter
    by_text: dict[int, Correction]
    """Each correction, under the hash of the text that it corrects."""

    @property
    def isolation(self) -> str:
        """The name of the user's code that the tokenizer loads."""
        return self.inner.isolation

    @property
    def edits(self) -> Edits:
        """The changes that the options make, also to the corrections."""
        return self.inner.edits

    @property
    def digest(self) -> str:
        """A fingerprint of the settings and the corrections."""
        return fingerprint(self.inner.digest, list(map(repr, self.by_text.items())))

    def describe(self) -> dict[str, Any]:
        """Return the manifest's entry for the tokenizer."""
        return self.inner.describe()

    def prepare(self, needs_tokens: bool) -> None:
        """Load the tokenizer, which a correction may need where its record does not."""
        self.inner.prepare(needs_tokens=True)

    def convert(self, record: Record) -> list[Row]:
        """Return a record's rows. A correction may also be of one excerpt of a long record."""
        if correction := self._correction_of(text_of(record, None)):
            return self._converted(record, correction)
        rows = self.inner.convert(record)
        return [new for row in rows for new in self._excerpt(row)] if len(rows) > 1 else rows

    def finish(self, rows: list[Row]) -> list[Row]:
        """Return the rows as they are."""
        return rows

    def _correction_of(self, text: str) -> Correction | None:
        return self.by_text.get(hash_of(text.encode()))

    def _excerpt(self, row: Row) -> list[Row]:
        if (correction := self._correction_of(row["text"])) is None:
            return [row]
        return [] if correction.rejects else self._converted(Record(row["text"], row), correction)

    def _converted(self, record: Record, correction: Correction) -> list[Row]:
        if correction.rejects:
            raise Dropped("corrected", f"its correction rejects it ({correction.place})")
        has_only_tags = "ents" in record.row and not _has_spans(record)
        _correct(record, deepcopy(correction.record))
        try:
            rows = self.inner.convert(record)
        except Rejected as rejection:
            raise Rejected(*_placed(rejection.problem, correction)) from None
        record.problems[:] = [_placed(problem, correction) for problem in record.problems]
        for row in rows if has_only_tags else ():
            _drop_repeated_entities(row)
        return rows


def _has_spans(record: Record) -> bool:
    return record.spans is not None or record.groups is not None or "spans" in record.row


def _drop_repeated_entities(row: Row) -> None:
    """Drop the group of spans that comes with offsets, unless it says more than the tags do."""
    match row.get("spans"):
        case [{"name": name, "spans": spans}] if name == SPANS_KEY:
            places = {(span["start"], span["end"], span["label"]) for span in spans}
            if places == set(entities(row["ents"])):
                del row["spans"]


def _placed(problem: Problem, correction: Correction) -> Problem:
    return type(problem)(problem.kind, f"as corrected in {correction.place}, {problem.detail}")


def _correct(record: Record, new: Record) -> None:
    """Give a record its correction's labels. What a correction does not annotate stays."""
    row = record.row
    identity: Row = {name: row[name] for name in ("id", "document_hash") if name in row}
    if columns := columns_of(row) | columns_of(new.row):
        identity["meta"] = orjson.dumps(columns).decode()
    if not _has_labels(new):  # Someone has submitted it without any.
        if _has_spans(record) or row.keys() & {*_ENTITIES}:
            new.spans = []
        if record.cats is not None or "cats" in row:
            new.cats, new.only_positive = {}, True
    record.problems[:] = new.problems
    if text_of(new, None) != text_of(record, None) or new.row.keys() & _ANNOTATION:
        if new.cats is None and "cats" not in new.row:
            new.cats, new.only_positive = _categories(record), record.only_positive
        for name in (one.name for one in fields(Record) if one.name != "problems"):
            setattr(record, name, getattr(new, name))
    else:
        if new.spans is not None or new.groups is not None:
            record.spans, record.groups, record.unknown = new.spans, new.groups, new.unknown
            record.counts_utf16 = new.counts_utf16
            record.row = {name: value for name, value in row.items() if name not in _ENTITIES}
        if new.cats is not None:
            _correct_categories(record, new)
    record.row.pop("predictions", None)
    record.row.update(identity)


def _categories(record: Record) -> dict[str, float] | None:
    if "cats" in record.row:
        return {category["label"]: category["value"] for category in record.row["cats"]}
    return record.cats


def _correct_categories(record: Record, new: Record) -> None:
    """A yes-or-no answer about one class leaves the others as they are."""
    before = {} if new.only_positive else _categories(record) or {}
    record.cats = before | (new.cats or {})
    record.only_positive |= new.only_positive


def _has_labels(record: Record) -> bool:
    """Say whether a record says anything of its labels, if only that it has none."""
    given = record.spans, record.groups, record.cats
    return any(one is not None for one in given) or bool(record.row.keys() & _ANNOTATION)


def files_of(corrections: spec.Files | None) -> list[str]:
    """Return the paths of the corrections, without the folders that are still empty."""

    def is_empty(place: Location) -> bool:
        is_folder = place.exists() and place.info()["type"] == "directory"
        return is_folder and all(name.startswith(".") for name in place.names())

    return [path for path in spec.as_list(corrections or []) if not is_empty(Location.of(path))]


def with_corrections(
    reading: Reading, options: spec.Annotations, inputs: list[str], work: Location, cluster: Cluster
) -> tuple[Reading, dict[str, int] | None]:
    """Return the reading that applies the options' corrections, and how many of them match.

    `inputs` are the files of all the sets. They are read as they are into `work`, to be matched.
    """
    if not (files := files_of(options.corrections)):
        return reading, None
    sources = find_sources(files)
    if shared := set(map(str, sources)) & set(map(str, find_sources(inputs))):
        raise InputError(
            f"{min(shared)} is both data and a correction. Keep the corrections in a folder "
            "outside the data."
        )
    corrections, unusable = _read(sources, reading)
    converter = reading.conversion
    assert isinstance(converter, Converter)
    as_given = replace(converter, edits=Edits(max_tokens=converter.edits.max_tokens))
    make_corpus(inputs, work, Reading(as_given, reading.options, is_quiet=True), cluster)
    targets = _targets(corrections, Corpus.open(work))
    by_text = {
        text: one for one, texts in zip(corrections, targets, strict=True) for text in sorted(texts)
    }
    unmatched = [one.place for one, texts in zip(corrections, targets, strict=True) if not texts]
    matched = len(corrections) - len(unmatched)
    _announce(matched, list(by_text.values()), unmatched, unusable)
    counts = {"matched": matched, "unmatched": len(unmatched), "unusable": len(unusable)}
    return replace(reading, conversion=Corrected(converter, by_text)), counts


def _announce(
    matched: int, applied: list[Correction], unmatched: list[str], unusable: list[str]
) -> None:
    said = f"Corrections: {matched:,} matched, {len(unmatched):,} did not."
    if rejecting := sum(one.rejects for one in applied):
        said += f" They reject {log.plural(rejecting, 'record')}."
    if superseded := matched - len({id(one) for one in applied}):
        said += f" For {superseded:,}, a later one of the same record counts."
    log.info(said)
    if unmatched:
        log.warning(
            f"{log.plural(len(unmatched), 'correction', 'have')} neither the text nor the id of "
            f"one record, and nothing is done with it: {listed(unmatched, 3)}. Put new records "
            "among the data."
        )
    if unusable:
        log.warning(
            f"{log.plural(len(unusable), 'correction', 'change')} nothing: {listed(unusable, 3)}."
        )


def _read(sources: list[Source], reading: Reading) -> tuple[list[Correction], list[str]]:
    """Return the corrections in order, and the place and the fault of each that is of no use."""
    with log.phase("Reading the corrections"):
        every = (one for source in sources for one in _corrections_in(source, reading.options))
        read = list(islice(every, MOST_CORRECTIONS + 1))
    if len(read) > MOST_CORRECTIONS:
        raise InputError(
            f"There are over {MOST_CORRECTIONS:,} corrections. Give so many as the data itself."
        )
    unusable = [one for one in read if isinstance(one, str)]
    if unusable and reading.strict:
        raise InputError(f"{unusable[0]}. Fix it, or leave out --strict.")
    return [one for one in read if isinstance(one, Correction)], unusable


def _corrections_in(source: Source, options: ReadOptions) -> Iterator[Correction | str]:
    try:
        layout = _layout_of(source, options)
    except NotAnnotations as error:
        if source.named:
            raise
        yield str(error).rstrip(".")
        return
    reader = READERS[layout.format]
    for line, raw in reader.scan(View(source, layout)):
        place = f"{source}, line {line}"
        try:
            try:
                correction = Correction(reader.parse(raw, layout), place)
            except Declined as declined:
                correction = Correction(declined.record, place, rejects=True)
            text_of(record := correction.record, None)
        except Rejected as rejection:
            yield f"{place}: {rejection.problem.detail}"
            continue
        is_reviewed = correction.rejects or record.is_submitted or _has_labels(record)
        yield correction if is_reviewed else f"{place}: the record has no annotation"


def _layout_of(source: Source, options: ReadOptions) -> Layout:
    """Corrections may have the data's columns, or come from a tool that has its own."""
    with suppress(InputError):
        return detect(source, replace(options, format=None, encoding=None, delimiter=None))
    return detect(source, ReadOptions())


def _targets(corrections: list[Correction], corpus: Corpus) -> list[set[int]]:
    """Return for each correction the hashes of the texts that it corrects."""
    by_text: dict[str, set[int]] = {_unspaced(one.text): set() for one in corrections}
    by_id: dict[str | None, set[int]] = {one.record.row.get("id"): set() for one in corrections}
    documents = set[int]()
    with log.phase("Matching the corrections", corpus.docs, "documents") as shown:
        for row in corpus.rows(["text", "id", "text_hash", "document_hash"]):
            if whole := row.get("document_hash"):
                documents.add(whole)
            by_text.get(_unspaced(row["text"]), set()).add(row["text_hash"])
            if row.get("id") in by_id and row.get("id") is not None:
                by_id[row["id"]].add(whole or row["text_hash"])
            shown.done += 1
    targets = []
    for one in corrections:
        same_text = by_text[_unspaced(one.text)] | (documents & {hash_of(one.text.encode())})
        same_id = by_id[one.record.row.get("id")]
        # Files that each number their records from 1 have ids that name no one record.
        targets.append(same_text or (same_id if len(same_id) == 1 else set()))
    return targets


def _unspaced(text: str) -> str:
    return "".join(text.split())
