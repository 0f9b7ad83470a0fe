"""What can be known to be wrong with the data before the first step."""

from collections.abc import Mapping

import numpy

from oarlock.corpus.manifest import Corpus
from oarlock.errors import InputError
from oarlock.model.recipe import NEEDS, Recipe, is_annotated, label_kind


def check_data(recipe: Recipe, corpora: Mapping[str, Corpus]) -> list[str]:
    """Raise if training cannot work. Returns warnings."""
    nlp, train, dev = recipe.nlp, corpora.get("train"), corpora.get("dev")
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


def overlaps(corpora: Mapping[str, Corpus]) -> list[str]:
    """Texts of dev and test that are in the training data too."""
    if "train" not in corpora:
        return []
    seen, warnings = corpora["train"].text_hashes(), []
    for role, corpus in corpora.items():
        if role != "train" and (count := int(numpy.isin(corpus.text_hashes(), seen).sum())):
            warnings.append(
                f"{count:,} of {corpus.docs:,} {role} documents are also in the training data, "
                "which flatters the scores."
            )
    return warnings
