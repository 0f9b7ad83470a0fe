"""Two models on the same documents."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from oarlock.preprocess import PathLike

if TYPE_CHECKING:
    from distributed import Client


@dataclass(frozen=True)
class Difference:
    a: float
    b: float
    difference: float
    """B's score less A's."""
    interval: tuple[float, float]
    """Of the difference, at 95%, by a paired bootstrap."""


@dataclass(frozen=True)
class WorseDocument:
    file: str
    line: int
    text: str
    """Shortened if it is long."""
    mistakes_a: int
    mistakes_b: int
    new_mistakes: list[str]


@dataclass(frozen=True)
class CompareResult:
    docs: int
    scores: dict[str, Difference]
    labels: dict[str, dict[str, Difference]]
    """Each label's F, under the name of spaCy's table, such as `ents_per_type`."""
    better_docs: int
    worse_docs: int
    worst: list[WorseDocument]


def compare(
    model_a: PathLike,
    model_b: PathLike,
    data: PathLike | Sequence[PathLike],
    *,
    show: int = 10,
    code: PathLike | None = None,
    gpus: int | None = None,
    gpu_id: int | None = None,
    workers: int | None = None,
    client: "Client | None" = None,
) -> CompareResult:
    """How B differs from A, with up to `show` of the documents in which B makes more mistakes."""
    from oarlock.cluster.pool import Pool
    from oarlock.cluster.roles import Gpus
    from oarlock.compare.stage import compare_models
    from oarlock.errors import InputError
    from oarlock.pipelines.code import Code
    from oarlock.pipelines.models import ModelSpec

    if show < 0:
        raise InputError(f"--show must be 0 or more, not {show}.")
    a, b = (ModelSpec.of(model, Code.read(code)) for model in (model_a, model_b))
    with Pool(client, workers, Gpus.of(gpus, gpu_id)) as pool:
        return compare_models(a, b, data, show, pool)
