"""From a recipe to a plan: what makes two runs the same training, and how many ranks it uses."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from oarlock import log, spec
from oarlock.corpus.manifest import Corpus
from oarlock.errors import InputError
from oarlock.formats.sources import find_sources
from oarlock.model.config import leaves, training_settings
from oarlock.recipe.checks import check_overrides
from oarlock.recipe.recipe import Recipe, needs_only_lengths
from oarlock.registry.state import TrainingState
from oarlock.storage.fingerprint import digest, fingerprint
from oarlock.storage.location import version_of
from oarlock.train.plan import LIMITS, TrainingPlan
from oarlock.train.rank.data import worthwhile_shares

_PATH_KEYS = ("source", "path", "vectors", "init_tok2vec", "vocab_data", "name", "kb_path")


PLANNED_STEPS = 2000
"""Batch sizes often grow. The number of shares is chosen for this many steps at most."""


def plan_of(
    recipe: Recipe, corpora: Mapping[str, Corpus], options: spec.TrainingOptions
) -> TrainingPlan:
    """Return the plan for training a recipe. A test set among the corpora plays no part in it."""
    check_overrides(recipe, options.overrides or {})
    read = {role: corpora[role] for role in recipe.roles_read_by_oarlock}
    settings = recipe.config.interpolate()
    return TrainingPlan(
        config=recipe.config.to_str(),
        code=recipe.code,
        corpora={role: corpus for role, corpus in corpora.items() if role != "test"},
        roles_read=tuple(read),
        options=options,
        identity=_identity(recipe, read, options),
        limits={name: value for name, value in leaves(dict(settings)) if _is_limit(name)},
        seed=settings["training"]["seed"],
        unscored=recipe.unscored,
        own=recipe.own,
        solves=bool(recipe.solver),
        cross_validates=recipe.cross_validates,
        directory=os.getcwd(),
    )


def default_shares(recipe: Recipe, corpora: Mapping[str, Corpus], workers: int) -> int:
    """Return into how many shares each batch is split, if `--ranks` does not say."""
    section = recipe.config.interpolate()["training"]
    if recipe.solver:  # Only a transformer's pass over the texts is worth sharing.
        return workers if "transformer" in recipe.nlp.pipe_names else 1
    if "train" not in recipe.roles_read_by_oarlock or not needs_only_lengths(section["batcher"]):
        return workers
    steps = min(section["max_steps"] or PLANNED_STEPS, PLANNED_STEPS)
    batcher = training_settings(recipe.nlp)["batcher"]
    train = corpora["train"]
    sentences = recipe.config.get("oarlock", {}).get("sentences", 1)
    length = max(train.tokens * (sentences + 1) // (2 * train.docs), 1)
    shares = worthwhile_shares(batcher, length, steps, workers, recipe.trains_only_bags)
    if shares < workers:
        log.info(
            f"The config's batches are large enough for only {shares} of the {workers} workers. "
            "--ranks sets another number."
        )
    return shares


def _identity(
    recipe: Recipe, corpora: Mapping[str, Corpus], options: spec.TrainingOptions
) -> dict[str, Any]:
    """Return everything that shapes the steps, under names that a message can use."""
    whole = recipe.config.interpolate()
    ignored = {f"{whole['training'][f'{role}_corpus']}.path" for role in corpora}
    identity: dict[str, Any] = {}
    for role, corpus in corpora.items():
        identity[f"the {role} data"] = corpus.fingerprint
    if whole.get("oarlock", {}).get("real_text"):
        for role, corpus in corpora.items():
            identity[f"the real texts of the {role} data"] = corpus.manifest.get("source_texts", 0)
    identity["the code"] = recipe.code.digest
    for name, value in leaves(dict(whole)):
        # [paths] matters only where it is referred to, and there it has been filled in.
        if name in ignored or name.startswith(("paths.", "training.logger.")) or _is_limit(name):
            continue
        identity[name] = fingerprint(value)
        if name.endswith(_PATH_KEYS) or name.startswith("corpora."):
            is_read = name.startswith("corpora.") and ".@" not in name
            is_path = name.endswith(_PATH_KEYS) or value in whole["paths"].values()
            if stamp := _stamp(value, is_read, is_path):
                identity[f"the files of {name}"] = stamp
    for role, files in recipe.own.files.items():
        identity[f"the {role} files"] = _stamp(files, is_read=True, is_path=True)
    for held_out in recipe.own.held_out.values():
        identity["the held-out documents"] = " ".join(corpus.fingerprint for corpus in held_out)
    if recipe.own.has_copies:
        texts = recipe.own.not_to_copy
        identity["the texts to leave out"] = " ".join(corpus.fingerprint for corpus in texts)
    if recipe.cross_validates:
        identity["cross-validation"] = True
    identity["training.max_epochs = -1"] = whole["training"]["max_epochs"] < 0
    return {**identity, **options.changes()}


def _is_limit(name: str) -> bool:
    return name in LIMITS or (name.startswith("training.") and name.endswith(".total_steps"))


def _stamp(value: Any, is_read: bool, is_path: bool) -> str | None:
    """Return a fingerprint of the files that a setting names, also by a glob or a URL."""
    if isinstance(value, list):
        stamps = [_stamp(item, is_read, is_path) for item in value]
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
                [(str(place), version_of(place.info()) or digest(place)) for place in places]
            )
    return None


def check_can_continue(recipe: Recipe, state: TrainingState) -> None:
    """Refuse further steps of a training whose learning rate has run down to zero."""
    settings = training_settings(recipe.nlp)
    if (
        recipe.solver
        or state.step < 2
        or state.is_over(state.step - 1, settings["max_steps"], settings["patience"])
    ):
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
