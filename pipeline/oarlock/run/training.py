"""A run's second stage: settling its recipe, and training that."""

import re
from dataclasses import dataclass, replace

from thinc.api import Config

from oarlock import log
from oarlock.corpus.manifest import Corpus
from oarlock.model.code import LOADING
from oarlock.preprocess.derived import Everything, concatenated
from oarlock.preprocess.splits import FEW_DEV_DOCS
from oarlock.recipe.checks import check_gate
from oarlock.recipe.choices import still_fits
from oarlock.recipe.classes import without_odd_rows
from oarlock.recipe.pseudo_labels import with_pseudo_labels
from oarlock.recipe.recipe import Recipe, reads_documents_as_they_are
from oarlock.registry.layout import FolderLayout
from oarlock.report.search import SearchSummary
from oarlock.results import TrainResult
from oarlock.run.data import Corpora
from oarlock.run.opening import Run
from oarlock.storage import owned
from oarlock.train.planning import plan_of
from oarlock.train.stage import run_training

WEAK = 0.7
"""A dev score under which a linear classifier may be missing what a network would learn."""
NETWORK_ROWS = 100
"""With fewer rows than this for each label, it is the data that is lacking, and not the model."""
MOST_NETWORK_LABELS = 128
"""A network's memory grows with its labels, by about 4 MB each."""
_SHARED = ("tok2vec", "transformer", "span_finder")
_OF_MODEL = re.compile(r"components\.|oarlock\.")


@dataclass(frozen=True)
class Trained:
    """The folder's current training, and what its evaluation must know of how it came about."""

    result: TrainResult
    unscored: tuple[str, ...] = ()
    """Entity labels that a base model knows and the data lacks."""
    search: SearchSummary | None = None
    is_on_earlier_split: bool = False
    cross_validated: Corpus | None = None
    """The training data with the held-out dev set, if a solver has learnt both."""


def train(run: Run, data: Corpora) -> Trained:
    """Train on the workers, from the last checkpoint if there is one."""
    return run.retrying(lambda: _train(run, data))


def write_config(layout: FolderLayout, config: Config) -> None:
    """Keep a generated config at the top of an output folder."""
    with owned.replacing(layout.config) as stream:
        stream.write(config.to_str().encode())


def _train(run: Run, data: Corpora) -> Trained:
    source, corpus, kept = run.source, data.gold, run.kept_config
    if source.given:
        return _trained(run, data, source.given)
    if source.base:
        with LOADING:
            plan = source.fine_tuning(corpus)
        recipe = replace(_recipe_of(run, plan.config), unscored=plan.absent_labels)
        return _trained(run, data, recipe)
    if kept and still_fits(kept, corpus, source.recipe_options()):
        remedy = "--restart chooses anew"
        if run.job.asks_for_gpus and "transformer" not in kept["components"]:
            remedy = "Use --restart to train a transformer"
        log.info(f"This folder keeps its recipe, {run.folder.layout.config}. {remedy}.")
        return _trained(run, data, _recipe_of(run, kept))
    return _trained_afresh(run, data)


def _trained_afresh(run: Run, data: Corpora) -> Trained:
    """Train the recipe that fits the data. A linear model has to compete with a network."""
    config = _generated(run, data, network=False)
    is_free = not run.job.encoder and not any(map(_OF_MODEL.match, run.job.overrides or ()))
    # Until the choice is made, the next run must not take `config.cfg` for its result.
    _note_choosing(run, is_free and "solver" in config["oarlock"])
    recipe = _recipe_of(run, config)
    trained = _trained(run, data, recipe)
    score = trained.result.best_score
    if recipe.solver and is_free and score is not None and _may_need_network(data, score):
        log.info(f"The linear model's dev score is under {WEAK}, so a network is tried too.")
        trained = _trained(run, data, _recipe_of(run, _generated(run, data, network=True)))
        # The best of a network's many evaluations on a small dev set is partly luck.
        if (trained.result.best_score or 0) > score + 0.5 / data.by_role["dev"].docs ** 0.5:
            log.info("The network does better on the dev set, and is kept.")
        else:
            log.info("The network is not clearly better, so the linear model is kept.")
            write_config(run.folder.layout, config)
            trained = _trained(run, data, recipe)
            trained = replace(trained, result=replace(trained.result, reused=False))
    _note_choosing(run, False)
    return trained


