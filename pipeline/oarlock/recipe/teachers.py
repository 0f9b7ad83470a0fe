"""What a teacher must know to teach a student, and the schedule of one that is fine-tuned."""

import re
from dataclasses import dataclass, replace
from importlib import metadata

from thinc.api import Config

from oarlock import log
from oarlock.corpus.manifest import Corpus
from oarlock.errors import InputError, describe, machine_fault
from oarlock.model.config import parse_config
from oarlock.model.loading import ModelSpec
from oarlock.recipe.recipe import NEEDS, Recipe, label_kind
from oarlock.storage.location import Location

BATCH_TOKENS = 1000
STEPS_PER_ROOT_OF_TOKENS, FEWEST_STEPS, MOST_STEPS = 4, 200, 20_000
"""A teacher sees 12,000 tokens about 30 times, and a million three times."""
EVALUATIONS = 6
USUAL_RATE, USUAL_WIDTH, HIGHEST_RATE = 5e-5, 768, 2e-4
"""spaCy's learning rate suits an encoder of this width. A narrower one learns best with more."""
_SPACY_PACKAGE = re.compile(r"[a-z]{2,3}_[a-z]+_[a-z_]+_(sm|md|lg|trf)")
_MOST_NAMED = 20


@dataclass(frozen=True)
class Lessons:
    """Which of a teacher's annotation a student learns from."""

    labels: dict[str, tuple[str, ...]]
    """The gold's labels for each kind, such as `ents` or `spans.sc`. Some kinds list none."""
    has_one_class: bool
    is_for_solver: bool

    @classmethod
    def of(cls, student: Recipe, gold: Corpus) -> "Lessons":
        """Return all that the student's components learn."""
        labels, factories = {}, student.nlp.pipe_factories
        for name, pipe in student.trained.items():
            if factories[name] in NEEDS:
                kind = label_kind(factories[name], pipe)
                labels[kind] = tuple(gold.manifest["labels"].get(kind, ()))
        return cls(labels, "textcat" in map(factories.get, student.trained), bool(student.solver))


def is_spacy_model(teacher: str) -> bool:
    """Say whether a teacher's name is meant for a spaCy model, and not for an encoder."""
    folder = Location.of(teacher)
    if any((folder / name).exists() for name in ("config.cfg", "model-best")):
        return True
    try:
        return any(file.name == "config.cfg" for file in metadata.files(teacher) or ())
    except (metadata.PackageNotFoundError, ValueError):
        if _SPACY_PACKAGE.fullmatch(teacher):
            raise InputError(
                f"The teacher {teacher} is not installed. Run `python -m spacy download {teacher}`."
            ) from None
        return False


def lessons_of(teacher: ModelSpec, wanted: Lessons, lang: str) -> tuple[Lessons, tuple[str, ...]]:
    """Return what a given model can teach, and its entity labels that the gold lacks.

    It is refused if its language or its labels are not the gold's.
    """
    config, named = parse_config(teacher.config()), teacher.meta().get("labels", {})
    if (own := config["nlp"]["lang"]) != lang and "xx" not in (own, lang):
        raise InputError(f"The teacher {teacher} is for {own!r}, and the data is in {lang!r}.")
    known: dict[str, set[str]] = {}
    for name in set(config["nlp"]["pipeline"]) - set(config["nlp"]["disabled"]):
        settings = config["components"][name]
        factory = settings.get("factory", "").replace("entity_ruler", "ner")
        if factory in NEEDS and factory not in ("entity_linker", "span_finder"):
            kind = NEEDS[factory][0]
            kind = f"spans.{settings['spans_key']}" if kind == "spans" else kind
            known.setdefault(kind, set()).update(named.get(name, ()))
    remedy = "give --teacher an encoder, which then learns the gold's labels"
    lacking = [kind for kind in wanted.labels if kind not in known]
    # A spancat takes a text without spans for one that has none.
    if lacking == list(wanted.labels) or any(kind.startswith("spans.") for kind in lacking):
        raise InputError(
            f"The teacher {teacher} does not predict {' or '.join(lacking)}, which the gold has. "
            f"Give a model that does, or {remedy}."
        )
    if lacking:
        log.info(f"The teacher has no {' or '.join(lacking)}, which only the gold will teach.")
    taught = {kind: labels for kind, labels in wanted.labels.items() if kind in known}
    for kind in taught.keys() - {"pos"}:  # A morphologizer's labels have features too.
        missing, extra = set(taught[kind]) - known[kind], known[kind] - set(taught[kind])
        if missing or (extra and kind == "cats" and wanted.has_one_class):
            raise InputError(
                f"The teacher's labels differ from the gold's. For {kind}, {teacher} has "
                f"{_listed(known[kind])}, and the gold has {_listed(set(taught[kind]))}. Match "
                f"the gold to the teacher with --rename OLD=NEW or --drop-label, or {remedy}."
            )
        if extra and kind.startswith(("ents", "spans.", "cats")):
            log.info(f"The teacher's other labels are not taught: {_listed(extra)}.")
    unused = known.get("ents", set()) - set(taught.get("ents", ()))
    return replace(wanted, labels=taught), tuple(sorted(unused))


def _listed(labels: set[str]) -> str:
    more = f" and {len(labels) - _MOST_NAMED} more" if len(labels) > _MOST_NAMED else ""
    return ", ".join(sorted(labels)[:_MOST_NAMED]) + more


def fit_schedule(config: Config, gold: Corpus, most_steps: int | None) -> None:
    """Have an encoder's fine-tuning end after as many steps as the gold is worth.

    spaCy's schedule is for 20,000 large batches, and would still be warming up on a small corpus.
    """
    due = min(max(int(STEPS_PER_ROOT_OF_TOKENS * gold.tokens**0.5), FEWEST_STEPS), MOST_STEPS)
    every = max(min(due, most_steps or due) // EVALUATIONS, 1)
    steps = min(every * EVALUATIONS, most_steps or due)
    training = config["training"]
    training.update(max_steps=steps, eval_frequency=every, patience=0, accumulate_gradient=1)
    training["batcher"]["size"] = BATCH_TOKENS
    width = _width_of(config["components"]["transformer"]["model"]["name"])
    rate = min(USUAL_RATE * (USUAL_WIDTH / width) ** 2, HIGHEST_RATE)
    schedule = {"warmup_steps": steps // 10, "total_steps": steps + 1, "initial_rate": rate}
    training["optimizer"]["learn_rate"].update(schedule)


def _width_of(encoder: str) -> int:
    from transformers import AutoConfig

    try:
        with log.phase(f"Looking up {encoder}"):
            return getattr(AutoConfig.from_pretrained(encoder), "hidden_size", USUAL_WIDTH)
    except (OSError, ValueError) as error:
        raise machine_fault(error) or InputError(
            f"--teacher {encoder} is neither a spaCy model nor an encoder that can be loaded "
            f"({describe(error).splitlines()[0]}). Check its name."
        ) from None
