"""Training a recipe on a cluster's workers, as `oarlock train` and a run do."""

from collections.abc import Mapping
from functools import partial

from oarlock import log, spec
from oarlock.corpus.manifest import Corpus
from oarlock.evaluate.evaluation import measure_of
from oarlock.formats.sources import find_sources
from oarlock.model.code import LOADING, Code
from oarlock.preprocess.convert import Converter
from oarlock.preprocess.stage import Reading, as_corpus
from oarlock.recipe.checks import check_training
from oarlock.recipe.recipe import Recipe, load_recipe
from oarlock.registry.changes import Inputs
from oarlock.registry.folder import OutputFolder
from oarlock.registry.layout import FolderLayout
from oarlock.registry.state import Training
from oarlock.registry.texts import remember_given
from oarlock.results import TrainResult
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.reservation import Reservation
from oarlock.runtime.signals import stop_requests
from oarlock.runtime.workers import slots_of
from oarlock.storage.location import Location
from oarlock.train.driver import Driver
from oarlock.train.planning import check_can_continue, default_shares, plan_of
from oarlock.train.rank.assignment import Assignment
from oarlock.train.resume import carry_out, launch_in_this_process, select


def train(options: spec.Train, cluster: Cluster) -> TrainResult:
    """Train the user's config on the data that it names, or resume doing so."""
    with LOADING:
        recipe = load_recipe(options.config, options, Code.read(options.code))
    inputs = {role: [recipe.path_of(role)] for role in recipe.roles_read_by_oarlock}
    for files in inputs.values():
        find_sources(files)
    reading = Reading(Converter(recipe.tokenizer, no_accel=options.no_accel))
    with OutputFolder.open(FolderLayout(Location.of(options.output))) as folder:
        corpora = {
            role: as_corpus(files, folder.layout.corpus(role), reading, cluster)
            for role, files in inputs.items()
        }
        remember_given(folder.layout, corpora)
        return run_training(recipe, corpora, folder, options.part(spec.TrainingOptions), cluster)


def run_training(
    recipe: Recipe,
    corpora: Mapping[str, Corpus],
    folder: OutputFolder,
    options: spec.TrainingOptions,
    cluster: Cluster,
    inputs: Inputs | None = None,
) -> TrainResult:
    """Train a recipe into a folder. A test set among the corpora is only checked for overlap."""
    for warning in check_training(recipe, corpora):
        log.warning(warning)
    plan = plan_of(recipe, corpora, options)

    def shares() -> int:
        return cluster.gpus.count or default_shares(recipe, corpora, cluster.size())

    training = select(plan, folder, shares)
    if options.dry_run or not plan.is_fulfilled_by(training):
        check_can_continue(recipe, training.state)
    launch = launch_in_this_process if cluster.is_one_process else partial(_launch, cluster)
    is_reused = carry_out(plan, training, folder, launch, inputs)
    if options.dry_run:
        log.info("Dry run: the config, the data and the workers are in order.")
        return TrainResult(None, None, None, None, None, training.shares, False)
    best = training.best
    if not best["score"]:
        log.warning("the model has learnt nothing that the dev set's score can show.")
    measure = measure_of(recipe.weights, training.state.performance)
    said = f"Best dev score {best['score']:.4f} ({measure}), at step {best['step']}"
    if recipe.cross_validates:
        said = f"Score {best['score']:.4f} ({measure}) on rows that were held out in choosing"
    log.info(f"{said}: {folder.layout.best}")
    return result_of(training, folder.layout, is_reused)


def result_of(training: Training, layout: FolderLayout, is_reused: bool) -> TrainResult:
    """Return the result of a folder's current training."""
    return TrainResult(
        model_best=str(layout.best),
        model_last=str(layout.last),
        best_score=training.best["score"],
        best_step=training.best["step"],
        last_step=training.state.step - 1,
        ranks=training.shares,
        reused=is_reused,
    )


def _launch(cluster: Cluster, work: Assignment, folder: OutputFolder, training: Training) -> None:
    gpu = cluster.has_gpus
    corpora = (corpus.root for corpus in work.corpora.values())
    cluster.check_visible([folder.layout.root, *corpora], gpu)
    client = cluster.client(gpu)
    if cluster.is_given and not gpu and slots_of(client, gpu=True):
        log.info("The cluster has GPU workers. Without --gpus, training uses CPUs.")
    ranks = min(training.shares, cluster.limit(gpu))
    has_evaluations = not (work.options.dry_run or work.solves)
    spare = min(cluster.limit(gpu) - ranks, ranks) if has_evaluations else 0
    with (
        stop_requests(cluster.began, work.options.max_time) as stop_cause,
        Reservation(client, ranks, gpu) as reservation,
    ):
        driver = Driver(work, folder, training, reservation, gpu, stop_cause, cluster.timeline)
        # A cluster that Oarlock has started may first have to replace its workers.
        driver.run(spare, wait_for_workers=partial(cluster.client, gpu))