def _may_need_network(data: Corpora, linear_score: float) -> bool:
    """Say whether a linear model is weak though it has had rows enough to learn its labels from."""
    labels = len(data.gold.manifest["labels"]["cats"])
    has_cause = linear_score < WEAK and data.gold.docs >= NETWORK_ROWS * labels
    return has_cause and labels <= MOST_NETWORK_LABELS and not data.unlabelled


def _note_choosing(run: Run, is_choosing: bool) -> None:
    if run.folder.state.is_choosing != is_choosing and not run.job.dry_run:
        run.folder.state.is_choosing = is_choosing
        run.folder.commit()


def train_config(run: Run, data: Corpora, config: Config) -> Trained:
    """Train a generated config that a search has chosen, as a plain run would."""
    return _trained(run, data, _recipe_of(run, config))


def _generated(run: Run, data: Corpora, network: bool) -> Config:
    asked = replace(run.source.recipe_options(), network=network)
    with LOADING:
        config, reasons = run.source.generate(data.gold, asked)
    trained = ", ".join(name for name in config["nlp"]["pipeline"] if name not in _SHARED)
    if transformer := config["components"].get("transformer"):
        trained += f", on the transformer {transformer['model']['name']}"
    log.info("\n  ".join([f"Wrote {run.folder.layout.config} for {trained}.", *reasons]))
    return config


def _recipe_of(run: Run, config: Config) -> Recipe:
    write_config(run.folder.layout, config)
    with LOADING:
        return run.source.load(run.folder.layout.config.url)


def _trained(run: Run, data: Corpora, recipe: Recipe) -> Trained:
    folder = run.folder
    if run.job.gate:
        check_gate(run.job.gate, recipe, data.by_role)
    # A retry resumes the training that --restart has begun.
    restart = run.job.restart and not folder.has_changed_training
    options = replace(run.source.options, restart=restart)
    is_on_earlier_split = False
    if data.earlier_split:
        tied, corpora = _tied(run, recipe, data.earlier_split)
        is_on_earlier_split = not plan_of(tied, corpora, options).differences_from(folder.training)
    if is_on_earlier_split:
        log.info("This training keeps the data that it began with. --restart splits it anew.")
    elif is_cross_validated(recipe, data):
        whole = {**data.by_role, "train": _with_dev(run, data)}
        tied, corpora = _tied(run, replace(recipe, cross_validates=True), whole)
    else:
        tied, corpora = _tied(run, recipe, data.by_role)
    result = run_training(tied, corpora, folder, options, run.cluster, data.inputs)
    learnt = corpora["train"] if tied.cross_validates else None
    return Trained(
        result, recipe.unscored, is_on_earlier_split=is_on_earlier_split, cross_validated=learnt
    )


def is_cross_validated(recipe: Recipe, data: Corpora) -> bool:
    """Say whether a solver is to learn the held-out dev set too.

    It does if that set is too small to trust, or if a test set gives the scores. A student does
    not, because its teacher would pass on what it has learnt from each fold.
    """
    is_asked = recipe.solver and recipe.config["oarlock"].get("cross_validate")
    can_be_spared = data.by_role["dev"].docs < FEW_DEV_DOCS or "test" in data.by_role
    is_plain = len(recipe.roles_read_by_oarlock) == 2 and not data.unlabelled
    is_plain = is_plain and reads_documents_as_they_are(recipe.config, "train")
    return bool(is_asked and data.is_dev_held_out and can_be_spared and is_plain)


def _with_dev(run: Run, data: Corpora) -> Corpus:
    train, dev = data.by_role["train"], data.by_role["dev"]
    how = "The dev set chooses the classifier's settings. It then"
    if dev.docs < FEW_DEV_DOCS:
        how = (
            f"A dev set of {log.plural(dev.docs, 'document')} is too small to trust. The "
            "classifier is cross-validated, and then"
        )
    log.info(f"{how} learns all {train.docs + dev.docs:,} documents.")
    output = run.folder.layout.corpus("train-and-dev")
    sources = [(train, Everything()), (dev, Everything())]
    return concatenated(sources, output, run.cluster, "Joining train and dev")


def _tied(run: Run, recipe: Recipe, by_role: dict[str, Corpus]) -> tuple[Recipe, dict[str, Corpus]]:
    """Return the recipe and the corpora, each made to fit the other."""
    single = run.folder.layout.corpus("train-single")
    train = without_odd_rows(by_role["train"], recipe, single, run.cluster)
    train = with_pseudo_labels(train, recipe.unscored, run.source, run.cluster)
    return run.source.holding_out(recipe, by_role), {**by_role, "train": train}
