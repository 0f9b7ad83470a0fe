"""A run's last stage: the best model's scores, the gate, and the report."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

from oarlock import log, spec
from oarlock.corpus.manifest import Corpus
from oarlock.errors import GateFailed
from oarlock.evaluate.evaluation import Evaluation, headlines, on_equal_terms
from oarlock.evaluate.speed import speeds_of
from oarlock.evaluate.stage import announce, score, write_metrics
from oarlock.model.loading import ModelSpec
from oarlock.recipe.pseudo_labels import only_pseudo_labels
from oarlock.registry import outcome, tracking
from oarlock.registry.baseline import Baseline
from oarlock.registry.changes import read_inputs, write_inputs
from oarlock.registry.history import curve_of
from oarlock.registry.layout import BASELINE, REPORT
from oarlock.registry.migration import was_assessed_by_first_release
from oarlock.registry.promotion import apply_gate
from oarlock.registry.provenance import stamp_best
from oarlock.registry.state import Assessment, Promotions
from oarlock.registry.texts import cross_validated
from oarlock.report.distillation import TITLES, DistillationSummary
from oarlock.report.pages import Report, write_report
from oarlock.results import RunResult, TuneResult
from oarlock.run.data import Corpora, slicings
from oarlock.run.job import name_of
from oarlock.run.opening import Run
from oarlock.run.training import Trained
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location

RULES = "0.2.0"
"""The release whose scores are still right. Change it to have every folder's model scored again."""
FEW_SCORED = 100
_OPTIONAL_RULES = ("slice_floors", "min_speed", "max_megabytes", "approval")
"""Unless a gate sets these, they are not in its fingerprint, so that a stored verdict holds."""


def evaluate(run: Run, data: Corpora, trained: Trained, flow_run: str | None = None) -> RunResult:
    """Score the best model on test, or else on dev. Then apply the gate, and write the report.

    `flow_run` is the id of the Prefect flow run, for the model's `meta.json`.
    """
    sliced = data.by_role.get("test", data.by_role["dev"])
    if trained.is_on_earlier_split and data.earlier_split:
        data = replace(data, by_role=data.earlier_split)
    fields = {**asdict(trained.result), "output": str(run.folder.layout.root), "data": data.sizes()}
    fields["corrections"] = data.corrections
    if trained.cross_validated:
        data = replace(data, by_role={**data.by_role, "train": trained.cross_validated})
    if not run.job.dry_run:
        _, scored = _scored_on(data, trained)
        if scored is not sliced:
            data = replace(data, slicings=slicings(run, scored))
        fields |= run.retrying(lambda: _assess(run, data, trained, flow_run))
    if search := trained.search:
        return TuneResult(**fields, settings=search.settings, verdict=search.verdict)
    return TuneResult(**fields) if isinstance(run.job, spec.Tune) else RunResult(**fields)


def track(run: Run) -> None:
    """Tell MLflow of all that it has not heard of in the folder's history."""
    if not run.job.dry_run:
        tracking.track(run.folder.layout)


def conclude(run: Run, result: RunResult) -> RunResult:
    """Say how the run has ended and return its result, or raise `GateFailed`."""
    is_rejected = result.gate and not result.gate["passed"]
    if is_rejected and not outcome.decision_stands(run.folder.state, run.folder.entry):
        raise GateFailed(result.message, result)
    if result.message:
        log.info(result.message)
    return result


def _assess(run: Run, data: Corpora, trained: Trained, flow_run: str | None) -> dict[str, Any]:
    """Do what has not been done for this model, data and gate. Return the result's fields."""
    folder, state, layout = run.folder, run.folder.state, run.folder.layout
    if not data.teacher:
        folder.remove_teacher()
    last = state.assessment or Assessment()
    promotions = last.before_decision or state.promotions
    inputs = _fingerprints(run, data, trained, promotions)
    manifests = [corpus.manifest for corpus in data.as_read.values()]
    settings = trained.unscored, _rules(run, promotions)
    if was_assessed_by_first_release(last, folder.training.best, manifests, *settings):
        last = replace(last, gate_inputs=inputs.gate_inputs)
    has_same_inputs = last.report_inputs == inputs.report_inputs
    is_unchanged = has_same_inputs and layout.metrics.exists() and layout.report.exists()
    if is_unchanged:
        log.info(f"Nothing has changed since the last run. Its scores are in {layout.metrics}.")
    elif has_same_inputs or last.gate_inputs == inputs.gate_inputs:
        _report(run, data, trained, *_score(run, data, trained, flow_run), last.gate)
    else:
        state.assessment = Assessment()  # From now on, the reports at the top are a run's.
        folder.commit()
        found, distillation = _score(run, data, trained, flow_run)
        last = _decide(run, data, trained, found)
        _report(run, data, trained, found, distillation, last.gate)
        inputs = _fingerprints(run, data, trained, state.promotions)
    word, verdict = last.unreported or outcome.UNCHANGED, last.gate
    state.assessment = replace(inputs, gate=verdict, before_decision=last.before_decision)
    folder.commit()
    if verdict and not outcome.decision_stands(state, folder.entry):
        _announce_gate(verdict, layout.current)
    return {
        "scores": layout.metrics.read_json(),
        "gate": verdict,
        "unchanged": is_unchanged,
        "outcome": word,
        "message": outcome.message_of(word, state, folder.entry, str(layout.root)),
        "version": folder.entry.version,
        "current": state.current_version,
        "report": str(folder.place_of(folder.training) / REPORT),
    }


