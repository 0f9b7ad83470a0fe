"""Whether a plan reuses, resumes or starts a training in a folder, and seeing that through.

Nothing here needs spaCy, so a trial's Dask worker runs it too.
"""

import random
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace

from oarlock import log
from oarlock.errors import NotAdditive
from oarlock.registry.changes import Inputs
from oarlock.registry.folder import OutputFolder
from oarlock.registry.state import Training
from oarlock.registry.texts import store_trained_on
from oarlock.train.plan import TrainingPlan
from oarlock.train.rank.assignment import Assignment

Launch = Callable[[Assignment, OutputFolder, Training], None]
"""Takes the training's remaining steps, wherever its ranks run, and commits what they save."""


def select(plan: TrainingPlan, folder: OutputFolder, shares: Callable[[], int]) -> Training:
    """Return the folder's training that fits the plan, or else a new one with so many `shares`."""
    options = plan.options
    last = folder.state.training
    reusable = [] if options.restart else folder.state.trainings
    for training in reversed(reusable):
        if not plan.differences_from(training):
            if training.state.step and not plan.is_fulfilled_by(training):
                log.info(f"Resuming from step {training.state.step}.")
            return training
    if options.keep > 1 and last and last.state.best:
        changed = plan.differences_from(last)
        listed = ", ".join(changed[:8]) + (" and more" if len(changed) > 8 else "")
        why = f"Changed: {listed}. " if changed else ""
        log.info(
            f"{why}Starting a new training. "
            f"The last one's best model stays in {folder.place_of(last) / last.best['name']}."
        )
    seed = random.SystemRandom().randrange(2**31) if plan.seed is None else plan.seed
    return Training(folder.next_name(), plan.identity, plan.limits, seed, options.ranks or shares())


def carry_out(
    plan: TrainingPlan,
    training: Training,
    folder: OutputFolder,
    launch: Launch,
    inputs: Inputs | None = None,
) -> bool:
    """Make the training the folder's current one, and finish it. Say whether it was so already."""
    options = plan.options
    is_reused = plan.is_fulfilled_by(training) and not options.dry_run
    if not options.dry_run:
        training.limits = plan.limits
        training.state.finished = is_reused
        folder.store_recipe(training, plan.config, plan.code)
        if "train" in plan.corpora:
            store_trained_on(folder.place_of(training), plan.corpora["train"])
        folder.make_current(training, options.keep, inputs)
    if is_reused:
        log.info("Data, config and code are unchanged, and the training is finished.")
        return True
    work = Assignment(
        config=plan.config,
        code=plan.code,
        corpora={role: plan.corpora[role] for role in plan.roles_read},
        folder=folder.place_of(training),
        seed=training.seed,
        unscored=plan.unscored,
        own=plan.own,
        solves=plan.solves,
        cross_validates=plan.cross_validates,
        directory=plan.directory,
        options=options,
    )
    try:
        launch(work, folder, training)
    except NotAdditive as error:
        if options.ranks:
            raise
        log.warning(f"{error}\nTraining with one rank.")
        training.shares = 1
        launch(work, folder, training)
    return False


def launch_in_this_process(work: Assignment, folder: OutputFolder, training: Training) -> None:
    """Take the steps here, with no supervision. This is for `in_one_process`."""
    from oarlock.train.rank import loop

    if not work.options.dry_run:
        folder.admit_group(training)
    state = deepcopy(training.state)
    try:
        loop.train(replace(work, state=state, shares=training.shares, tag=training.tag))
    finally:
        folder.catch_up(training)
