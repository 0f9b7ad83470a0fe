"""Which model is current: putting a new one through the gate, and `oarlock rollback`."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from oarlock import log, spec
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.passages import find_repeated, find_seen
from oarlock.errors import InputError
from oarlock.evaluate.evaluation import Evaluation
from oarlock.preprocess.splits import find_copies
from oarlock.registry.folder import OutputFolder
from oarlock.registry.gate import (
    Check,
    Verdict,
    decide,
    enough_documents,
    holds_on_earlier_set,
    mostly_leaked,
    summary,
)
from oarlock.registry.history import history
from oarlock.registry.layout import CODE, FolderLayout
from oarlock.registry.migration import require_state
from oarlock.registry.state import PromotedModel, Promotions
from oarlock.registry.texts import gate_set_of, seen_by, store_for_the_gate
from oarlock.results import HistoryResult
from oarlock.storage.location import Location, copy_folder, unique_name

Score = Callable[[Location, Corpus, frozenset[int]], Evaluation]
"""Scores a model on a corpus, without the documents at some positions."""


def apply_gate(
    gate: spec.Gate,
    folder: OutputFolder,
    corpora: Mapping[str, Corpus],
    whole: Evaluation,
    score: Score,
) -> tuple[Verdict, Promotions]:
    """Judge the best model, whose scores on all of the test set are `whole`.

    Returns the verdict, and the promotions that follow from it. They are not committed yet.
    """
    promotions, digest = folder.state.promotions, folder.training.best["digest"]
    if folder.state.was("rolled back", digest):
        return Verdict([Check(False, "This model has been rolled back.")]), promotions
    is_current = promotions.current is not None and promotions.current.digest == digest
    verdict = _judged(
        gate, folder, corpora, whole, score, {} if is_current else _rivals(promotions)
    )
    if verdict.passed and is_current:
        checks = [*verdict.checks[:-1], Check(True, "It is the current model already.")]
        return replace(verdict, checks=checks), promotions
    if verdict.passed:
        return verdict, _promoted(folder, corpora, verdict.is_new_reference)
    return verdict, promotions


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


def _promoted(
    folder: OutputFolder, corpora: Mapping[str, Corpus], is_reference: bool
) -> Promotions:
    """Give the best model a copy of its own, which outlives its training. Return the new roles."""
    layout, before, test = folder.layout, folder.state.promotions, corpora["test"]
    model = PromotedModel(unique_name(), folder.training.best["digest"])
    place = layout.promotion(model.name)
    with log.phase("Promoting the model", sum(layout.best.files().values()), "bytes") as shown:
        copy_folder(layout.best, layout.promoted_model(model.name), shown.reach, durable=True)
    store_for_the_gate(place, corpora["train"], test, layout.is_held_out_for_gate(test.root))
    if (code := folder.place_of(folder.training) / CODE).exists():
        (place / CODE).write(code.read())
    reference = model if is_reference else before.reference
    return Promotions(current=model, previous=before.current, reference=reference)


def rollback(options: spec.Rollback) -> HistoryResult:
    """Make the previous model the current one again, and return the folder's history."""
    layout = FolderLayout(Location.of(options.folder))
    require_state(layout)
    with OutputFolder.open(layout) as folder:
        state, before = folder.state, folder.state.promotions
        current, previous = before.current, before.previous
        if current is None or previous is None:
            raise InputError(
                f"{layout.root} has no previous model to go back to. It gets one when a job with "
                "a gate has promoted two."
            )
        if state.was("rolled back", previous.digest) and folder.has_finished_promotion:
            log.info("An earlier rollback was cut off, and is now finished.")
            return history(options)
        if state.was("rolled back", previous.digest):
            raise InputError(
                f"{layout.root} has been rolled back already, and keeps no older model. The one "
                f"that was taken back is {layout.previous}."
            )
        reference = previous if before.reference == current else before.reference
        after = Promotions(current=previous, previous=current, reference=reference)
        folder.stage(after)
        taken_back = state.entries_with(current.digest)
        for entry in taken_back:
            entry.verdict = "rolled back"
        assert state.assessment
        state.assessment = replace(state.assessment, before_rollback=before)
        folder.promote(after)
        restored = state.entries_with(previous.digest)[-1]
        log.info(
            f"{layout.current} is version {restored.version} again. "
            f"Version {taken_back[-1].version} is rolled back, and no run will promote it."
        )
    return history(options)
