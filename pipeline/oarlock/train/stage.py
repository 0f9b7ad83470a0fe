"""Decides whether to reuse, resume or start a training, and sees it through."""

import os
import random
from collections.abc import Mapping

import numpy

from oarlock import log, spec
from oarlock.corpus.manifest import TRAINED_ON, Corpus
from oarlock.errors import NotAdditive
from oarlock.evaluate.ceilings import check_ceilings
from oarlock.formats.sources import find_sources
from oarlock.model.code import LOADING, Code
from oarlock.model.config import training_settings
from oarlock.preprocess.convert import Converter
from oarlock.preprocess.stage import Reading, as_corpus
from oarlock.recipe.recipe import Recipe, check_data, load_recipe, needs_only_lengths, overlaps
from oarlock.registry.folder import CODE, RunFolder, Training
from oarlock.registry.history import differences
from oarlock.results import TrainResult
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.workers import slots_of
from oarlock.storage.location import Location
from oarlock.train import identity
from oarlock.train.driver import Driver
from oarlock.train.rank.data import worthwhile_shares
from oarlock.train.rank.state import Assignment

LEARNING_STEPS = 200
PLANNED_STEPS = 2000
"""Batch sizes often grow. The number of shares is chosen for this many steps at most."""


def train(options: spec.Train, cluster: Cluster) -> TrainResult:
    with LOADING:
        recipe = load_recipe(options.config, options, Code.read(options.code))
    inputs = {role: [recipe.path_of(role)] for role in recipe.roles_read_by_oarlock}
    for files in inputs.values():
        find_sources(files)
    reading = Reading(Converter(recipe.tokenizer, no_accel=options.no_accel))
    with RunFolder.open(Location.of(options.output)) as folder:
        corpora = {
            role: as_corpus(files, folder.root / "corpus" / role, reading, cluster)
            for role, files in inputs.items()
        }
        return run_training(recipe, corpora, folder, options.part(spec.TrainingOptions), cluster)


def run_training(
    recipe: Recipe,
    corpora: Mapping[str, Corpus],
    folder: RunFolder,
    options: spec.TrainingOptions,
    cluster: Cluster,
) -> TrainResult:
    """`corpora` may hold a test set too, which is only checked for overlap."""
    used = {role: corpora[role] for role in recipe.roles_read_by_oarlock}
    for warning in check_data(recipe, used) + overlaps(corpora) + check_ceilings(recipe, used):
        log.warning(warning)
    training = _choose(recipe, used, folder, options, cluster)
    limits = identity.limits(recipe)
    reused = training.state.finished and training.limits == limits and not options.dry_run
    if not reused and not recipe.solver:
        identity.check_can_continue(recipe, training.state)
    if not options.dry_run:
        training.limits, training.state.finished = limits, reused
        (folder.place_of(training) / "config.cfg").write(recipe.config.to_str().encode())
        if recipe.code.source:
            (folder.place_of(training) / CODE).write(recipe.code.source.encode())
        if "train" in corpora and not (hashes := folder.place_of(training) / TRAINED_ON).exists():
            with hashes.writing() as stream:
                numpy.save(stream, corpora["train"].text_hashes())
        folder.make_current(training, options.keep)
    if reused:
        log.info("Data, config and code are unchanged, and the training is finished.")
    else:
        _train(recipe, used, folder, training, options, cluster)
    return _result(folder, training, options, reused)


def _choose(
    recipe: Recipe,
    corpora: dict[str, Corpus],
    folder: RunFolder,
    options: spec.TrainingOptions,
    cluster: Cluster,
) -> Training:
    wanted, limits = identity.identity(recipe, corpora, options), identity.limits(recipe)

    def changes(training: Training) -> list[str]:
        found = differences(training.identity, wanted)
        found += ["--ranks"] if options.ranks not in (None, training.shares) else []
        if identity.has_gone_too_far(training.state, training.limits, limits):
            found += differences(training.limits, limits)
        return found

    for training in [] if options.restart else reversed(folder.trainings):
        if not changes(training):
            if training.state.step and not (training.state.finished and training.limits == limits):
                log.info(f"Resuming from step {training.state.step}.")
            return training
    if options.keep > 1 and folder.trainings and (best := (old := folder.trainings[-1]).state.best):
        changed = changes(old)
        listed = ", ".join(changed[:8]) + (" and more" if len(changed) > 8 else "")
        log.info(
            f"{f'Changed: {listed}. ' if changed else ''}Starting a new training. "
            f"The last one's best model stays in {folder.place_of(old) / best['name']}."
        )
    seed = recipe.config.interpolate()["training"]["seed"]
    seed = random.SystemRandom().randrange(2**31) if seed is None else seed
    shares = options.ranks or cluster.gpus.count or _shares(recipe, corpora, cluster.size())
    return Training(folder.next_name(), wanted, limits, seed, shares)


def _shares(recipe: Recipe, corpora: dict[str, Corpus], workers: int) -> int:
    section, train = recipe.config.interpolate()["training"], corpora.get("train")
    if recipe.solver:  # Only a transformer's pass over the texts is worth sharing.
        return workers if "transformer" in recipe.nlp.pipe_names else 1
    if train is None or not needs_only_lengths(section["batcher"]):
        return workers
    steps = min(section["max_steps"] or PLANNED_STEPS, PLANNED_STEPS)
    batcher = training_settings(recipe.nlp)["batcher"]
    sentences = recipe.config.get("oarlock", {}).get("sentences", 1)
    length = max(train.tokens * (sentences + 1) // (2 * train.docs), 1)
    shares = worthwhile_shares(batcher, length, steps, workers, recipe.trains_only_bags)
    if shares < workers:
        log.info(
            f"The config's batches are large enough for only {shares} of the {workers} workers. "
            "--ranks sets another number."
        )
    return shares


def _train(
    recipe: Recipe,
    corpora: dict[str, Corpus],
    folder: RunFolder,
    training: Training,
    options: spec.TrainingOptions,
    cluster: Cluster,
) -> None:
    cluster.check_visible(
        [folder.root, *(corpus.root for corpus in corpora.values())], cluster.has_gpus
    )
    if cluster.is_given and not cluster.has_gpus and slots_of(cluster.client(), gpu=True):
        log.info("The cluster has GPU workers. Without --gpus, training uses CPUs.")
    work = Assignment(
        config=recipe.config.to_str(),
        code=recipe.code,
        corpora=corpora,
        folder=folder.place_of(training),
        seed=training.seed,
        shares=training.shares,
        blas=training.blas,
        state=training.state,
        unscored=recipe.unscored,
        own=recipe.own,
        solves=bool(recipe.solver),
        directory=os.getcwd(),
        options=options,
    )
    driver = Driver(cluster, work, folder, training)
    try:
        driver.run()
    except NotAdditive as error:
        if options.ranks:
            raise
        log.warning(f"{error}\nTraining with one rank.")
        training.shares = 1
        driver.run()


def _result(
    folder: RunFolder, training: Training, options: spec.TrainingOptions, reused: bool
) -> TrainResult:
    state = training.state
    if options.dry_run:
        log.info("Dry run: the config, the data and the workers are in order.")
        return TrainResult(None, None, None, None, None, training.shares, False)
    assert state.best
    best, last = str(folder.root / "model-best"), str(folder.root / "model-last")
    if not state.best["score"] and state.step > LEARNING_STEPS:
        log.warning("the model has learnt nothing that the dev set's score can show.")
    log.info(f"Best dev score {state.best['score']:.4f}, at step {state.best['step']}: {best}")
    return TrainResult(
        best, last, state.best["score"], state.best["step"], state.step - 1, training.shares, reused
    )
