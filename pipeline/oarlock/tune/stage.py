"""A search in place of a run's training: many trials, and the winner as the run's own model."""

import math
import time
from dataclasses import replace
from itertools import chain

from oarlock import log, spec
from oarlock.errors import InputError
from oarlock.evaluate.counts import NOTHING, weighted
from oarlock.evaluate.evaluation import measure_of
from oarlock.evaluate.stage import score
from oarlock.formats.sheets import write_csv
from oarlock.model.code import LOADING
from oarlock.model.loading import ModelSpec
from oarlock.recipe.checks import overlaps
from oarlock.registry.layout import TRIALS
from oarlock.report.search import SearchSummary
from oarlock.results import TrainResult
from oarlock.run.data import Corpora
from oarlock.run.opening import Run
from oarlock.run.training import Trained, is_cross_validated, train_config, write_config
from oarlock.runtime.graph import Graph
from oarlock.storage import owned
from oarlock.train.stage import result_of
from oarlock.tune import choice
from oarlock.tune.planner import Planner
from oarlock.tune.runner import Runner
from oarlock.tune.settings import grid, name_of, short_list
from oarlock.tune.trials import Trial

RUNGS = (5, 15)
"""With a budget, the weaker half of the recipes stops after this many evaluations."""
RUNG_ENDS = (0.4, 0.7)
"""The part of the search's time by which each of those rounds ends, so that the best can finish."""
SEARCH, SEARCH_OF_FOLDS, WINNER, CURVE = 0.85, 0.6, 0.85, 0.9
"""The part of the budget by which each phase ends. The rest is for the scores."""
QUARTERS = (1, 2)
"""The learning curve has the winner trained on so many quarters of the data."""


def search(run: Run, data: Corpora) -> Trained:
    """Train every recipe on the workers, and keep the one that does best on dev."""
    return run.restarting(lambda restart: _search(run, data, restart))


def _search(run: Run, data: Corpora, restart: bool) -> Trained:
    job, folder = _job(run), run.folder
    for warning in overlaps(data.by_role):
        log.warning(warning)
        run.cluster.said.add(warning)
    planner = Planner(
        run.source,
        data.by_role,
        run.cluster,
        tuple(job.tries or ()),
        job.gate,
        gold=data.gold if data.teacher else None,
    )
    if not job.dry_run:
        planner.delete_old_trials(restart)
    settings = (
        grid(job.tries) if job.tries else short_list(planner.default, run.source.is_generated)
    )
    recipes = planner.trials(settings, job.seeds, job.folds)
    trials = list(chain(*recipes))
    log.info(f"{log.plural(len(recipes), 'recipe')}, in {log.plural(len(trials), 'trial')}:")
    for one in settings[:20]:
        log.info(f"  {name_of(one)}")
    if job.dry_run:
        planner.place_all(trials)
        return Trained(TrainResult(None, None, None, None, None, 1, False))

    before = folder.state.training and folder.training.state.best
    try:
        order = _compete(run, planner, recipes)
    finally:
        with owned.replacing(folder.layout.trials_table) as stream:
            write_csv(choice.table(trials), stream, "utf-8")
    winner = _winner(run, planner, recipes[order[0]])
    trained = _keep(run, data, planner, winner)
    (folder.place_of(folder.training) / TRIALS).write_json(choice.records(trials))
    verdict = _verdict(run, planner, [recipes[number] for number in order], winner)
    log.info(verdict)
    sizes, more_data = _learning_curve(run, data, planner, winner)
    log.info(more_data)
    summary = SearchSummary(
        settings=winner.settings,
        verdict=verdict,
        recipes=choice.recipe_rows(recipes, order),
        curves=[(name_of(trial.settings), trial.curve) for trial in trials],
        sizes=sizes,
        more_data=more_data,
    )
    is_reused = before == folder.training.best and not planner.has_planned
    return replace(trained, result=replace(trained.result, reused=is_reused), search=summary)


def _keep(run: Run, data: Corpora, planner: Planner, winner: Trial) -> Trained:
    """Make the winner the folder's training. With few rows, a solver first learns all of them."""
    assert winner.layout and winner.training
    with LOADING:
        config = planner.config_of(winner.settings, winner.seed)
    if run.source.is_generated and is_cross_validated(planner.material_of(winner).recipe, data):
        return train_config(run, data, config)
    folder = run.folder
    folder.adopt(winner.layout, winner.training, run.job.keep, data.inputs)
    if not run.job.config:
        write_config(folder.layout, config)
    log.info(f"The winner is {folder.layout.best}.")
    return Trained(result_of(folder.training, folder.layout, False), planner.unscored)


def _job(run: Run) -> spec.Tune:
    assert isinstance(run.job, spec.Tune)
    return run.job


def _deadline(run: Run, share: float) -> float:
    return run.cluster.began + share * (_job(run).budget or math.inf)


