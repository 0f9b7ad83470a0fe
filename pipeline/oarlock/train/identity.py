"""What makes two runs the same training, and what may change when one is resumed."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from oarlock import spec
from oarlock.corpus.manifest import Corpus
from oarlock.errors import InputError
from oarlock.model.config import training_settings
from oarlock.model.recipe import Recipe, leaves
from oarlock.storage.fingerprint import fingerprint
from oarlock.trainer.state import State

_LIMITS = ("training.max_steps", "training.max_epochs", "training.patience")
_PATH_KEYS = ("source", "path", "vectors", "init_tok2vec", "vocab_data", "name", "kb_path")


def identity(
    recipe: Recipe, corpora: Mapping[str, Corpus], options: spec.Training
) -> dict[str, Any]:
    """Everything that shapes the steps already taken, under names that a message can use."""
    whole = recipe.config.interpolate()
    ignored = {f"{whole['training'][f'{role}_corpus']}.path" for role in corpora}
    found: dict[str, Any] = {f"the {role} data": c.fingerprint for role, c in corpora.items()}
    found["the code"] = recipe.code.digest
    for name, value in leaves(dict(whole)):
        # [paths] matters only where it is referred to, and there it has been filled in.
        if (
            name in ignored
            or name.startswith(("paths.", "training.logger."))
            or is_limit(name, value)
        ):
            continue
        found[name] = fingerprint(value)
        may_be_path = name.endswith(_PATH_KEYS) or name.startswith("corpora.")
        if may_be_path and isinstance(value, str) and os.path.exists(value):
            found[f"the files of {name}"] = _stamp(Path(value))
    found["training.max_epochs = -1"] = whole["training"]["max_epochs"] < 0
    return {**found, **options.changes()}


def is_limit(name: str, value: Any) -> bool:
    return name in _LIMITS or (name.startswith("training.") and name.endswith(".total_steps"))


def limits(recipe: Recipe) -> dict[str, Any]:
    return {n: v for n, v in leaves(dict(recipe.config.interpolate())) if is_limit(n, v)}


def _stamp(path: Path) -> str:
    files = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
    return fingerprint(
        [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    )


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [name for name in {**now, **before} if before.get(name) != now.get(name)]


def has_gone_too_far(state: State, before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether new limits would have ended the training before the step that it has reached."""
    steps, epochs, patience = (now[name] for name in _LIMITS)
    epochs_before = before[_LIMITS[1]]
    if epochs > 0 and epochs != epochs_before and state.epoch >= epochs:
        return True
    # Patience runs out, if at all, just before an evaluation or at the last step.
    ends = [evaluation["step"] - 1 for evaluation in state.evaluations] + [state.step - 2]
    return any(state.is_over(step, steps, patience) for step in ends if step >= 0)


def check_can_continue(recipe: Recipe, state: State) -> None:
    settings = training_settings(recipe.nlp)
    if state.step < 2 or state.is_over(state.step - 1, settings["max_steps"], settings["patience"]):
        return
    optimizer = settings["optimizer"]
    for _ in range(state.step):
        optimizer.step_schedules()
    rates = []
    for _ in range(2):
        rates.append(optimizer.learn_rate)
        optimizer.step_schedules()
    if not any(rates):
        raise InputError(
            f"The learning rate is zero from step {state.step} on, so more steps would teach "
            "nothing. Lengthen its schedule (training.optimizer.learn_rate.total_steps), "
            "or use --restart."
        )
