"""Data-parallel training of a spaCy config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from oarlock import progress
from oarlock.preprocess import PathLike

if TYPE_CHECKING:
    from distributed import Client

CHECKPOINT_SECONDS = 300.0
STALL_SECONDS = 600.0
KEPT_TRAININGS = 5


@dataclass(frozen=True)
class TrainResult:
    model_best: str | None
    """None after a dry run, like the next four."""
    model_last: str | None
    best_score: float | None
    best_step: int | None
    last_step: int | None
    ranks: int
    reused: bool
    """The training was finished already, so no step was taken."""


def train(
    config: PathLike,
    output: PathLike,
    *,
    overrides: Mapping[str, Any] | None = None,
    code: PathLike | None = None,
    ranks: int | None = None,
    gpus: int | None = None,
    gpu_id: int | None = None,
    batch_scale: float = 1,
    restart: bool = False,
    dry_run: bool = False,
    max_time: float | None = None,
    checkpoint_every: float = CHECKPOINT_SECONDS,
    stall_timeout: float = STALL_SECONDS,
    keep: int = KEPT_TRAININGS,
    workers: int | None = None,
    client: "Client | None" = None,
) -> TrainResult:
    """Train `config` into `output/model-best` and `output/model-last`, or resume doing so.

    `overrides` are spaCy's, such as `{"paths.train": "train.conll"}`. Times are in seconds.
    Raises `Interrupted`, after saving, when `max_time` is up or on SIGTERM or SIGUSR1.
    """
    from oarlock.cluster.pool import Pool
    from oarlock.cluster.roles import Gpus
    from oarlock.pipelines.code import Code
    from oarlock.storage.location import Location
    from oarlock.train.options import Options

    options = Options(ranks, restart, dry_run, max_time, checkpoint_every, stall_timeout, keep)
    with Pool(client, workers, Gpus.of(gpus, gpu_id).unless(dry_run)) as pool:
        pool.start()

        with progress.phase("Loading spaCy"):
            from oarlock.train.folder import RunFolder
            from oarlock.train.recipe import load_recipe
            from oarlock.train.stage import run_training

        recipe = load_recipe(config, overrides, Code.read(code), batch_scale=batch_scale)
        recipe.check_paths()
        with RunFolder.open(Location.of(output)) as folder:
            return run_training(recipe, recipe.read_data(folder.root, pool), folder, options, pool)