def _compete(run: Run, planner: Planner, recipes: list[list[Trial]]) -> list[int]:
    """Return the numbers of the recipes that have stayed in the search to its end, best first."""
    job = _job(run)
    share = SEARCH_OF_FOLDS if job.folds else SEARCH
    every = planner.default["training"].get("eval_frequency", 200)
    rounds: list[tuple[int | None, float]] = [(None, 1)]
    if job.budget and isinstance(every, int):
        rounds[:0] = [(every * n, end) for n, end in zip(RUNGS, RUNG_ENDS, strict=True)]
    order = list(range(len(recipes)))
    for upto, end in rounds:
        if upto and len(order) <= 2:
            continue
        # Each recipe's first seed comes first, in case the time runs out.
        trials = list(chain(*zip(*(recipes[number] for number in order), strict=True)))
        for trial in trials:
            trial.upto = upto
        with Graph(run.cluster, "tune") as graph:
            name = f"Trials to step {upto:,}" if upto else "Trials"
            ranked = Runner(planner, graph).rank(trials, name, _deadline(run, share * end))
        order = _survivors(recipes, order, ranked) if upto else ranked
    if not order:
        errors = (trial.error for trial in chain(*recipes) if trial.error)
        raise next(errors, InputError("No trial had a score in time. Raise --budget."))
    return order


def _survivors(recipes: list[list[Trial]], order: list[int], ranked: list[int]) -> list[int]:
    """Return the better half of the recipes that a round has had time for, and at least two.

    The default stays too. Its batches are small at first, so its early scores say little.
    """
    judged = [number for number in ranked if not recipes[number][0].is_due]
    unjudged = [number for number in order if recipes[number][0].is_due]
    standing = [*judged, *unjudged]
    kept = max(math.ceil(len(judged) / 2), 2)
    return [one for at, one in enumerate(standing) if at < kept or not recipes[one][0].settings]


def _winner(run: Run, planner: Planner, trials: list[Trial]) -> Trial:
    """Return the best trial of the winning recipe, or after folds one on all the data."""
    if not _job(run).folds:
        return max(trials, key=lambda trial: -1 if trial.score is None else trial.score)
    whole = planner.like(trials[0])
    with Graph(run.cluster, "tune", "winner") as graph:
        name = "Training the winner on all folds"
        Runner(planner, graph).run([whole], name, _deadline(run, WINNER))
    if whole.score is None:
        raise whole.error or InputError("The winner had no score in time. Raise --budget.")
    return whole


def _verdict(run: Run, planner: Planner, order: list[list[Trial]], winner: Trial) -> str:
    assert winner.training
    weights = planner.material_of(winner).recipe.weights
    measure = measure_of(weights, winner.training.state.performance)
    return choice.verdict(order, measure, _dev_error(run, planner, order[:2]))


def _dev_error(run: Run, planner: Planner, recipes: list[list[Trial]]) -> float:
    """Return the standard error that the dev documents give the difference of two recipes.

    It is that of a paired bootstrap of one model of each. More seeds do not shrink it, as they
    score the same documents, and more folds do.
    """
    if len(recipes) < 2 or min(len(choice.scores_of(trials)) for trials in recipes) < 2:
        return 0.0  # The verdict then claims nothing.
    pairs = [pair for pair in zip(*recipes, strict=True) if len(choice.scores_of(pair)) == 2]
    if not pairs:
        return math.inf
    scores = []
    for trial in pairs[0]:
        assert trial.layout
        model = ModelSpec.of(trial.layout.best.url, run.source.options, run.source.code)
        dev = planner.material_of(trial).corpora["dev"]
        found = score(model, dev, run.cluster, planner.unscored)
        scores.append(weighted(found.estimates, found.weights) or NOTHING)
    folds = {first.fold for first, _ in pairs}
    return (scores[0] - scores[1]).error / math.sqrt(len(folds))


def _learning_curve(
    run: Run, data: Corpora, planner: Planner, winner: Trial
) -> tuple[list[tuple[int, float]], str]:
    """Train the winner on parts of the data. Return its score at each size, and what that means."""
    if _job(run).no_curve or data.teacher:
        return (
            [],
            f"There is no learning curve with --{'unlabelled' if data.teacher else 'no-curve'}.",
        )
    material, deadline = planner.material_of(winner), _deadline(run, CURVE)
    whole = material.corpora["train"]
    smaller: list[tuple[int, Trial]] = []
    has_time = time.monotonic() < _deadline(run, SEARCH)
    if has_time and "train" in material.recipe.roles_read_by_oarlock:
        for quarters in QUARTERS:
            if 0 < (docs := planner.part(4, tuple(range(quarters))).docs) < whole.docs:
                smaller.append((docs, planner.like(winner, quarters)))
    trials = [trial for _, trial in smaller]
    with Graph(run.cluster, "tune", "curve") as graph:
        Runner(planner, graph).run(trials, "Training for the learning curve", deadline)
    sizes = [
        (docs, one.score) for docs, one in [*smaller, (whole.docs, winner)] if one.score is not None
    ]
    said = choice.more_data(sizes, is_whole=not any(trial.is_due for trial in trials))
    return (sizes if len(sizes) > 1 else []), said
