"""Annotation files to a corpus."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distributed import Client

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class CorpusResult:
    corpus: str
    docs: int
    tokens: int
    records: int
    """Every record of the input: each was kept (perhaps repaired), rejected or dropped."""
    repaired: int
    rejected: int
    dropped: int
    """Left out because an option asked for it."""
    labels: dict[str, dict[str, int]]
    warnings: list[str]
    reused: bool
    """Nothing had changed, so no input was read."""


def as_list(inputs: PathLike | Sequence[PathLike]) -> list[str]:
    given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    return [os.fspath(one) for one in given]


def preprocess(
    inputs: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    config: PathLike | None = None,
    lang: str | None = None,
    code: PathLike | None = None,
    format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    text_column: str | None = None,
    label_columns: Sequence[str] = (),
    label_names: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    drop_labels: Sequence[str] = (),
    drop_unlabelled: bool = False,
    dedupe: bool = False,
    max_tokens: int | None = None,
    strict: bool = False,
    workers: int | None = None,
    client: "Client | None" = None,
) -> CorpusResult:
    """Read files, folders, globs or URLs into a Parquet corpus at `output`.

    The arguments are the options of `oarlock preprocess`. A rerun reads only what has changed.
    """
    from oarlock.cluster.pool import Pool
    from oarlock.formats.record import ReadOptions
    from oarlock.pipelines.code import Code
    from oarlock.pipelines.tokenizers import TokenizerSpec
    from oarlock.preprocess.convert import Converter
    from oarlock.preprocess.edits import Edits
    from oarlock.preprocess.stage import Reading, make_corpus
    from oarlock.storage.location import Location

    options = ReadOptions(
        format, encoding, delimiter, text_column, tuple(label_columns), tuple(label_names)
    )
    edits = Edits(dict(rename or {}), tuple(drop_labels), drop_unlabelled, max_tokens)
    converter = Converter(TokenizerSpec.of(config, lang, Code.read(code)), edits)
    with Pool(client, workers) as pool:
        reading = Reading(converter, options, dedupe=dedupe, strict=strict)
        return make_corpus(as_list(inputs), Location.of(output), reading, pool)
