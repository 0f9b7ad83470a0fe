"""A model's scores on annotated data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from oarlock.preprocess import PathLike

if TYPE_CHECKING:
    from distributed import Client


@dataclass(frozen=True)
class EvaluateResult:
    scores: dict[str, Any]
    """Under spaCy's keys, as `Language.evaluate` gives them."""
    intervals: dict[str, Any]
    """The 95% interval of each headline score and each label's F, under the same keys."""
    counts: dict[str, Any]
    """The true positives, false positives and false negatives of those that have them."""
    docs: int
    tokens: int


def evaluate(
    model: PathLike,
    data: PathLike | Sequence[PathLike],
    output: PathLike | None = None,
    *,
    report: PathLike | None = None,
    code: PathLike | None = None,
    gpus: int | None = None,
    gpu_id: int | None = None,
    workers: int | None = None,
    client: "Client | None" = None,
) -> EvaluateResult:
    """Score a model folder or package on a corpus or any readable files.

    `output` is a JSON file to write, and `report` an HTML page.
    """
    from oarlock.cluster.pool import Pool
    from oarlock.cluster.roles import Gpus
    from oarlock.evaluate.command import evaluate_files

    with Pool(client, workers, Gpus.of(gpus, gpu_id)) as pool:
        return evaluate_files(model, data, output, report, code, pool)
