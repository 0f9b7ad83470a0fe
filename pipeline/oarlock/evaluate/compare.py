"""Scores two models, and says how they differ."""

import math

import numpy

from oarlock import log, spec
from oarlock.corpus.manifest import Corpus
from oarlock.errors import InputError
from oarlock.evaluate.counts import NOTHING, Estimate
from oarlock.evaluate.evaluation import MACRO_AUC, Evaluation, on_equal_terms
from oarlock.evaluate.mistakes import Mistake, shortened
from oarlock.evaluate.slices import slicings_of
from oarlock.evaluate.speed import speeds_of
from oarlock.evaluate.stage import explain, score
from oarlock.model.loading import ModelSpec
from oarlock.preprocess.convert import Converter
from oarlock.preprocess.stage import temporary_corpus
from oarlock.results import CompareResult, Difference, SliceDifference, WorseDocument, name_of_score
from oarlock.runtime.cluster import Cluster


def compare(options: spec.Compare, cluster: Cluster) -> CompareResult:
    """Score two models on the same data and log how they differ, as `oarlock compare` does."""
    a, b = (ModelSpec.of(model, options) for model in (options.model_a, options.model_b))
    converter = Converter(a, no_accel=options.no_accel)
    with temporary_corpus(options.data, converter, cluster, a.shared_place) as corpus:
        by = slicings_of(corpus, options.by)
        first, second = on_equal_terms(
            *(score(model, corpus, cluster, mistakes="by document", by=by) for model in (a, b))
        )
        if not (scores := _differences(first, second)):
            raise InputError("The data annotates nothing that both models predict.")
        assert first.mistake_counts is not None and second.mistake_counts is not None
        added = second.mistake_counts - first.mistake_counts
        most_added = numpy.argsort(-added, kind="stable")[: options.show]
        worst = [int(at) for at in most_added if added[at] > 0]
        before, after = (explain(model, corpus, cluster, worst) for model in (a, b))
        documents = [_document(corpus, at, before[at], after[at]) for at in worst]
        speeds = speeds_of([a, b], corpus, cluster)
    labels = {}
    for table, labels_a in first.tables.items():
        if labels_b := second.tables.get(table):
            labels[table] = {
                label: _difference(labels_a.get(label, NOTHING), labels_b.get(label, NOTHING))
                for label in sorted({*labels_a, *labels_b})
            }
    better, worse = int((added < 0).sum()), int((added > 0).sum())
    measure = first.cats_measure if "cats_score" in scores else None
    result = CompareResult(
        *(corpus.docs, scores, labels, better, worse, documents, measure),
        slices={name: _slices(own, second.slices[name]) for name, own in first.slices.items()},
        speed=dict(zip("ab", speeds, strict=True)),
        megabytes={"a": first.about["megabytes"], "b": second.about["megabytes"]},
    )
    for line in _lines(result):
        log.info(line)
    return result


def _differences(a: Evaluation, b: Evaluation) -> dict[str, Difference]:
    """Return the difference in each headline score that both models have."""
    names = [*a.headlines, *b.headlines]
    if a.cats_measure == MACRO_AUC:  # It ranks the documents, and ignores the threshold.
        names.append("cats_macro_f")
    shared = (name for name in names if name in a.estimates and name in b.estimates)
    return {name: _difference(a.estimates[name], b.estimates[name]) for name in shared}


def _slices(a: dict[str, Evaluation], b: dict[str, Evaluation]) -> dict[str, SliceDifference]:
    """Return the differences in each slice. That in which B loses most comes first."""

    def gain(item: tuple[str, SliceDifference]) -> float:
        return next((one.difference for one in item[1].scores.values()), math.inf)

    found = {
        value: SliceDifference(one.docs, _differences(one, b[value])) for value, one in a.items()
    }
    for one in found.values():
        one.scores.pop("token_f", None)
    return dict(sorted(found.items(), key=gain))


def _difference(a: Estimate, b: Estimate) -> Difference:
    return Difference(a.value, b.value, b.value - a.value, (b - a).interval)


def _document(
    corpus: Corpus, position: int, before: list[Mistake], after: list[Mistake]
) -> WorseDocument:
    (row,) = corpus.rows(["file", "line", "text"], position, position + 1)
    new = [_described(mistake) for mistake in after if mistake not in before]
    return WorseDocument(
        row["file"], row["line"], shortened(row["text"], 300), len(before), len(after), new
    )


def _described(mistake: Mistake) -> str:
    labels = " as ".join(dict.fromkeys(filter(None, (mistake.gold, mistake.predicted))))
    return f"{mistake.kind}: {labels}" + (f" {mistake.text!r}" if mistake.text else "")


def _lines(result: CompareResult) -> list[str]:
    rows = {name_of_score(name, result.cats_measure): row for name, row in result.scores.items()}
    for table, labels in result.labels.items():
        ranked = sorted(labels.items(), key=lambda item: item[1].difference)
        rows.update({f"  {table.split('_')[0]}: {label}": row for label, row in ranked})
    for column, slices in result.slices.items():
        for value, one in slices.items():
            named = f"  {column}={shortened(value, 40)} ({one.documents:,})"
            rows.update({f"{named}: {name}": row for name, row in one.scores.items()})
    width = max(map(len, rows))
    lines = [f"{'':{width}}       A       B   B - A   95% interval"]
    for name, row in rows.items():
        low, high = (100 * end for end in row.interval)
        if low > 0:
            verdict = "  better"
        elif high < 0:
            verdict = "  worse"
        else:
            verdict = ""
        lines.append(
            f"{name:{width}} {100 * row.a:7.2f} {100 * row.b:7.2f} {100 * row.difference:+7.2f}   "
            f"{low:+.2f} to {high:+.2f}{verdict}"
        )
    speed, size = result.speed, result.megabytes
    lines.append(
        f"In plain spaCy on one worker, A does {speed['a']:,.0f} words a second and B "
        f"{speed['b']:,.0f}, or {speed['b'] / speed['a']:.2f} times as many. A takes "
        f"{size['a']:,.1f} MB and B {size['b']:,.1f}."
    )
    lines.append(
        f"Of {log.plural(result.docs, 'document')}, B makes fewer mistakes in "
        f"{result.better_docs:,} and more in {result.worse_docs:,}."
    )
    lines.append(
        "The intervals are of these two models, not of their recipes: another seed can move a "
        "score by more. `oarlock tune --seeds 3` compares recipes."
    )
    for document in result.worst:
        lines.append(
            f"{document.file}, line {document.line} ({log.plural(document.mistakes_a, 'mistake')}, "
            f"now {document.mistakes_b}): {document.text!r}"
        )
        lines += [f"    {mistake}" for mistake in document.new_mistakes[:5]]
    return lines
