"""A model's predictions over any amount of text, as a corpus."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from oarlock.preprocess import CorpusResult, PathLike, as_list

if TYPE_CHECKING:
    from distributed import Client


def annotate(
    model: PathLike,
    inputs: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    code: PathLike | None = None,
    format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    text_column: str | None = None,
    strict: bool = False,
    gpus: int | None = None,
    gpu_id: int | None = None,
    workers: int | None = None,
    client: "Client | None" = None,
) -> CorpusResult:
    """Run a model over the texts of `inputs`. Their ids and other columns are kept."""
    from oarlock.cluster.pool import Pool
    from oarlock.cluster.roles import Gpus
    from oarlock.formats.record import ReadOptions
    from oarlock.pipelines.code import Code
    from oarlock.pipelines.models import ModelSpec
    from oarlock.preprocess.predictions import Predictor
    from oarlock.preprocess.stage import Reading, make_corpus
    from oarlock.storage.location import Location

    spec = ModelSpec.of(model, Code.read(code))
    options = ReadOptions(format, encoding, delimiter, text_column, text_only=True)
    reading = Reading(Predictor(spec), options, strict=strict, predicts=True)
    with Pool(client, workers, Gpus.of(gpus, gpu_id)) as pool:
        pool.check_visible(spec.locations)
        return make_corpus(as_list(inputs), Location.of(output), reading, pool)
