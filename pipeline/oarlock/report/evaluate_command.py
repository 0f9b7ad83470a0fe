"""`oarlock evaluate`: a model's scores on any data, and the page about them if one is asked for."""

from contextlib import ExitStack

from oarlock import spec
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


def evaluate(options: spec.Evaluate, cluster: Cluster) -> EvaluateResult:
    """Score a model, and write the files that the options name."""
    model = ModelSpec.of(options.model, options)
    metrics, page = (Location.of(p) if p else None for p in (options.output, options.report))
    for target in filter(None, (metrics, page)):
        owned.check_replaceable(target)
    converter = Converter(model, no_accel=options.no_accel)
    beside = metrics or page or model.shared_place
    with ExitStack() as stack:
        with loading_meanwhile(model, options.data, cluster):
            corpus = stack.enter_context(temporary_corpus(options.data, converter, cluster, beside))
        found = score(model, corpus, cluster, mistakes="sampled" if page else "unwanted")
    announce(found)
    if metrics:
        write_metrics(found.metrics(), metrics)
    if page:
        curve = curve_of(model.locations[0]) if model.locations else None
        title = "/".join(str(model).split("/")[-2:])
        write_report(Report(title, found, {"test": corpus}, "test", curve, cluster.timeline), page)
    return EvaluateResult(
        found.scores, found.intervals(), found.counts(), corpus.docs, corpus.tokens
    )
