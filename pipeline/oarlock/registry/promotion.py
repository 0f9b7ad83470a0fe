"""Which model is current: putting a new one through the gate, and `oarlock rollback`."""

from collections.abc import Callable
from dataclasses import replace

import numpy

from oarlock import log, spec
from oarlock.corpus.manifest import Corpus
from oarlock.errors import InputError
from oarlock.evaluate.evaluation import Evaluation
from oarlock.registry.folder import OutputFolder
from oarlock.registry.gate import Check, Verdict, decide, enough_documents, label_gains, summary
from oarlock.registry.history import history
from oarlock.registry.layout import CODE, FolderLayout
from oarlock.registry.migration import require_state
from oarlock.registry.state import PromotedModel, Promotions
from oarlock.registry.texts import store_trained_on, trained_on
from oarlock.results import HistoryResult
from oarlock.storage.location import Location, copy_folder, unique_name

ScoreWithout = Callable[[Location, frozenset[int]], Evaluation]
"""Scores a model on the test corpus, without the documents at some positions."""


def apply_gate(
    gate: spec.Gate,
    folder: OutputFolder,
    train: Corpus,
    test: Corpus,
    whole: Evaluation,
    score: ScoreWithout,
) -> Verdict:
    """Judge the best model, whose scores on all of `test` are `whole`. Promote it if it passes."""
    layout, promotions = folder.layout, folder.state.promotions
    digest = folder.training.best["digest"]
    if folder.state.was("rolled back", digest):
        return Verdict([Check(False, "This model has been rolled back.")])
    is_current = promotions.current is not None and promotions.current.digest == digest
    rivals = {} if is_current else _rivals(promotions)
    seen = [train.text_hashes()]
    seen += [trained_on(layout.promotion(model.name)) for model in rivals.values()]
    is_seen = numpy.isin(test.text_hashes(), numpy.concatenate(seen))
    skipped = frozenset(numpy.flatnonzero(is_seen).tolist())
    docs = test.docs - len(skipped)
    weights = {gate.score: 1.0} if gate.score else whole.weights
    if not (enough := enough_documents(gate, docs)).passed:
        return Verdict([enough], summary=summary(weights, whole.estimates, None, False))

    new = (score(layout.best, skipped) if skipped else whole).estimates
    others = {
        role: score(layout.promoted_model(model.name), skipped).estimates
        for role, model in rivals.items()
    }
    verdict = decide(gate, docs, weights, new, **others)
    if verdict.passed and is_current:
        verdict = Verdict([*verdict.checks[:-1], Check(True, "It is the current model already.")])
    elif verdict.passed:
        _promote(folder, train, verdict.is_new_reference)
    current = others.get("current")
    return replace(
        verdict,
        summary=summary(weights, new, current, verdict.passed),
        labels=label_gains(new, current) if current else [],
    )


def _rivals(promotions: Promotions) -> dict[str, PromotedModel]:
    rivals = {"current": promotions.current} if promotions.current else {}
    if promotions.reference and promotions.reference != promotions.current:
        rivals["reference"] = promotions.reference
    return rivals


def _promote(folder: OutputFolder, train: Corpus, is_reference: bool) -> None:
    """Give the best model a copy of its own, which outlives its training, and make it current."""
    layout, before = folder.layout, folder.state.promotions
    model = PromotedModel(unique_name(), folder.training.best["digest"])
    place = layout.promotion(model.name)
    with log.phase("Promoting the model", sum(layout.best.files().values()), "bytes") as shown:
        copy_folder(layout.best, layout.promoted_model(model.name), shown.reach, durable=True)
        store_trained_on(place, train)
    if (code := folder.place_of(folder.training) / CODE).exists():
        (place / CODE).write(code.read())
    reference = model if is_reference else before.reference
    folder.promote(Promotions(current=model, previous=before.current, reference=reference))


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
        if state.was("rolled back", previous.digest):
            raise InputError(
                f"{layout.root} has been rolled back already, and keeps no older model. The one "
                f"that was taken back is {layout.previous}."
            )
        taken_back = state.entries_with(current.digest)
        for entry in taken_back:
            entry.verdict = "rolled back"
        assert state.assessment
        state.assessment = replace(state.assessment, before_rollback=before)
        reference = previous if before.reference == current else before.reference
        folder.promote(Promotions(current=previous, previous=current, reference=reference))
        restored = state.entries_with(previous.digest)[-1]
        log.info(
            f"{layout.current} is version {restored.version} again. "
            f"Version {taken_back[-1].version} is rolled back, and no run will promote it."
        )
    return history(options)
