"""A run whose training is a search: many trials, and then the winner as the run's own model."""

import math
import re
from dataclasses import asdict, replace
from difflib import get_close_matches
from tempfile import TemporaryDirectory
from typing import Any

from thinc.api import Config

from oarlock import log, spec
from oarlock.corpus.manifest import Corpus
from oarlock.errors import InputError, OarlockError
from oarlock.formats.sheets import write_csv
from oarlock.model.code import LOADING
from oarlock.model.config import blamed_on, load_config, parse_config
from oarlock.preprocess.derived import Fold, derive
from oarlock.recipe.recipe import Recipe, leaves, overlaps
from oarlock.registry.gate import check_names
from oarlock.results import TrainResult, TuneResult
from oarlock.run.stages import Run
from oarlock.storage import owned
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location
from oarlock.tune import choice
from oarlock.tune.choice import Group
from oarlock.tune.settings import WISHES, Settings, grid, name_of, short_list
from oarlock.tune.trials import Runner, Trial

TRIALS = "trials.csv"
MOST_TRIALS = 10_000
RUNGS = (5, 15)
"""With a budget, the weaker half of the recipes stops after this many evaluations."""
SEARCH, SEARCH_OF_FOLDS, WINNER, CURVE = 0.82, 0.6, 0.85, 0.95
"""The part of the budget by which each phase ends. The rest is for the scores."""
QUARTERS = (1, 2)


