"""Which recipe has won, and whether that is more than luck. No clock and no test set enters."""

from collections.abc import Sequence
from statistics import mean
from typing import Any

import numpy

from oarlock import log
from oarlock.errors import describe
from oarlock.tune.settings import cell_of, name_of
from oarlock.tune.trials import Trial

Group = Sequence[Trial]
"""One recipe's trials: each of its seeds on each fold."""

SMALL_GAIN = 0.005


def scores_of(group: Group) -> list[float]:
    return [trial.score for trial in group if trial.score is not None]


def ranked(groups: Sequence[Group]) -> list[Group]:
    """Best first, and of equals the earlier. One that lacks a score is behind all others."""
    scored = [group for group in groups if scores_of(group)]
    return sorted(scored, key=lambda one: (len(scores_of(one)) < len(one), -mean(scores_of(one))))


def verdict(order: Sequence[Group]) -> str:
    from scipy import stats

    best = scores_of(order[0])
    name = name_of(order[0][0].settings)
    said = f"The winner is {name}, with a mean dev score of {100 * mean(best):.2f}."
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
    noise = error * stats.t.ppf(0.975, freedom)
    side = (
        "is beyond seed noise" if lead > noise else "is within seed noise, so either may be better"
    )
    return f"{said} That {side} (95% margin: {100 * noise:.2f} points)."


def more_data(sizes: Sequence[tuple[int, float]], is_whole: bool) -> str:
    """`sizes` are numbers of training documents, each with its dev score."""
    if len(sizes) < 2:
        return "There is no learning curve: the data or the budget was too small for one."
    listed = ", ".join(
        f"{100 * score:.2f} on {log.plural(docs, 'document')}" for docs, score in sizes
    )
    gain = sizes[-1][1] - sizes[-2][1]
    advice = "is likely to pay" if gain > SMALL_GAIN else "of the same kind may not pay"
    cut = (
        ""
        if is_whole
        else " The budget cut the smaller trainings short, so they may score too low."
    )
    return f"The winner scores {listed}. More annotation {advice}.{cut}"


def status_of(trial: Trial) -> str:
    if trial.error:
        return f"failed: {describe(trial.error).splitlines()[0]}"
    if trial.score is None:
        return "not started"
    if trial.is_finished and trial.training and trial.steps == trial.training.state.step - 1:
        return "finished"
    return "stopped by the budget" if trial.is_due else "stopped early"


def summary(groups: Sequence[Group], order: Sequence[Group]) -> dict[str, Any]:
    """For the report."""
    rest = [group for group in ranked(groups) if group not in order]
    rows = [
        {
            "name": name_of(group[0].settings),
            "scores": scores_of(group),
            "steps": max(trial.steps for trial in group),
            "remark": "; ".join(sorted(set(map(status_of, group)) - {"finished"})),
        }
        for group in [*order, *rest, *(group for group in groups if not scores_of(group))]
    ]
    curves = [(name_of(trial.settings), trial.curve) for group in groups for trial in group]
    return {"verdict": verdict(order), "recipes": rows, "curves": curves}


def table(trials: Sequence[Trial]) -> list[list[Any]]:
    keys = list(dict.fromkeys(key for trial in trials for key in trial.settings))
    rows: list[list[Any]] = [
        ["recipe", *keys, "seed", "fold", "steps", "score", "status", "folder"]
    ]
    for trial in trials:
        settings = [cell_of(trial.settings[key]) if key in trial.settings else "" for key in keys]
        facts = trial.seed, trial.fold, trial.steps, trial.score, status_of(trial), trial.root
        rows.append([name_of(trial.settings), *settings, *facts])
    return rows
