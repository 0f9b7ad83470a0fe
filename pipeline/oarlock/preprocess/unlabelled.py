"""Unlabelled text for a teacher: its passages, and those that must not be learnt from."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy

from oarlock import log, spec
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.near_duplicates import find_near_duplicates
from oarlock.corpus.passages import find_quoting
from oarlock.corpus.schema import Row
from oarlock.errors import InputError
from oarlock.formats.record import ReadOptions, Record
from oarlock.preprocess.convert import without_annotation
from oarlock.preprocess.edits import Edits
from oarlock.preprocess.language import foreign_language
from oarlock.preprocess.reading import Conversion
from oarlock.preprocess.splits import find_copies
from oarlock.preprocess.stage import Reading, make_corpus
from oarlock.runtime.cluster import Cluster
from oarlock.storage.location import Location

SHORTEST_PASSAGE, LONGEST_PASSAGE = 200, 1000
"""In characters. A longer text is cut at the first end of a sentence that lies between these."""
LEAST_NEW = 0.05
"""Text of which less than this share is not labelled already has been given by mistake."""
_ENDS = (
    re.compile(r"""(?:[^\W\dA-Z_]{3}|[\d)"”])[.!?]["”')]*\s+(?=[^\sa-z])|[。！？]\s*|\n\s*\n\s*"""),
    re.compile(r"[.!?;]\s+"),
    re.compile(r"\s+"),
)
"""Where a passage may end, the best kind of place first."""


@dataclass(frozen=True)
class Unlabelled:
    """The text that a teacher is to label."""

    files: list[str]
    reading: Reading
    corpus: Corpus
    left_out: numpy.ndarray
    """The hashes of its texts that people have labelled, or that repeat a dev or test text."""
    docs: int
    """The number of the other documents."""


@dataclass(frozen=True)
class Passages:
    """A conversion that is given only each record's text, in passages if `is_cut`."""

    inner: Conversion
    is_cut: bool

    @property
    def isolation(self) -> str:
        """The name of the user's code that the inner conversion loads."""
        return self.inner.isolation

    @property
    def digest(self) -> str:
        """A fingerprint of the settings that decide which rows a record gives."""
        return f"{self.inner.digest} of {'passages' if self.is_cut else 'texts'}"

    def describe(self) -> dict[str, Any]:
        """Return the inner conversion's entries for the manifest."""
        return self.inner.describe()

    def prepare(self, needs_tokens: bool) -> None:
        """Prepare the inner conversion."""
        self.inner.prepare(needs_tokens)

    def convert(self, record: Record) -> list[Row]:
        """Return a row for each passage, without any annotation that the record has."""
        kept = without_annotation(record, None)
        text = kept.pop("text")
        if "words" in kept:
            return self.inner.convert(Record(row=kept))
        texts = passages_of(text) if self.is_cut else [text]
        return [row for one in texts for row in self.inner.convert(Record(one, dict(kept)))]

    def finish(self, rows: list[Row]) -> list[Row]:
        """Have the inner conversion finish the rows."""
        return self.inner.finish(rows)


def passages_of(text: str) -> Iterator[str]:
    """Yield a long text as passages of a few sentences, and a short one as it is."""
    start = 0
    while len(text) - start > LONGEST_PASSAGE:
        window = start + SHORTEST_PASSAGE, start + LONGEST_PASSAGE
        found = (pattern.search(text, *window) for pattern in _ENDS)
        stop = next((match.end() for match in found if match), window[1])
        if passage := text[start:stop].strip():
            yield passage
        start = stop
    if rest := text[start:].strip() if start else text:
        yield rest


def read_unlabelled(
    files: spec.Files,
    gold_reading: Reading,
    gold: dict[str, Corpus],
    output: Location,
    cluster: Cluster,
) -> Unlabelled:
    """Read the text, find what must be left out of it, and refuse it if it can teach nothing."""
    paths, options = spec.as_list(files), gold_reading.options
    conversion = replace(gold_reading.conversion, edits=Edits())  # type: ignore[type-var]
    # A class belongs to a whole text.
    passages = Passages(conversion, is_cut="cats" not in gold["train"].manifest["annotated"])
    how = ReadOptions(
        encoding=options.encoding,
        delimiter=options.delimiter,
        text_column=options.text_column,
        text_only=True,
    )
    reading = Reading(passages, how, strict=gold_reading.strict)
    try:
        make_corpus(paths, output, reading, cluster)
    except InputError as error:
        raise InputError(f"--unlabelled: {error}") from None
    corpus = Corpus.open(output)
    held_out = [one for role, one in gold.items() if role != "train"]
    positions = [find_copies(corpus, list(gold.values()))]
    for one in held_out:
        positions += [find_near_duplicates(corpus, one).positions, find_quoting(corpus, one)]
    hashes = corpus.text_hashes()
    left_out = numpy.unique(hashes[numpy.concatenate(positions)])
    count = int(numpy.isin(hashes, left_out).sum())
    cause = "copy a labelled text, or nearly repeat one of the dev or test set"
    if corpus.docs - count < LEAST_NEW * corpus.docs:
        raise InputError(
            f"{count:,} of the {corpus.docs:,} unlabelled texts {cause}, so there is nothing new "
            "for a teacher to label. Give --unlabelled other texts of the same kind."
        )
    if count:
        log.info(f"{count:,} of {corpus.docs:,} unlabelled texts {cause}, and are left out.")
    return Unlabelled(paths, reading, corpus, left_out, corpus.docs - count)


def check_language(unlabelled: Corpus, gold: Corpus) -> None:
    """Refuse text in a language that the gold has none of."""
    if languages := foreign_language(unlabelled, gold):
        theirs, ours = languages
        raise InputError(
            f"The unlabelled text is in {theirs!r}, and the labelled data in {ours!r}, so the "
            f"teacher's labels would be guesses. Give --unlabelled text in {ours!r}. For a "
            "multilingual teacher and student, give --lang xx."
        )
