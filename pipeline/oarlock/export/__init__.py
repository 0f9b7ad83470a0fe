"""A corpus as one `.spacy`, `.jsonl` or `.conllu` file."""

from collections.abc import Sequence
from dataclasses import dataclass

from oarlock.preprocess import PathLike, as_list


@dataclass(frozen=True)
class ExportResult:
    output: str
    docs: int
    left_out: list[str]
    """Kinds of annotation in the corpus that the format has no place for."""


def export(
    data: PathLike | Sequence[PathLike], output: PathLike, *, lang: str | None = None
) -> ExportResult:
    """Write a corpus, or any readable files, in the format that `output` ends in."""
    from oarlock import progress
    from oarlock.cluster.pool import Pool
    from oarlock.export.writers import writer_for
    from oarlock.pipelines.code import Code
    from oarlock.pipelines.tokenizers import TokenizerSpec
    from oarlock.preprocess.any_data import as_corpus, scratch_folder
    from oarlock.preprocess.convert import Converter
    from oarlock.preprocess.stage import Reading
    from oarlock.storage import owned
    from oarlock.storage.location import Location

    target = Location.of(output)
    writer = writer_for(target)
    owned.check_replaceable(target)
    reading = Reading(Converter(TokenizerSpec.of(None, lang, Code())), scratch=True)
    with Pool() as pool, scratch_folder(pool, target) as scratch:
        corpus = as_corpus(as_list(data), scratch, reading, pool)
        with owned.replacing(target) as stream:
            left_out = writer.write_all(corpus, stream)
    progress.say(f"Wrote {corpus.docs:,} documents to {target}")
    if left_out:
        progress.say(f"  This format has no place for: {', '.join(left_out)}.")
    return ExportResult(str(target), corpus.docs, left_out)