def _decide(run: Run, data: Corpora, trained: Trained, found: Evaluation) -> Assessment:
    """Apply any gate. Its verdict, the history and the promotion are stored in one commit."""
    folder, state = run.folder, run.folder.state
    verdict, promotions = _gate(run, data, trained, found)
    folder.stage(promotions)
    word = outcome.settle(state, folder.entry, verdict, promotions != state.promotions)
    gate_inputs = _fingerprints(run, data, trained, promotions).gate_inputs
    state.assessment = Assessment(gate_inputs=gate_inputs, gate=verdict, unreported=word)
    folder.promote(promotions)
    folder.commit()
    return state.assessment


def _fingerprints(run: Run, data: Corpora, trained: Trained, promotions: Promotions) -> Assessment:
    """Return two fingerprints: one of the report's inputs, and one of the gate's."""
    best, unscored, rules = run.folder.training.best, trained.unscored, _rules(run, promotions)
    contents = [corpus.fingerprint for corpus in data.as_read.values()]
    files = [(one.fingerprint, one.manifest["inputs"]) for one in data.as_read.values()]
    search = [trained.search.shown()] if trained.search else []
    teacher = [data.teacher.model.digest] if data.teacher else []
    by = [list(run.job.by)] if run.job.by else []
    if run.job.gate and run.job.gate.slice_floors:
        contents += [str(one.manifest.get("other_columns")) for one in data.as_read.values()]
    return Assessment(
        report_inputs=fingerprint(best, files, unscored, rules, RULES, *search, *teacher, *by),
        gate_inputs=fingerprint(best, contents, unscored, rules),
    )


def _rules(run: Run, promotions: Promotions) -> tuple[dict[str, Any], ...] | None:
    if not run.job.gate:
        return None
    rules, defaults = asdict(run.job.gate), asdict(spec.Gate())
    for name in _OPTIONAL_RULES:
        if rules[name] == defaults[name]:
            del rules[name]
    return rules, promotions.stored()


def _scored_on(data: Corpora, trained: Trained) -> tuple[str, Corpus]:
    """Return the documents that give the run's scores, and what they are called."""
    if "test" in data.by_role:
        return "test", data.by_role["test"]
    if trained.cross_validated:
        return "cross-validated", trained.cross_validated
    return "dev", data.by_role["dev"]


def _model(run: Run, place: Location) -> ModelSpec:
    return ModelSpec.of(place.url, run.source.options, run.source.code)


def _score(
    run: Run, data: Corpora, trained: Trained, flow_run: str | None
) -> tuple[Evaluation, DistillationSummary | None]:
    """Score the best model, and write its scores to the folder, the history and the model."""
    folder, train = run.folder, data.by_role["train"]
    model, (role, test) = _model(run, folder.layout.best), _scored_on(data, trained)
    place, probabilities = folder.place_of(folder.training), None
    scored = partial(score, model, test, run.cluster, _unscored(trained, test), by=data.slicings)
    if test is trained.cross_validated:
        log.info("Each document is scored by a classifier that has not learnt it.")
        found = scored(mistakes="sampled", categories=(probabilities := cross_validated(place)))
    else:
        found = scored(mistakes="sampled", trained_on=train)
    announce(found)
    Baseline(place / BASELINE).store(train, test, probabilities)
    if role == "dev" and test.docs < FEW_SCORED:
        log.warning(f"{log.plural(test.docs, 'dev document')} can tell little. Give a --test set.")
    metrics = found.metrics()
    metrics |= {name: found.about.get(name) for name in ("confidence", "novelty", "megabytes")}
    if trained.unscored:
        metrics["retained"] = _retained(run, data, trained, model)
    if distillation := _beside_teacher(run, data, trained, found):
        metrics["distillation"] = distillation.metrics()
    write_metrics(metrics, folder.layout.metrics)
    entry = folder.entry
    entry.scores, entry.scored_on = headlines(metrics), role
    entry.cats_measure = found.cats_measure
    entry.flow_run = entry.flow_run or flow_run
    stamp_best(folder, name_of(run.job), metrics)
    return found, distillation


