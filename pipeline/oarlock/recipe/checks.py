"""Checks of the data against a recipe, which are made before any rank starts."""

from collections.abc import Mapping
from itertools import islice

from oarlock import log, spec
from oarlock.corpus.docs import to_doc, unannotated_doc
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.schema import DOC_COLUMNS
from oarlock.corpus.views import SOURCE_COLUMNS, in_real_text
from oarlock.errors import InputError
from oarlock.evaluate.ceilings import ceilings, described, reach
from oarlock.recipe.recipe import NEEDS, Recipe, is_annotated, label_kind

HOPELESS = 0.5
"""A generated config is refused if its ceiling on recall is below this."""
SAMPLE = 300


def check_training(recipe: Recipe, corpora: Mapping[str, Corpus]) -> list[str]:
    """Raise if the recipe cannot be trained on these corpora. Otherwise return the warnings."""
    used = {role: corpora[role] for role in recipe.roles_read_by_oarlock}
    return _check_labels(recipe, used) + overlaps(corpora) + _check_ceilings(recipe, used)


def overlaps(corpora: Mapping[str, Corpus]) -> list[str]:
    """Return a warning for each of dev and test that has texts of the training data."""
    if "train" not in corpora:
        return []
    warnings = []
    for role, corpus in corpora.items():
        if role != "train" and (count := corpus.copies_in(corpora["train"])):
            warnings.append(
                f"{count:,} of {corpus.docs:,} {role} documents are also in the training data, "
                "which flatters the scores."
            )
    return warnings


def check_gate(gate: spec.Gate, recipe: Recipe, corpora: Mapping[str, Corpus]) -> None:
    """Refuse a misspelt score or label, which would otherwise show only after the training."""
    weights = recipe.nlp.config["training"]["score_weights"]
    scores = [name for name in weights if "_per_" not in name]
    for name in filter(None, [gate.score, *gate.floors]):
        if name not in scores:
            raise InputError(f"The gate names the score {name!r}. Choose from {', '.join(scores)}.")
    known: set[str] = set()
    for corpus in corpora.values():
        for labels in corpus.manifest["labels"].values():
            known.update(labels)
    if unknown := sorted(set(gate.label_floors) - known):
        raise InputError(f"gate.label_floors names {unknown[0]!r}, which the data does not have.")


def _check_labels(recipe: Recipe, corpora: Mapping[str, Corpus]) -> list[str]:
    """Raise if a component has nothing to learn from, and warn of what dev cannot score."""
    nlp = recipe.nlp
    train, dev = corpora.get("train"), corpora.get("dev")
    if not (trained := recipe.trained):
        raise InputError("The config has no component to train. Add one, or unfreeze one.")
    warnings = []
    for name, pipe in trained.items():
        factory = nlp.get_pipe_meta(name).factory
        if factory not in NEEDS or train is None:
            continue
        kind = label_kind(factory, pipe)
        if not is_annotated(factory, pipe, train):
            has = ", ".join(train.manifest["annotated"]) or "no annotation"
            raise InputError(
                f"{name} has nothing to learn from: it needs {kind}, and the training data has "
                f"{has}. Remove it from the pipeline, or add it to training.frozen_components."
            )
        if dev is None:
            continue
        if not is_annotated(factory, pipe, dev):
            warnings.append(f"The dev set has no {kind}, so it cannot tell how good {name} is.")
        known = {label for label, count in train.manifest["labels"].get(kind, {}).items() if count}
        met = {label for label, count in dev.manifest["labels"].get(kind, {}).items() if count}
        if unknown := sorted(met - known - set(getattr(pipe, "labels", ()))):
            warnings.append(
                f"{name} cannot learn labels that only the dev set has: {', '.join(unknown)}."
            )
    return warnings


def _check_ceilings(recipe: Recipe, corpora: Mapping[str, Corpus]) -> list[str]:
    """Warn of a low ceiling on recall, as the first training documents show it."""
    train = corpora.get("train")
    if train is None or set(train.manifest["annotated"]) <= {"cats"}:
        return []
    section = recipe.config.get("oarlock", {})
    nlp = recipe.nlp
    columns = [*DOC_COLUMNS, *SOURCE_COLUMNS] if section.get("real_text") else DOC_COLUMNS
    rows = islice(train.rows(columns), SAMPLE)
    real = (row for row in map(in_real_text, rows) if len(row["text"]) < 20_000)
    try:
        pairs = ((unannotated_doc(nlp, row), to_doc(nlp.vocab, row)) for row in real)
        low = ceilings(reach(nlp, pairs))
    except Exception as error:  # A tokenizer or a suggester may work only once it is initialised.
        log.debug(log.traceback_of(error))
        return []
    for kind, share in low.items():
        if share < HOPELESS and section:
            if nlp.lang == "zh":
                remedy = "--nlp.tokenizer.segmenter jieba, after `pip install jieba`"
            else:
                remedy = "--lang, or a --config with another tokenizer"
            raise InputError(
                f"{described(kind, share)} The language is {nlp.lang!r}. Give {remedy}."
            )
    return [described(kind, share) for kind, share in low.items()]