class Search(Run):
    _result = TuneResult
    job: spec.Tune

    def __init__(self, job: spec.Tune) -> None:
        super().__init__(job)
        owned.check_replaceable(self._root / TRIALS)
        tries = job.tries or {}
        for key, values in tries.items():
            is_wish = key in WISHES and not (job.config or job.base)
            if not values or not ("." in key or is_wish) or key in ("system.seed", "training.seed"):
                raise InputError(
                    f"--try {key} needs a config's setting and values, as in training.dropout=0.1,"
                    "0.2. Seeds are set by --seeds, and encoder and vectors go without --config."
                )
        if (
            count := math.prod(map(len, tries.values())) * job.seeds * (job.folds or 1)
        ) > MOST_TRIALS:
            raise InputError(
                f"That is {count:,} trials, and the limit is {MOST_TRIALS:,}. Try fewer."
            )
        self._options = job.part(spec.TrainingOptions)
        self._has_restarted = False

    def train(self) -> dict[str, Any]:
        """Train every recipe on the workers, and keep the one that does best on dev."""
        for warning in overlaps(self._corpora):
            log.warning(warning)
        groups, runner = self._planned(), Runner(self._options, self._cluster, self.job.debug)
        trials = [trial for group in groups for trial in group]
        log.info(f"{log.plural(len(groups), 'recipe')}, in {log.plural(len(trials), 'trial')}:")
        for group in groups[:20]:
            log.info(f"  {name_of(group[0].settings)}")
        if self.job.dry_run:
            return asdict(TrainResult(None, None, None, None, None, 1, False))
        before = [trial.training for trial in trials]
        try:
            order = self._search(groups, runner)
        finally:
            with owned.replacing(self._root / TRIALS) as stream:
                write_csv(choice.table(trials), stream, "utf-8")
        winner = self._winner(order[0], runner)
        self._tuning = choice.summary(groups, order) | self._learning_curve(winner, runner)
        log.info(self._tuning["verdict"])
        log.info(self._tuning["more_data"])
        assert winner.training and winner.training.state.best and winner.root
        best, place = winner.training.state.best, winner.root / "trainings" / winner.training.name
        self._folder.adopt(winner.training, place, self.job.keep)
        if not self.job.config:
            with LOADING, owned.replacing(self._root / "config.cfg") as stream:
                stream.write(self._config_of(winner.settings, winner.seed).to_str().encode())
        found = TrainResult(
            model_best=str(self._root / "model-best"),
            model_last=str(self._root / "model-last"),
            best_score=best["score"],
            best_step=best["step"],
            last_step=winner.steps,
            ranks=winner.training.shares,
            reused=before == [trial.training for trial in trials],
        )
        return {**asdict(found), "settings": winner.settings, "verdict": self._tuning["verdict"]}

    def _deadline(self, share: float) -> float:
        return self._cluster.began + share * (self.job.budget or math.inf)

    def _search(self, groups: list[Group], runner: Runner) -> list[Group]:
        """The recipes that have stayed in it to the end, the best first."""
        deadline = self._deadline(SEARCH_OF_FOLDS if self.job.folds else SEARCH)
        every = self._default["training"].get("eval_frequency", 200)
        rungs = [every * n for n in RUNGS] if self.job.budget and isinstance(every, int) else []
        order = groups
        for upto in [*rungs, None]:
            if upto and len(order) <= 2:
                continue
            # Each recipe's first seed comes first, in case the time runs out.
            trials = [one for same in zip(*order, strict=True) for one in same]
            for trial in trials:
                trial.upto = upto
            runner.run(trials, f"Trials to step {upto:,}" if upto else "Trials", deadline)
            order = choice.ranked(order)
            if upto and not any(trial.is_due for trial in trials):
                order = order[: max(math.ceil(len(order) / 2), 2)]
        if not order:
            errors = (trial.error for group in groups for trial in group if trial.error)
            error = next(errors, InputError("No trial had a score in time. Raise --budget."))
            raise (
                error
                if isinstance(error, OarlockError)
                else OarlockError(f"Every trial has failed: {error!r}")
            )
        return order

    def _winner(self, group: Group, runner: Runner) -> Trial:
        if not self.job.folds:
            return max(group, key=lambda trial: -1 if trial.score is None else trial.score)
        whole = self._trial(group[0].settings, group[0].seed, None, self._corpora)
        runner.run([whole], "Training the winner on all folds", self._deadline(WINNER))
        if whole.score is None:
            raise whole.error or InputError("The winner had no score in time. Raise --budget.")
        return whole

    def _learning_curve(self, winner: Trial, runner: Runner) -> dict[str, Any]:
        assert winner.recipe and winner.score is not None
        is_ours = "train" in winner.recipe.roles_read_by_oarlock
        parts = [self._part(4, tuple(range(kept))) for kept in QUARTERS if is_ours]
        trials = [
            self._trial(winner.settings, winner.seed, None, {**self._corpora, "train": part})
            for part in parts
            if 0 < part.docs < winner.corpora["train"].docs
        ]
        runner.run(trials, "Training the winner on part of the data", self._deadline(CURVE))
        sizes = [
            (t.corpora["train"].docs, t.score) for t in [*trials, winner] if t.score is not None
        ]
        said = choice.more_data(sizes, not any(trial.is_due for trial in trials))
        return {"sizes": sizes if sizes[1:] else [], "more_data": said}

    def _planned(self) -> list[Group]:
        job, self._configs = self.job, dict[str, Config]()
        with LOADING:
            self._default = default = self._config_of({}, None)
            self._check_known(self._recipe_of(default))
        if self._unscored:
            self._corpora["train"] = self._filled("train", alone=False)
        self._parent = (
            self._root
            / "trials"
            / fingerprint([self._corpora[r].fingerprint for r in ("train", "dev")])[:8]
        )
        for name in self._parent.parent.names():
            is_stale = name != self._parent.name or (job.restart and not self._has_restarted)
            if is_stale and re.fullmatch("[0-9a-f]{8}", name) and not job.dry_run:
                log.info(f"Deleting the earlier trials in {self._parent.parent / name}.")
                (self._parent.parent / name).remove()
        self._has_restarted = True
        folds: dict[int | None, dict[str, Corpus]] = {None: self._corpora}
        if count := job.folds:
            folds = {n: self._fold(count, n) for n in range(count)}
        first = default.interpolate()["training"].get("seed") or 0
        with log.phase("Checking the recipes"):
            return [
                [
                    self._trial(one, first + n, fold, sets)
                    for n in range(job.seeds)
                    for fold, sets in folds.items()
                ]
                for one in self._recipes(default)
            ]

    def _recipes(self, default: Config) -> list[Settings]:
        job = self.job
        return grid(job.tries) if job.tries else short_list(default, not (job.config or job.base))

    def _check_known(self, default: Recipe) -> None:
        """spaCy passes over some misspelt settings, and every trial would then be the same."""
        known = [f"{name}." for name, _ in leaves(dict(default.nlp.config))]
        keys = set(self.job.tries or ())
        for key in () if keys & set(WISHES) else keys:
            if not key.startswith("oarlock.") and not any(n.startswith(f"{key}.") for n in known):
                near = get_close_matches(f"{key}.", known, 1)
                hint = f"Did you mean {near[0][:-1]}?" if near else "Give one that it has."
                raise InputError(f"--try {key} is no setting of the config. {hint}")

    def _fold(self, count: int, number: int) -> dict[str, Corpus]:
        others = tuple(other for other in range(count) if other != number)
        sets = {"train": self._part(count, others), "dev": self._part(count, (number,))}
        if not all(corpus.docs for corpus in sets.values()):
            raise InputError(f"The training data is too small for {count} folds. Use fewer.")
        return sets

    def _part(self, count: int, kept: tuple[int, ...]) -> Corpus:
        output = self._parent / f"corpus-{fingerprint(count, kept)[:8]}"
        return derive(
            self._corpora["train"], Fold(count, kept), output, self._cluster, "Splitting the data"
        )

    def _config_of(self, settings: Settings, seed: int | None) -> Config:
        job = self.job
        overrides = {key: value for key, value in settings.items() if key not in WISHES}
        own = replace(self._options, overrides={**(job.overrides or {}), **overrides})
        wished = {key: value for key, value in settings.items() if key in WISHES}
        # All the recipes of a grid are of one kind, if any of them needs gradient steps.
        by_gradient = own.asks_for_gradients or any(
            key.startswith("training.") for key in job.tries or ()
        )
        if (key := name_of({**wished, "by gradient": by_gradient})) not in self._configs:
            if job.config:
                self._configs[key] = load_config(job.config)
            elif self._base:
                self._configs[key] = self._fine_tuning(self._base)
            else:
                wishes = replace(self._wishes(), **wished)
                wishes = replace(wishes, by_gradient=wishes.by_gradient or by_gradient)
                self._configs[key], reasons = self._chosen(wishes)
                for reason in reasons if len(self._configs) == 1 else ():
                    log.info(reason)
        with blamed_on(job.config or "The generated config"):
            config = parse_config(self._configs[key].to_str(), own.overrides)
        if own.asks_for_gradients:
            config.get("oarlock", {}).pop("solver", None)
        if seed is not None:
            config.setdefault("system", {})["seed"] = seed
            if config.setdefault("training", {}).get("seed") != "${system.seed}":
                config["training"]["seed"] = seed
        return config

    def _trial(
        self, settings: Settings, seed: int, fold: int | None, sets: dict[str, Corpus]
    ) -> Trial:
        trial = Trial(settings, seed, fold)
        try:
            with LOADING:
                recipe = self._recipe_of(self._config_of(settings, seed))
            if fold is not None and len(recipe.roles_read_by_oarlock) < 2:
                raise InputError("--folds cannot split what the config's own reader reads.")
            if self.job.gate:
                check_names(self.job.gate, recipe, self._corpora)
            if self.job.data.dev is None and "train" not in recipe.roles_read_by_oarlock:
                recipe = replace(recipe, own=replace(recipe.own, held_out=sets["dev"]))
            trial.recipe, trial.corpora = recipe, {role: sets[role] for role in ("train", "dev")}
            trial.place(self._parent, self._options)
            trial.look()
        except InputError as error:
            trial.error = error
            log.warning(f"the trial {trial} has failed: {error}")
        return trial

    def _recipe_of(self, config: Config) -> Recipe:
        with TemporaryDirectory(prefix="oarlock-") as scratch:
            (file := Location.of(scratch) / "config.cfg").write(config.to_str().encode())
            recipe = self._load(file.url, replace(self._options, overrides={}))
        return replace(recipe, unscored=self._unscored)