def _beside_teacher(
    run: Run, data: Corpora, trained: Trained, student: Evaluation
) -> DistillationSummary | None:
    """Score the teacher, and the recipe on the gold alone, as the student has been scored."""
    if not ((teacher := data.teacher) and data.unlabelled):
        return None
    _, test = _scored_on(data, trained)
    scored = partial(score, corpus=test, cluster=run.cluster, mistakes="sampled")
    evaluations = on_equal_terms(
        scored(teacher.model, unscored=teacher.unscored),
        student,
        scored(_model(run, teacher.gold_only), unscored=_unscored(trained, test)),
    )
    models = dict(zip(TITLES, evaluations, strict=True))
    summary = DistillationSummary(teacher.name, data.unlabelled.docs, models)
    rows = summary.rows()
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    log.info("\n".join("  ".join(map(str.rjust, row, widths)) for row in rows))
    if summary.has_not_helped:
        log.warning(
            "the student scores below the gold alone. Try a better teacher, or unlabelled text "
            "that is more like the labelled data."
        )
    return summary


def _retained(run: Run, data: Corpora, trained: Trained, model: ModelSpec) -> dict[str, Any]:
    """Return how well a fine-tuned model agrees with its base on the labels that the data lacks."""
    role, test = _scored_on(data, trained)
    taught = tuple(data.by_role["train"].manifest["labels"].get("ents", ()))
    corpus = only_pseudo_labels(test, role, trained.unscored, run.source, run.cluster)
    kept = score(model, corpus, run.cluster, taught).scores
    if kept["ents_f"] is not None:
        log.info(f"Agreement with the base on its other labels: F {100 * kept['ents_f']:.2f}")
    return {key: value for key, value in kept.items() if key.startswith("ents_")}


def _gate(
    run: Run, data: Corpora, trained: Trained, found: Evaluation
) -> tuple[dict[str, Any] | None, Promotions]:
    if not run.job.gate:
        return None, run.folder.state.promotions

    _, scored = _scored_on(data, trained)

    def model_at(place: Location) -> ModelSpec:
        model = _model(run, place)
        # An earlier model may have no transformer for --precision to apply to.
        if not model.has_transformer:
            model = replace(model, options=replace(model.options, precision="fp32"))
        return model

    def score_without(place: Location, test: Corpus, skipped: frozenset[int]) -> Evaluation:
        by = data.slicings if place == run.folder.layout.best and test is scored else ()
        return score(model_at(place), test, run.cluster, _unscored(trained, test), skipped, by=by)

    def time(places: list[Location]) -> list[float]:
        return speeds_of(list(map(model_at, places)), scored, run.cluster)

    gate, folder = run.job.gate, run.folder
    verdict, promotions = apply_gate(gate, folder, data.by_role, found, score_without, time)
    return verdict.as_dict(), promotions


def _unscored(trained: Trained, test: Corpus) -> tuple[str, ...]:
    """Return the base model's labels that neither the training data nor these documents have."""
    annotated = test.manifest["labels"].get("ents", ())
    return tuple(label for label in trained.unscored if label not in annotated)


def _report(
    run: Run,
    data: Corpora,
    trained: Trained,
    found: Evaluation,
    distillation: DistillationSummary | None,
    verdict: dict[str, Any] | None,
) -> None:
    folder, layout = run.folder, run.folder.layout
    place = folder.place_of(folder.training)
    # A training that is reused shows the changes that led to it.
    inputs = replace(data.inputs, changes=read_inputs(place).changes or data.inputs.changes)
    write_inputs(place, inputs)
    report = Report(
        title=name_of(run.job),
        evaluation=found,
        corpora=data.as_read,
        scored_on=_scored_on(data, trained)[0],
        learning_curve=curve_of(layout.best),
        timeline=run.cluster.timeline,
        gate=verdict,
        search=trained.search,
        changes=inputs.changes,
        distillation=distillation,
    )
    write_report(report, layout.report)
    folder.file_reports(folder.training)


def _announce_gate(verdict: dict[str, Any], current: Location) -> None:
    lines = ["The gate's checks:"]
    if verdict["passed"] and not verdict.get("waits"):
        lines = [f"The model passed its gate, and is {current}:"]
    for check in verdict["checks"]:
        lines.append(f"  {'ok  ' if check['passed'] else 'FAIL'} {check['text']}")
    log.info("\n".join(lines))
