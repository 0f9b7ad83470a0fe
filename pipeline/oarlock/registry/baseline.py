"""What `oarlock drift` compares new text with: a model's training words, and its test texts."""

from dataclasses import dataclass

import numpy
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from oarlock import log
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.views import SOURCE_COLUMNS, UNSPACED
from oarlock.storage.location import Location

MOST_TEXTS = 5000
RUN = 10
"""Texts are sampled and resampled in runs of so many, because neighbours tend to be alike."""
MOST_WORDS = 500_000
COLUMNS = ["text", "words", "spaces", "file", "line", *SOURCE_COLUMNS]
_TEXTS, _WORDS = "texts.parquet", "words.parquet"
PROBABILITIES = "probabilities"


def words_in(texts: pa.ChunkedArray) -> list[list[str]]:
    """Return each text's runs of letters and digits, in lower case and with 0 for every digit.

    They do not depend on how a file was tokenized. In a script without spaces, each is a character.
    """
    return [list(filter(None, words)) for words in _split(texts).to_pylist()]


def _split(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    plain = pc.replace_substring_regex(pc.utf8_lower(texts), "[0-9]", "0")
    spaced = pc.replace_substring_regex(plain, f"([{UNSPACED}])", r" \1 ")
    return pc.split_pattern_regex(spaced, r"[^\pL\pM\pN]+")


@dataclass(frozen=True)
class Baseline:
    """The folder that has one model's baseline."""

    place: Location

    @property
    def exists(self) -> bool:
        """Whether it has been written whole."""
        return (self.place / _TEXTS).exists()

    def store(
        self,
        train: Corpus,
        scored: Corpus,
        probabilities: numpy.ndarray | None = None,
        trained_on: numpy.ndarray | None = None,
    ) -> None:
        """Keep the training words, and a sample of the texts on which the model was scored.

        `probabilities` are those of a classifier that was cross-validated on its training texts.
        `trained_on` has the hashes of its training texts, if the corpora have changed since.
        """
        (self.place / _TEXTS).remove()
        words = set[str]()
        with log.phase("Listing the training words", train.docs, "documents") as shown:
            for table in train.tables(["text", "text_hash"]):
                shown.done += len(table)
                if trained_on is not None:
                    table = table.filter(numpy.isin(table["text_hash"].to_numpy(), trained_on))
                words.update(pc.unique(pc.list_flatten(_split(table["text"]))).to_pylist())
                if len(words) > MOST_WORDS:
                    break
        self._write(_WORDS, pa.table({"word": pa.array(sorted(words), pa.string())}))
        positions = numpy.arange(scored.docs)
        if trained_on is not None:
            positions = positions[~numpy.isin(scored.text_hashes(), trained_on)]
        if not (len(positions) and words):
            return
        every = -(-len(positions) // MOST_TEXTS)
        positions = positions[numpy.arange(len(positions)) // RUN % every == 0]
        texts = scored.take(positions, COLUMNS)
        if probabilities is not None:
            texts = texts.append_column(PROBABILITIES, pa.array(list(probabilities[positions])))
        self._write(_TEXTS, texts)

    def texts(self) -> pa.Table:
        """Return the sample of texts, with any `PROBABILITIES`."""
        return self._read(_TEXTS)

    def words(self) -> frozenset[str]:
        """Return the training words."""
        return frozenset(self._read(_WORDS)["word"].to_pylist())

    def _write(self, name: str, table: pa.Table) -> None:
        with (self.place / name).writing() as stream:
            pq.write_table(table, stream, compression="zstd")

    def _read(self, name: str) -> pa.Table:
        with (self.place / name).open() as stream:
            return pq.ParquetFile(stream).read(use_threads=False)
