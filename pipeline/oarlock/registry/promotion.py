"""Putting a new model through the gate, and giving it the copy that a promoted model has."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from oarlock import log, spec
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.passages import find_repeated, find_seen
from oarlock.evaluate.evaluation import Evaluation
from oarlock.preprocess.splits import find_copies
from oarlock.registry.baseline import Baseline
from oarlock.registry.folder import OutputFolder
from oarlock.registry.gate import (
    Check,
    Verdict,
    decide,
    enough_documents,
    fast_enough,
    holds_on_earlier_set,
    mostly_leaked,
    summary,
)
from oarlock.registry.history import code_beside
from oarlock.registry.layout import BASELINE, CODE, MODULES, FolderLayout
from oarlock.registry.state import PromotedModel, Promotions, Training
from oarlock.registry.texts import copy_for_the_gate, gate_set_of, seen_by, store_for_the_gate
from oarlock.storage.location import Location, copy_folder, unique_name

Score = Callable[[Location, Corpus, frozenset[int]], Evaluation]
"""Scores a model on a corpus, without the documents at some positions."""
Time = Callable[[list[Location]], list[float]]
"""Gives the words a second of some models."""


def apply_gate(
    gate: spec.Gate,
    folder: OutputFolder,
    corpora: Mapping[str, Corpus],
    whole: Evaluation,
    score: Score,
    time: Time,
) -> tuple[Verdict, Promotions]:
    """Judge the best model, whose scores on all of the test set are `whole`.

    Returns the verdict, and the promotions that follow from it. They are not committed yet.
    """
    promotions, digest = folder.state.promotions, folder.training.best["digest"]
    if folder.state.was("rolled back", digest):
        return Verdict([Check(False, "This model has been rolled back.")]), promotions
    is_current = promotions.current is not None and promotions.current.digest == digest
    rivals = {} if is_current else _rivals(promotions)
    verdict = _judged(gate, folder, corpora, whole, score, time, rivals)
    if verdict.passed and is_current:
        checks = [*verdict.checks[:-1], Check(True, "It is the current model already.")]
        return replace(verdict, checks=checks), promotions
    # Any model that has been judged may be promoted later, when the data has changed.
    test = corpora.get("test", corpora["dev"])
    is_held_out = folder.layout.is_held_out_for_gate(test.root)
    store_for_the_gate(folder.place_of(folder.training), corpora["train"], test, is_held_out)
    folder.entry.is_new_reference = verdict.is_new_reference
    if not verdict.passed:
        return verdict, promotions
    if gate.approval == "manual":
        return replace(verdict, waits=True), promotions
    model = promoted_copy(folder, folder.training)
    reference = model if verdict.is_new_reference else promotions.reference
    return verdict, Promotions(current=model, previous=promotions.current, reference=reference)


def _rivals(promotions: Promotions) -> dict[str, PromotedModel]:
    rivals = {"current": promotions.current} if promotions.current else {}
    if promotions.reference and promotions.reference != promotions.current:
        rivals["reference"] = promotions.reference
    return rivals


def _judged(
    gate: spec.Gate,
    folder: OutputFolder,
    corpora: Mapping[str, Corpus],
    whole: Evaluation,
    score: Score,
    time: Time,
    rivals: dict[str, PromotedModel],
) -> Verdict:
    # Only a model of 0.1.0 that has been promoted already can be without a test set here.
    layout, test = folder.layout, corpora.get("test", corpora["dev"])
    known = [seen_by(layout.promotion(model.name), test) for model in rivals.values()]
    seen_before = set[int]().union(*known)
    skipped = frozenset(seen_before | _seen_by_new(test, corpora))
    if not (enough := enough_documents(gate, test.docs - len(skipped))).passed:
        return Verdict([enough], summary=summary(gate, whole))
    leak = mostly_leaked(len(skipped - seen_before), test.docs - len(seen_before))
    if leak and rivals:
        return Verdict([leak], summary=summary(gate, whole))
    new = score(layout.best, test, skipped) if skipped else whole
    others = {
        role: score(layout.promoted_model(model.name), test, skipped)
        for role, model in rivals.items()
    }
    further = _on_earlier_set(gate, layout, corpora, score, rivals["current"]) if rivals else []
    if rivals and gate.min_speed:
        speeds = time([layout.best, layout.promoted_model(rivals["current"].name)])
        further.append(fast_enough(gate.min_speed, *speeds))
    return decide(gate, new, further, **others)


def _seen_by_new(test: Corpus, corpora: Mapping[str, Corpus]) -> set[int]:
    """Return the positions of the documents that have nearly taught, or chosen, the new model."""
    near = find_seen(test, corpora["train"])
    copies = find_copies(test, [corpora[role] for role in ("train", "dev")])
    in_dev = find_repeated(test, corpora["dev"])
    return {*near.tolist(), *copies.tolist(), *in_dev.tolist()}


def _on_earlier_set(
    gate: spec.Gate,
    layout: FolderLayout,
    corpora: Mapping[str, Corpus],
    score: Score,
    current: PromotedModel,
) -> list[Check]:
    """Compare the models on the set that was held out for the current one, if that has changed."""
    place, test = layout.promotion(current.name), corpora["test"]
    earlier = gate_set_of(place) if layout.is_held_out_for_gate(test.root) else None
    if earlier is None or earlier.fingerprint == test.fingerprint:
        return []
    skipped = frozenset(seen_by(place, earlier) | _seen_by_new(earlier, corpora))
    if len(skipped) == earlier.docs:
        text = "Too little evidence: all that was held out for the current model is now trained on."
        return [Check(False, f"{text} Give a test set.")]
    models = layout.best, layout.promoted_model(current.name)
    return [holds_on_earlier_set(gate, *(score(model, earlier, skipped) for model in models))]


def promoted_copy(folder: OutputFolder, training: Training) -> PromotedModel:
    """Give a training's best model a copy of its own, which outlives the training."""
    layout, source = folder.layout, folder.place_of(training)
    model = PromotedModel(unique_name(), training.best["digest"])
    best, place = source / training.best["name"], layout.promotion(model.name)
    with log.phase("Promoting the model", sum(best.files().values()), "bytes") as shown:
        copy_folder(best, layout.promoted_model(model.name), shown.reach, durable=True)
    copy_for_the_gate(source, place)
    if Baseline(source / BASELINE).exists:
        copy_folder(source / BASELINE, place / BASELINE, durable=True)
    code_beside(best).store(place / CODE, place / MODULES)
    return model
