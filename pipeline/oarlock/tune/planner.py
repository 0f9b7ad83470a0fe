"""From settings, seeds and folds to trials, each with its recipe, its data and its folder."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from tempfile import TemporaryDirectory
from typing import Any

from thinc.api import Config

from oarlock import log, spec
from oarlock.corpus.manifest import Corpus
from oarlock.errors import InputError
from oarlock.model.code import LOADING
from oarlock.model.config import blamed_on, leaves, load_config, parse_config
from oarlock.preprocess.derived import derive
from oarlock.preprocess.splits import Fold, Part, Splitter
from oarlock.recipe.checks import check_gate, check_overrides, check_training
from oarlock.recipe.choices import names_a_bag
from oarlock.recipe.classes import without_odd_rows
from oarlock.recipe.pseudo_labels import with_pseudo_labels
from oarlock.recipe.recipe import Recipe
from oarlock.recipe.source import RecipeSource
from oarlock.registry.layout import FolderLayout
from oarlock.runtime.cluster import Cluster
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location
from oarlock.train.plan import MAX_STEPS, TrainingPlan
from oarlock.train.planning import check_can_continue, plan_of
from oarlock.tune.settings import Settings, name_of
from oarlock.tune.trials import Trial


@dataclass(frozen=True)
class Material:
    """What a trial is trained from. It stays in the client."""

    recipe: Recipe
    corpora: dict[str, Corpus]


class Planner:
    """Makes the trials of one set of corpora, for `tune` and for `audit`."""

    def __init__(
        self,
        source: RecipeSource,
        corpora: dict[str, Corpus],
        cluster: Cluster,
        tried: tuple[str, ...] = (),
        gate: spec.Gate | None = None,
        is_audit: bool = False,
        gold: Corpus | None = None,
    ) -> None:
        """`tried` names the settings that will vary. Making one writes no trial yet.

        An audit gives no scores, and learns most when near duplicates are in different folds.
        `gold` is what configs are generated for, if a teacher has labelled some training data.
        """
        self.unscored: tuple[str, ...] = ()
        """Entity labels that a base model knows and the data lacks."""
        self.has_planned = False
        """Whether any trial has had steps to take."""
        self.source = source
        self._options = replace(source.options, keep=1, restart=False, max_time=None)
        self.corpora = dict(corpora)
        self._given = corpora["train"]
        self._gold = gold
        self._cluster = cluster
        self._tried = tried
        self._gate = gate
        self._configs: dict[str, Config] = {}
        self._materials: dict[FolderLayout, Material] = {}
        self._folds: dict[int | None, dict[str, Corpus]] = {None: self.corpora}
        with LOADING:
            self.default = self.config_of({}, None)
            self.recipe = recipe = self._recipe_of(self.default)
            self._check_known(recipe)
        single = source.layout.corpus("train-single")
        train = without_odd_rows(corpora["train"], recipe, single, cluster)
        train = with_pseudo_labels(train, self.unscored, source, cluster)
        self._splitter = None if is_audit else Splitter(train, cluster)
        self.corpora["train"] = train
        name = fingerprint([train.fingerprint, corpora["dev"].fingerprint])[:8]
        self._parent = source.layout.trials / name

    def delete_old_trials(self, restart: bool) -> None:
        """Delete the trials of other data, and with `restart` those of this data too."""
        for name in self._parent.parent.names():
            if re.fullmatch("[0-9a-f]{8}", name) and (restart or name != self._parent.name):
                log.info(f"Deleting the earlier trials in {self._parent.parent / name}.")
                (self._parent.parent / name).remove()

    def trials(self, recipes: list[Settings], seeds: int, folds: int | None) -> list[list[Trial]]:
        """Return, for each recipe, a trial for each of its seeds on each fold. None is placed."""
        if folds:
            self._folds.update({number: self._fold(folds, number) for number in range(folds)})
        first = self.default.interpolate()["training"].get("seed") or 0
        return [
            [
                Trial(number, settings, seed, fold)
                for seed in range(first, first + seeds)
                for fold in (range(folds) if folds else [None])
            ]
            for number, settings in enumerate(recipes)
        ]

    def place(self, trial: Trial) -> None:
        """Check a trial's recipe, and read how far it has come, unless that has been done.

        That takes a while, so a search with a budget does it only when the trial's turn comes.
        """
        if not (trial.layout or trial.error):
            self._placed(trial, self._folds[trial.fold])

    def place_all(self, trials: Sequence[Trial]) -> None:
        """Place some trials, so that a mistake in a recipe is said before the first one trains."""
        with log.phase("Checking the recipes", len(trials), "trials") as shown:
            for trial in trials:
                self.place(trial)
                shown.done += 1

    def like(self, trial: Trial, quarters: int = 4) -> Trial:
        """Return a trial of the same recipe and seed, on so many quarters of the training data."""
        other = Trial(trial.recipe_number, trial.settings, trial.seed, None, quarters=quarters)
        if quarters == 4:
            return self._placed(other, self.corpora)
        return self._placed(other, {**self.corpora, "train": self.part(4, tuple(range(quarters)))})

    def part(self, count: int, kept: tuple[int, ...]) -> Corpus:
        """Return some of `count` equal parts of the training data."""
        output = self._parent / f"corpus-{fingerprint(count, kept)[:8]}"
        fold, name = Fold(count, kept), "Splitting the data"
        if self._splitter:
            return self._splitter.part(fold, output, name)
        return derive(self.corpora["train"], Part(fold), output, self._cluster, name)

    def part_as_given(self, count: int, number: int) -> Corpus:
        """Return an audit's fold with all its documents, also those that no trial trains on."""
        if self._given.fingerprint == self.corpora["train"].fingerprint:
            return self.part(count, (number,))
        output = self._parent / f"corpus-{fingerprint(count, number, 'as given')[:8]}"
        fold = Part(Fold(count, (number,)))
        return derive(self._given, fold, output, self._cluster, "Splitting the data")

    def material_of(self, trial: Trial) -> Material:
        """Return the recipe and the corpora of a trial that has a folder."""
        assert trial.layout
        return self._materials[trial.layout]

    def plan_of(self, trial: Trial) -> tuple[TrainingPlan, list[str]]:
        """Check a trial that is about to run. Return the plan of its next steps, and warnings."""
        self.has_planned = True
        material = self.material_of(trial)
        config = material.recipe.config.copy()
        if trial.upto and not material.recipe.solver:
            config["training"]["max_steps"] = min(trial.most_steps or trial.upto, trial.upto)
        recipe = replace(material.recipe, config=config)
        warnings = check_training(recipe, material.corpora)
        if trial.training:
            check_can_continue(recipe, trial.training.state)
        return plan_of(recipe, material.corpora, self._options), warnings

    def config_of(self, settings: Settings, seed: int | None) -> Config:
        """Return the config of a recipe, with the job's own overrides and this seed."""
        source = self.source
        asked = {key: value for key, value in settings.items() if key in spec.RECIPE_OPTIONS}
        overrides = {key: value for key, value in settings.items() if key not in asked}
        own = replace(self._options, overrides={**(self._options.overrides or {}), **overrides})
        # All the recipes of a grid are of one kind, if any of them needs gradient steps.
        tries_gradients = any(key.startswith("training.") for key in self._tried)
        unchanged = self._unchanged_config(asked, own.asks_for_gradients or tries_gradients)
        with blamed_on(source.start.config or "The generated config"):
            config = parse_config(unchanged.to_str(), own.overrides)
        if own.asks_for_gradients:
            config.get("oarlock", {}).pop("solver", None)
        if seed is not None:
            config.setdefault("system", {})["seed"] = seed
            if config.setdefault("training", {}).get("seed") != "${system.seed}":
                config["training"]["seed"] = seed
        return config

    def _unchanged_config(self, asked: dict[str, Any], by_gradient: bool) -> Config:
        """Return the config that overrides apply to. Each kind is made once."""
        source, train = self.source, self._gold or self.corpora["train"]
        kind = name_of({**asked, "by gradient": by_gradient}) if source.is_generated else ""
        if kind in self._configs:
            return self._configs[kind]
        if source.start.config:
            config = load_config(source.start.config)
        elif source.base:
            plan = source.fine_tuning(train)
            config, self.unscored = plan.config, plan.absent_labels
        else:
            options = replace(source.recipe_options(), **asked)
            options = replace(options, by_gradient=options.by_gradient or by_gradient)
            options = replace(options, bag=options.bag or names_a_bag(self._tried))
            config, reasons = source.generate(train, options)
            if not self._configs:
                for reason in reasons:
                    log.info(reason)
        self._configs[kind] = config
        return config

    def _check_known(self, default: Recipe) -> None:
        """spaCy passes over some misspelt settings, and every trial would then be the same."""
        if set(self._tried) & set(spec.RECIPE_OPTIONS):
            return  # Their configs have other settings than the default.
        known = [f"{name}." for name, _ in leaves(dict(default.nlp.config))]
        for key in self._tried:
            if not key.startswith("oarlock.") and not any(n.startswith(f"{key}.") for n in known):
                near = get_close_matches(f"{key}.", known, 1)
                hint = f"Did you mean {near[0][:-1]}?" if near else "Give one that it has."
                raise InputError(f"--try {key} is no setting of the config. {hint}")

    def _fold(self, count: int, number: int) -> dict[str, Corpus]:
        others = tuple(other for other in range(count) if other != number)
        corpora = {"train": self.part(count, others), "dev": self.part(count, (number,))}
        if not all(corpus.docs for corpus in corpora.values()):
            raise InputError(f"The training data is too small for {count} folds. Use fewer.")
        return corpora

    def _placed(self, trial: Trial, corpora: dict[str, Corpus]) -> Trial:
        """Give a trial its folder, which is named for all that shapes it, so a rerun finds it."""
        try:
            with LOADING:
                recipe = self._recipe_of(self.config_of(trial.settings, trial.seed))
            check_overrides(recipe, trial.settings)
            if trial.fold is not None and len(recipe.roles_read_by_oarlock) < 2:
                raise InputError("--folds cannot split what the config's own reader reads.")
            if self._gate:
                check_gate(self._gate, recipe, self.corpora)
            recipe = self.source.holding_out(recipe, corpora)
            plan = plan_of(recipe, corpora, self._options)
            name = fingerprint((plan.identity, plan.limits), self._options.ranks)[:12]
            name += f"-{25 * trial.quarters}-percent" if trial.quarters < 4 else ""
            trial.layout, trial.most_steps = (
                FolderLayout(self._parent / name),
                plan.limits[MAX_STEPS],
            )
            self._materials[trial.layout] = Material(recipe, plan.corpora)
            trial.look()
        except InputError as error:
            trial.error = error
            log.warning(f"the trial {trial} has failed: {error}")
        return trial

    def _recipe_of(self, config: Config) -> Recipe:
        with TemporaryDirectory(prefix="oarlock-") as scratch:
            file = Location.of(scratch) / "config.cfg"
            file.write(config.to_str().encode())
            recipe = self.source.load(file.url, replace(self._options, overrides={}))
        return replace(recipe, unscored=self.unscored)
