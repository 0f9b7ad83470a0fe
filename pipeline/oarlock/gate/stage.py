"""Puts a run's best model through the gate, and promotes it if it passes."""

from collections.abc import Callable
from typing import Any

import numpy

from oarlock import progress
from oarlock.corpus.manifest import Corpus
from oarlock.errors import InputError
from oarlock.evaluate.evaluation import Evaluation
from oarlock.gate.rules import Check, Rules, Verdict, decide, enough_documents
from oarlock.storage.folders import copy_folder
from oarlock.storage.location import Location, unique_name
from oarlock.train.folder import RunFolder

TRAINED_ON = "trained-on.npy"

Scorer = Callable[[Location, frozenset[int]], Evaluation]
"""Scores a model on the test corpus, without the documents at some positions."""


def run_gate(
    rules: Rules, folder: RunFolder, train: Corpus, test: Corpus, whole: Evaluation, score: Scorer
) -> Verdict:
    """`whole` is `model-best` on all of `test`."""
    best, promoted = folder.trainings[-1].state.best, folder.promoted
    assert best
    is_current = promoted.get("current", {}).get("digest") == best["digest"]
    rivals = (
        {}
        if is_current
        else {r: promoted[r]["name"] for r in ("current", "reference") if r in promoted}
    )
    if rivals and rivals["reference"] == rivals["current"]:
        del rivals["reference"]
    own = numpy.unique(train.text_hashes())
    seen = [own, *(_trained_on(folder.promoted_place(name)) for name in rivals.values())]
    known = numpy.isin(test.text_hashes(), numpy.concatenate(seen))
    skipped = frozenset(numpy.flatnonzero(known).tolist())
    docs = test.docs - len(skipped)
    if not (enough := enough_documents(rules, docs)).passed:
        verdict = Verdict([enough])
    else:
        new = score(folder.root / "model-best", skipped) if skipped else whole
        others = {
            role: score(folder.promoted_place(name) / "model", skipped).estimates
            for role, name in rivals.items()
        }
        verdict = decide(rules, docs, new.estimates, others.get("current"), others.get("reference"))
        if is_current and verdict.passed:
            verdict = Verdict(
                [*verdict.checks[:-1], Check(True, "It is the current model already.")]
            )
    if verdict.passed and not is_current:
        _promote(folder, best, own, verdict.is_new_reference)
    return verdict


def _trained_on(place: Location) -> numpy.ndarray:
    try:
        with (place / TRAINED_ON).open() as stream:
            return numpy.load(stream, allow_pickle=False)
    except (FileNotFoundError, ValueError, EOFError):
        raise InputError(
            f"{place / TRAINED_ON} is missing or damaged, so the gate cannot compare fairly. "
            "Restore it, or choose another output."
        ) from None


def _promote(
    folder: RunFolder, best: dict[str, Any], trained_on: numpy.ndarray, is_reference: bool
) -> None:
    """The model gets a copy of its own, which outlives its training's folder."""
    entry = {"name": unique_name(), "digest": best["digest"]}
    place, source = folder.promoted_place(entry["name"]), folder.root / "model-best"
    with progress.phase("Promoting the model", sum(source.files().values()), "bytes") as shown:
        copy_folder(source, place / "model", shown.reach, durable=True)
        with (place / TRAINED_ON).writing() as stream:
            numpy.save(stream, trained_on)
    before = folder.promoted
    previous = {"previous": before["current"]} if "current" in before else {}
    folder.promote(
        {**previous, "current": entry, "reference": entry if is_reference else before["reference"]}
    )
