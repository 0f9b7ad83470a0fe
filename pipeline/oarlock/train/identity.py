"""What makes two runs the same training, and what may change when one is resumed."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from oarlock import spec
from oarlock.corpus.manifest import Corpus
from oarlock.errors import InputError
from oarlock.formats.sources import find_sources
from oarlock.model.config import training_settings
from oarlock.recipe.recipe import Recipe, leaves
from oarlock.storage.fingerprint import digest, fingerprint
from oarlock.storage.location import version_of
from oarlock.train.rank.state import State

_LIMITS = ("training.max_steps", "training.max_epochs", "training.patience")
_PATH_KEYS = ("source", "path", "vectors", "init_tok2vec", "vocab_data", "name", "kb_path")


def identity(
    recipe: Recipe, corpora: Mapping[str, Corpus], options: spec.TrainingOptions
) -> dict[str, Any]:
    """Everything that shapes the steps already taken, under names that a message can use."""
    whole = recipe.config.interpolate()
    ignored = {f"{whole['training'][f'{role}_corpus']}.path" for role in corpora}
    found: dict[str, Any] = {f"the {role} data": c.fingerprint for role, c in corpora.items()}
    for role, corpus in corpora.items() if whole.get("oarlock", {}).get("real_text") else ():
        found[f"the real texts of the {role} data"] = corpus.manifest.get("source_texts", 0)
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
        if name.endswith(_PATH_KEYS) or name.startswith("corpora."):
            is_read = name.startswith("corpora.") and ".@" not in name
            is_path = name.endswith(_PATH_KEYS) or value in whole["paths"].values()
            if stamp := _stamp(value, is_read, is_path):
                found[f"the files of {name}"] = stamp
    for role, files in recipe.own.files.items():
        found[f"the {role} files"] = _stamp(files, is_read=True, is_path=True)
    if recipe.own.held_out:
        found["the held-out documents"] = recipe.own.held_out.fingerprint
    found["training.max_epochs = -1"] = whole["training"]["max_epochs"] < 0
    return {**found, **options.changes()}


def is_limit(name: str, value: Any) -> bool:
    return name in _LIMITS or (name.startswith("training.") and name.endswith(".total_steps"))


def limits(recipe: Recipe) -> dict[str, Any]:
    return {n: v for n, v in leaves(dict(recipe.config.interpolate())) if is_limit(n, v)}


def _stamp(value: Any, is_read: bool, is_path: bool) -> str | None:
    """Of the files that a setting names. One that a reader takes may be a glob or a URL."""
    if isinstance(value, list):
        stamps = [_stamp(one, is_read, is_path) for one in value]
        return fingerprint(stamps) if any(stamps) else None
    if not isinstance(value, str):
        return None
    if os.path.exists(value):
        path = Path(value)
        files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
        return fingerprint([(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files])
    if is_read and value and (is_path or "/" in value):
        with suppress(InputError):  # The reader may know what to do with it.
            places = dict.fromkeys(source.file for source in find_sources([value]))
            return fingerprint(
                [(str(one), version_of(one.info()) or digest(one)) for one in places]
            )
    return None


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
