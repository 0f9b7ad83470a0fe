"""`oarlock evaluate`: a model's scores on any data, and the page about them if one is asked for."""

from contextlib import ExitStack

from oarlock import spec
from oarlock.evaluate.slices import slicings_of
from oarlock.evaluate.stage import announce, loading_meanwhile, score, write_metrics
from oarlock.model.loading import ModelSpec
from oarlock.preprocess.convert import Converter
from oarlock.preprocess.stage import temporary_corpus
from oarlock.registry.history import curve_of
from oarlock.report.pages import Report, write_report
from oarlock.results import EvaluateResult
from oarlock.runtime.cluster import Cluster
from oarlock.storage import owned
from oarlock.storage.location import Location


def evaluate(options: spec.Evaluate, model: ModelSpec, cluster: Cluster) -> EvaluateResult:
    """Score a model, and write the files that the options name."""
    metrics = Location.of(options.output) if options.output else None
    page = Location.of(options.report) if options.report else None
    for target in filter(None, (metrics, page)):
        owned.check_replaceable(target)
    converter = Converter(model, no_accel=options.no_accel)
    beside = metrics or page or model.shared_place
    with ExitStack() as stack:
        with loading_meanwhile(model, options.data, cluster):
            corpus = stack.enter_context(temporary_corpus(options.data, converter, cluster, beside))
        by = slicings_of(corpus, options.by)
        evaluation = score(
            model, corpus, cluster, mistakes="sampled" if page else "unwanted", by=by
        )
    announce(evaluation)
    if metrics:
        write_metrics(evaluation.metrics(), metrics)
    if page:
        curve = curve_of(model.locations[0]) if model.locations else None
        title = "/".join(str(model).split("/")[-2:])
        report = Report(title, evaluation, {"test": corpus}, "test", curve, cluster.timeline)
        write_report(report, page)
    found = evaluation.scores, evaluation.intervals(), evaluation.counts()
    return EvaluateResult(*found, corpus.docs, corpus.tokens, evaluation.slice_scores())
