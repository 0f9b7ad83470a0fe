"""A run's second stage: settling its recipe, and training that."""

import re
from dataclasses import dataclass, replace

from thinc.api import Config

from oarlock import log
from oarlock.model.code import LOADING
from oarlock.recipe.checks import check_gate
from oarlock.recipe.choices import still_fits
from oarlock.recipe.pseudo_labels import with_pseudo_labels
from oarlock.recipe.recipe import Recipe
from oarlock.report.search import SearchSummary
from oarlock.results import TrainResult
from oarlock.run.data import Corpora
from oarlock.run.opening import Run
from oarlock.storage import owned
from oarlock.train.stage import run_training

WEAK = 0.7
"""A dev score under which a linear classifier may be missing what a network would learn."""
_SHARED = ("tok2vec", "transformer")
_OF_MODEL = re.compile(r"components\.|oarlock\.")


@dataclass(frozen=True)
class Trained:
    """The folder's current training, and what its evaluation must know of how it came about."""

    result: TrainResult
    unscored: tuple[str, ...] = ()
    """Entity labels that a base model knows and the data lacks."""
    search: SearchSummary | None = None


def train(run: Run, data: Corpora) -> Trained:
    """Train on the workers, from the last checkpoint if there is one."""
    return run.retrying(lambda: _train(run, data))


def write_config(run: Run, config: Config) -> None:
    """Keep a generated config at the top of the output folder."""
    with owned.replacing(run.folder.layout.config) as stream:
        stream.write(config.to_str().encode())


def _train(run: Run, data: Corpora) -> Trained:
    source, corpus, kept = run.source, data.by_role["train"], run.kept_config
    if source.given:
        return Trained(_trained(run, data, source.given))
    if source.base:
        with LOADING:
            plan = source.fine_tuning(corpus)
        recipe = replace(_recipe_of(run, plan.config), unscored=plan.absent_labels)
        return Trained(_trained(run, data, recipe), plan.absent_labels)
    if kept and still_fits(kept, corpus, source.recipe_options()):
        remedy = "--restart chooses anew"
        if run.job.asks_for_gpus and "transformer" not in kept["components"]:
            remedy = "Use --restart to train a transformer"
        log.info(f"This folder keeps its recipe, {run.folder.layout.config}. {remedy}.")
        return Trained(_trained(run, data, _recipe_of(run, kept)))
    return Trained(_trained_afresh(run, data))


def _trained_afresh(run: Run, data: Corpora) -> TrainResult:
    """Train the recipe that fits the data. If that is a weak linear model, try a network too."""
    config = _generated(run, data, network=False)
    recipe = _recipe_of(run, config)
    result = _trained(run, data, recipe)
    is_weak = result.best_score is not None and result.best_score < WEAK
    is_free = not run.job.encoder and not any(map(_OF_MODEL.match, run.job.overrides or ()))
    if not (recipe.solver and is_weak and is_free):
        return result
    log.info(f"The linear model's dev score is under {WEAK}, so a network is tried too.")
    other = _trained(run, data, _recipe_of(run, _generated(run, data, network=True)))
    if (other.best_score or 0) > (result.best_score or 0):
        log.info("The network does better on the dev set, and is kept.")
        return other
    log.info("The network does no better on the dev set, so the linear model is kept.")
    write_config(run, config)
    return replace(_trained(run, data, recipe), reused=False)


def _generated(run: Run, data: Corpora, network: bool) -> Config:
    asked = replace(run.source.recipe_options(), network=network)
    with LOADING:
        config, reasons = run.source.generate(data.by_role["train"], asked)
    trained = ", ".join(name for name in config["nlp"]["pipeline"] if name not in _SHARED)
    if transformer := config["components"].get("transformer"):
        trained += f", on the transformer {transformer['model']['name']}"
    log.info("\n  ".join([f"Wrote {run.folder.layout.config} for {trained}.", *reasons]))
    return config


def _recipe_of(run: Run, config: Config) -> Recipe:
    write_config(run, config)
    with LOADING:
        return run.source.load(run.folder.layout.config.url)


def _trained(run: Run, data: Corpora, recipe: Recipe) -> TrainResult:
    source, folder, corpora = run.source, run.folder, dict(data.by_role)
    if run.job.gate:
        check_gate(run.job.gate, recipe, corpora)
    corpora["train"] = with_pseudo_labels(corpora["train"], recipe.unscored, source, run.cluster)
    # A retry resumes the training that --restart has begun.
    options = replace(source.options, restart=run.job.restart and not folder.has_changed_training)
    recipe = source.holding_out(recipe, corpora["dev"])
    return run_training(recipe, corpora, folder, options, run.cluster, data.inputs)
