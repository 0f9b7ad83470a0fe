"""The stage that provides a teacher: a given model, a fine-tuned encoder, or an ensemble.

Each also has the student's recipe trained on the gold alone, to show what the teacher has added.
"""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from spacy.util import get_package_path

from oarlock import log, spec
from oarlock.corpus.manifest import Corpus
from oarlock.model.code import LOADING
from oarlock.model.loading import MEMBERS, ModelSpec
from oarlock.recipe.source import RecipeSource, StartingPoint
from oarlock.recipe.teachers import Lessons, fit_schedule, is_spacy_model, lessons_of
from oarlock.registry.folder import OutputFolder
from oarlock.run.data import Corpora, Teacher
from oarlock.run.opening import Run
from oarlock.run.training import write_config
from oarlock.runtime.graph import Graph
from oarlock.storage.location import Location, copy_folder
from oarlock.train.stage import run_training
from oarlock.tune.planner import Planner
from oarlock.tune.runner import Runner
from oarlock.tune.trials import Trial

ENSEMBLE_SIZE = 5
_SEEDS = ("system.seed", "training.seed")


def teach(run: Run, data: Corpora) -> Teacher | None:
    """Train or take the teacher, and show it as `model-teacher`. A dry run only checks it."""
    return run.restarting(lambda restart: _teach(run, data, restart))


def _teach(run: Run, data: Corpora, restart: bool) -> Teacher | None:
    job, layout = run.job, run.folder.layout
    sets = {role: data.by_role[role] for role in ("train", "dev")}
    planner = Planner(replace(run.source, layout=layout.distillation), sets, run.cluster)
    # The seed hardly changes a linear model, so more of them would vote alike.
    is_ensemble = not (job.teacher or planner.recipe.solver)
    gold, lang = planner.corpora["train"], str(planner.recipe.nlp.lang)
    lessons, unused = Lessons.of(planner.recipe, gold), planner.unscored
    model = None
    if job.teacher and is_spacy_model(str(job.teacher)):
        model = ModelSpec.of(job.teacher, job, run.source.code)
        lessons, unused = lessons_of(model, lessons, lang)
    elif job.teacher:
        _fine_tune(run, planner.corpora, lang, restart)
    if job.dry_run:
        return None

    planner.delete_old_trials(restart)
    members = _on_gold_alone(run, planner, ENSEMBLE_SIZE if is_ensemble else 1)
    if model:
        run.folder.show_teacher(_folder_of(model))
    elif job.teacher:
        run.folder.show_teacher(layout.teacher_training.best)
    else:
        _show_ensemble(run, members)
    model = model or ModelSpec.of(layout.teacher.url, job, run.source.code)
    alone = "the student's recipe on the gold alone"
    name = job.teacher or (f"an ensemble of {len(members)} small models" if is_ensemble else alone)
    log.info(f"The teacher is {name}: {layout.teacher}")
    return Teacher(str(name), model, lessons, unused, gold, members[0])


def _fine_tune(run: Run, corpora: dict[str, Corpus], lang: str, restart: bool) -> None:
    """Train a model on the encoder, in an output folder of its own and on all the workers.

    Of the job's overrides, which are the student's, only the seed and `max_steps` hold for it.
    """
    job, layout = run.job, run.folder.layout.teacher_training
    given = job.overrides or {}
    kept = {k: v for k, v in given.items() if k in _SEEDS or k.startswith("nlp.tokenizer.")}
    own = job.part(spec.TrainingOptions)
    options = replace(own, overrides=kept, ranks=None, batch_scale=1, keep=1, restart=restart)
    start, data = StartingPoint(encoder=str(job.teacher)), replace(job.data, unlabelled=None)
    source = RecipeSource.of(start, data, options, layout, lang)
    with LOADING:
        config, _ = source.generate(corpora["train"], source.recipe_options())
        if not config["oarlock"].get("solver"):
            fit_schedule(config, corpora["train"], given.get("training.max_steps"))
            options = replace(options, ranks=job.ranks)
    log.info(f"Training the teacher on {job.teacher}, in {layout.root}.")
    with OutputFolder.open(layout) as folder:
        write_config(layout, config)
        with LOADING:
            recipe = source.load(layout.config.url)
        run_training(recipe, corpora, folder, options, run.cluster)


def _on_gold_alone(run: Run, planner: Planner, seeds: int) -> list[Location]:
    """Train the student's recipe on the gold with some seeds, side by side. Return the models."""
    (trials,) = planner.trials([{}], seeds, folds=None)
    with Graph(run.cluster, "distil") as graph:
        Runner(planner, graph).run(trials, "Training on the gold alone")
    return list(map(_model_of, trials))


def _model_of(trial: Trial) -> Location:
    trial.check_ended()
    assert trial.layout
    return trial.layout.best


def _show_ensemble(run: Run, members: list[Location]) -> None:
    with TemporaryDirectory(prefix="oarlock-") as scratch:
        copy_folder(members[0], whole := Location.of(scratch))
        for number, member in enumerate(members[1:], 2):
            copy_folder(member, whole / MEMBERS / str(number))
        run.folder.show_teacher(whole)


def _folder_of(model: ModelSpec) -> Location:
    """Return the folder that spaCy loads a model from, also if the model is a package."""
    if model.locations:
        return model.locations[0]
    config: Path = next(get_package_path(model.name).glob("*/config.cfg"))
    return Location.of(config.parent)
