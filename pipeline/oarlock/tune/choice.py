"""Which recipe has won, and whether that is more than luck. No clock and no test set enters."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean
from typing import Any

import numpy

from oarlock import log
from oarlock.report.search import RecipeRow
from oarlock.tune.settings import cell_of, name_of
from oarlock.tune.trials import Trial

SMALL_GAIN = 0.005


@dataclass(frozen=True)
class RecipeScores:
    """The dev scores of one recipe's trials."""

    recipe_number: int
    scores: list[float]
    is_complete: bool
    """Whether each of its trials has a score."""


def scores_of(trials: Sequence[Trial]) -> list[float]:
    """Return the scores of those trials that have one."""
    return [trial.score for trial in trials if trial.score is not None]


def scores_of_recipe(*trials: Trial) -> RecipeScores:
    """Gather the scores of one recipe, from its trial for each seed on each fold."""
    scores = scores_of(trials)
    return RecipeScores(trials[0].recipe_number, scores, len(scores) == len(trials))


def best_first(*recipes: RecipeScores) -> list[int]:
    """Return the numbers of the recipes that have a score. Of equals, the earlier comes first.

    One that lacks the score of a trial is behind all that have every one.
    """
    scored = [recipe for recipe in recipes if recipe.scores]
    scored.sort(key=lambda recipe: (not recipe.is_complete, -mean(recipe.scores)))
    return [recipe.recipe_number for recipe in scored]


def verdict(order: Sequence[Sequence[Trial]], measure: str, dev_error: float) -> str:
    """Say which recipe has won, and whether its lead is beyond luck. The best is first.

    `dev_error` is the standard error of the lead that comes from which documents were scored.
    """
    from scipy import stats

    best = scores_of(order[0])
    name = name_of(order[0][0].settings)
    said = f"The winner is {name}, with a mean dev score of {100 * mean(best):.2f} ({measure})."
    if len(order) < 2:
        return f"{said} There is no other recipe to compare it with."
    other = scores_of(order[1])
    lead = mean(best) - mean(other)
    said += f" It leads the next, {name_of(order[1][0].settings)}, by {100 * lead:.2f} points."
    if min(len(best), len(other)) < 2:
        return f"{said} One seed cannot tell whether that is beyond seed noise. Use --seeds 3."
    if order[0][0].fold is not None and len(best) == len(other):  # Folds differ in difficulty.
        error, freedom = stats.sem(numpy.subtract(best, other)), len(best) - 1
    else:
        error = float(numpy.hypot(stats.sem(best), stats.sem(other)))
        freedom = len(best) + len(other) - 2
    noise = numpy.hypot(error * stats.t.ppf(0.975, freedom), dev_error * stats.norm.ppf(0.975))
    luck = "seed noise and the dev set's luck"
    side = f"is beyond {luck}" if lead > noise else f"is within {luck}, so either may be better"
    return f"{said} That {side} (95% margin: {100 * noise:.2f} points)."


def more_data(sizes: Sequence[tuple[int, float]], is_whole: bool) -> str:
    """Say whether more data would pay, from the dev score at each number of training documents."""
    if len(sizes) < 2:
        return "There is no learning curve: the data or the budget was too small for one."
    listed = ", ".join(
        f"{100 * score:.2f} on {log.plural(docs, 'document')}" for docs, score in sizes
    )
    gain = sizes[-1][1] - sizes[-2][1]
    advice = "is likely to pay" if gain > SMALL_GAIN else "of the same kind may not pay"
    said = f"The winner scores {listed}. More annotation {advice}."
    if is_whole:
        return said
    return f"{said} The budget cut the smaller trainings short, so they may score too low."


def status_of(trial: Trial) -> str:
    """Say in a few words how a trial has ended."""
    if trial.error:
        return f"failed: {str(trial.error).splitlines()[0]}"
    if trial.score is None:
        return "not started"
    if trial.is_finished and trial.training and trial.steps == trial.training.state.step - 1:
        return "finished"
    return "stopped by the budget" if trial.is_due else "stopped early"


def recipe_rows(recipes: Sequence[Sequence[Trial]], order: Sequence[int]) -> list[RecipeRow]:
    """Return the report's table: the recipes in `order`, then those that stopped or failed."""
    ranking = best_first(*(scores_of_recipe(*trials) for trials in recipes))
    rows = []
    for number in dict.fromkeys([*order, *ranking, *range(len(recipes))]):
        trials = recipes[number]
        remark = "; ".join(sorted(set(map(status_of, trials)) - {"finished"}))
        steps = max(trial.steps for trial in trials)
        rows.append(RecipeRow(name_of(trials[0].settings), scores_of(trials), steps, remark))
    return rows


def records(trials: Sequence[Trial]) -> list[dict[str, Any]]:
    """Return what a folder keeps of the trials that have begun, for MLflow."""
    return [
        {
            "name": str(trial),
            "settings": {**trial.settings, "seed": trial.seed, "fold": trial.fold},
            "curve": trial.curve,
            "status": status_of(trial),
        }
        for trial in trials
        if trial.curve or trial.error
    ]


def table(trials: Sequence[Trial]) -> list[list[Any]]:
    """Return the rows of `trials.csv`, with its header."""
    keys = list(dict.fromkeys(key for trial in trials for key in trial.settings))
    rows: list[list[Any]] = [
        ["recipe", *keys, "seed", "fold", "steps", "score", "status", "folder"]
    ]
    for trial in trials:
        settings = [cell_of(trial.settings[key]) if key in trial.settings else "" for key in keys]
        folder = trial.layout.root if trial.layout else None
        facts = trial.seed, trial.fold, trial.steps, trial.score, status_of(trial), folder
        rows.append([name_of(trial.settings), *settings, *facts])
    return rows
