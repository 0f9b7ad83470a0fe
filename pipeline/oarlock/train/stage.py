"""Decides whether to reuse, resume or start a training, and sees it through."""

import os
import random
from collections.abc import Mapping

from oarlock import progress
from oarlock.corpus.manifest import Corpus
from oarlock.errors import NotAdditive
from oarlock.model.config import training_settings
from oarlock.model.recipe import Recipe
from oarlock.results import TrainResult
from oarlock.runtime.cluster import Pool
from oarlock.runtime.workers import slots_of
from oarlock.train import identity, preflight
from oarlock.train.driver import Driver, Options
from oarlock.train.folder import RunFolder, Training
from oarlock.trainer.batches import needs_only_lengths, worthwhile_shares
from oarlock.trainer.state import Assignment

PLANNED_STEPS = 2000
"""Batch sizes often grow. The number of shares is chosen for this many steps at most."""


def run_training(
    recipe: Recipe, corpora: Mapping[str, Corpus], folder: RunFolder, options: Options, pool: Pool
) -> TrainResult:
    """`corpora` may hold a test set too, which is only checked for overlap."""
    used = {role: corpora[role] for role in recipe.roles_read_by_oarlock}
    for warning in preflight.check_data(recipe, used) + preflight.overlaps(corpora):
        progress.say(f"Warning: {warning}")
    training = _choose(recipe, used, folder, options, pool)
    limits = identity.limits(recipe)
    reused = training.state.finished and training.limits == limits and not options.dry_run
    if not reused:
        identity.check_can_continue(recipe, training.state)
    if not options.dry_run:
        training.limits, training.state.finished = limits, reused
        (folder.place_of(training) / "config.cfg").write(recipe.config.to_str().encode())
        folder.make_current(training, options.keep)
    if reused:
        progress.say("Data, config and code are unchanged, and the training is finished.")
    else:
        _train(recipe, used, folder, training, options, pool)
    return _result(folder, training, options, reused)


def _choose(
    recipe: Recipe, corpora: dict[str, Corpus], folder: RunFolder, options: Options, pool: Pool
) -> Training:
    wanted, limits = identity.identity(recipe, corpora), identity.limits(recipe)

    def changes(training: Training) -> list[str]:
        found = identity.differences(training.identity, wanted)
        found += ["--ranks"] if options.ranks not in (None, training.shares) else []
        if identity.has_gone_too_far(training.state, training.limits, limits):
            found += identity.differences(training.limits, limits)
        return found

    for training in [] if options.restart else reversed(folder.trainings):
        if not changes(training):
            if training.state.step and not (training.state.finished and training.limits == limits):
                progress.say(f"Resuming from step {training.state.step}.")
            return training
    if options.keep > 1 and folder.trainings and (best := (old := folder.trainings[-1]).state.best):
        changed = changes(old)
        listed = ", ".join(changed[:8]) + (" and more" if len(changed) > 8 else "")
        progress.say(
            f"{f'Changed: {listed}. ' if changed else ''}Starting a new training. "
            f"The last one's best model stays in {folder.place_of(old) / best['name']}."
        )
    seed = recipe.config.interpolate()["training"]["seed"]
    seed = random.SystemRandom().randrange(2**31) if seed is None else seed
    shares = options.ranks or pool.gpus.count or _shares(recipe, corpora, pool.size())
    return Training(folder.next_name(), wanted, limits, seed, shares)


def _shares(recipe: Recipe, corpora: dict[str, Corpus], workers: int) -> int:
    section, train = recipe.config.interpolate()["training"], corpora.get("train")
    if train is None or not needs_only_lengths(section["batcher"]):
        return workers
    steps = min(section["max_steps"] or PLANNED_STEPS, PLANNED_STEPS)
    batcher = training_settings(recipe.nlp)["batcher"]
    length = max(train.tokens // train.docs, 1)
    shares = worthwhile_shares(batcher, length, steps, workers, recipe.trains_only_bags)
    if shares < workers:
        progress.say(
            f"The config's batches keep {shares} of {workers} workers busy. --ranks overrides this."
        )
    return shares


def _train(
    recipe: Recipe,
    corpora: dict[str, Corpus],
    folder: RunFolder,
    training: Training,
    options: Options,
    pool: Pool,
) -> None:
    pool.check_visible([folder.root, *(corpus.root for corpus in corpora.values())], pool.has_gpus)
    if pool.is_given and not pool.has_gpus and slots_of(pool.client(), gpu=True):
        progress.say("The cluster has GPU workers. Without --gpus, training uses CPUs.")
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
        directory=os.getcwd(),
        checkpoint_seconds=options.checkpoint_every,
        stall_seconds=options.stall_timeout,
        dry_run=options.dry_run,
    )
    driver = Driver(pool, work, folder, training, options)
    try:
        driver.run()
    except NotAdditive as error:
        if options.ranks:
            raise
        progress.say(f"Warning: {error}\nTraining with one rank.")
        training.shares = 1
        driver.run()


def _result(folder: RunFolder, training: Training, options: Options, reused: bool) -> TrainResult:
    state = training.state
    if options.dry_run:
        progress.say("Dry run: the config, the data and the workers are in order.")
        return TrainResult(None, None, None, None, None, training.shares, False)
    assert state.best
    best, last = str(folder.root / "model-best"), str(folder.root / "model-last")
    progress.say(f"Best dev score {state.best['score']:.4f}, at step {state.best['step']}: {best}")
    return TrainResult(
        best, last, state.best["score"], state.best["step"], state.step - 1, training.shares, reused
    )
