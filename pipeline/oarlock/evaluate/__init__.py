"""A model's scores on annotated data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from oarlock.preprocess import PathLike, as_list

if TYPE_CHECKING:
    from distributed import Client


@dataclass(frozen=True)
class EvaluateResult:
    scores: dict[str, Any]
    """Under spaCy's keys, as `Language.evaluate` gives them."""
    docs: int
    tokens: int


def evaluate(
    model: PathLike,
    data: PathLike | Sequence[PathLike],
    output: PathLike | None = None,
    *,
    code: PathLike | None = None,
    workers: int | None = None,
    client: "Client | None" = None,
) -> EvaluateResult:
    """Score a model folder or package on a corpus or any readable files, and write `output`."""
    from oarlock.cluster.pool import Pool
    from oarlock.evaluate.stage import report, score
    from oarlock.pipelines.code import Code
    from oarlock.pipelines.models import ModelSpec
    from oarlock.preprocess.any_data import as_corpus, scratch_folder
    from oarlock.preprocess.convert import Converter
    from oarlock.preprocess.stage import Reading
    from oarlock.storage import owned
    from oarlock.storage.location import Location

    spec = ModelSpec.of(model, Code.read(code))
    target = None if output is None else Location.of(output)
    if target is not None:
        owned.check_replaceable(target)
    with Pool(client, workers) as pool, scratch_folder(pool, target) as scratch:
        corpus = as_corpus(as_list(data), scratch, Reading(Converter(spec), scratch=True), pool)
        scores = score(spec, corpus, pool)
    report(scores, corpus, target)
    return EvaluateResult(scores, corpus.docs, corpus.tokens)
