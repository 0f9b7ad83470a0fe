"""The report's tables, cut to a size that can be read and sent."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from oarlock.evaluate.evaluation import Evaluation
from oarlock.evaluate.mistakes import BOUNDARY, Mistakes

MOST_ROWS = 300
MOST_IN_MATRIX = 18
_NAMES = {
    "ents_f": "Entities, F",
    "ents_p": "Entities, precision",
    "ents_r": "Entities, recall",
    "cats_score": "Categories",
    "tag_acc": "Tags",
    "pos_acc": "Parts of speech",
    "morph_acc": "Morphology",
    "lemma_acc": "Lemmas",
    "dep_uas": "Heads (UAS)",
    "dep_las": "Dependencies (LAS)",
    "sents_f": "Sentences, F",
    "spans_sc_f": "Spans, F",
    "token_f": "Tokens, F",
    "nel_score": "Entity links",
    "ents": "Entities",
    "cats": "Categories",
    "spans.sc": "Spans",
    "ents_per_type": "Entities",
    "cats_f_per_type": "Categories",
    "dep_las_per_type": "Dependencies",
    "morph_per_feat": "Morphological features",
    "spans_sc_per_type": "Spans",
}


def name_of(key: str) -> str:
    """Return the report's name for a score or a task, which is its key if it has no other."""
    return _NAMES.get(key, key)


def label_tables(evaluation: Evaluation) -> list[dict[str, Any]]:
    """Return a table of scores by label for each task, with the commonest labels first."""
    tables = []
    for table, labels in evaluation.tables.items():
        rows = []
        for label, estimate in labels.items():
            tp, _, fn = estimate.counts or (0, 0, 0)
            measures = evaluation.scores[table][label]
            rows.append(
                {**measures, "label": label, "gold": tp + fn, "interval": estimate.interval}
            )
        rows.sort(key=lambda row: -row["gold"])
        tables.append(
            {"name": name_of(table), "rows": rows[:MOST_ROWS], "more": len(rows) - MOST_ROWS}
        )
    return tables


@dataclass(frozen=True)
class Matrix:
    """One task's confusion matrix, whose rows are gold labels and whose columns are predictions."""

    task: str
    columns: list[str]
    rows: list[tuple[str, list[tuple[int, float, bool]]]]
    """Each gold label's cells: the count, its part of the row, and whether that is right."""
    pooled: int
    """The number of labels that stand together as "(other)"."""


def matrices(mistakes: Mistakes) -> list[Matrix]:
    """Return a confusion matrix for each task."""
    tasks: dict[str, Counter[tuple[str, str]]] = {}
    for (task, gold, predicted), count in sorted(mistakes.confusion.items()):
        tasks.setdefault(task, Counter())[gold, predicted] = count
    return [_matrix(task, counts) for task, counts in tasks.items()]


def _matrix(task: str, counts: Counter[tuple[str, str]]) -> Matrix:
    """Return one task's matrix. Of too many labels, those that are confused most are shown."""
    trouble: Counter[str] = Counter()
    for (gold, predicted), count in counts.items():
        # A label that is never confused is still entered, with 0.
        wrong = count if gold != predicted else 0
        for label in {gold, predicted} - {"", BOUNDARY}:
            trouble[label] += wrong
    ranked = sorted(trouble, key=lambda label: (-trouble[label], label))
    shown = sorted(ranked[:MOST_IN_MATRIX])
    names = [*shown, "(other)", "(other, wrong)", "(boundary)", "(none)"]
    other, other_wrong, boundary, none = range(len(shown), len(names))
    place = {label: index for index, label in enumerate(shown)}
    place[BOUNDARY] = boundary
    place[""] = none
    cells: Counter[tuple[int, int]] = Counter()
    for (gold, predicted), count in counts.items():
        row, column = place.get(gold, other), place.get(predicted, other)
        if row == column == other and gold != predicted:
            column = other_wrong
        cells[row, column] += count
    columns = sorted({*range(len(shown)), *(column for _, column in cells)})
    rows = []
    for row in sorted({row for row, _ in cells}):
        whole = sum(cells[row, column] for column in columns)
        line = [
            (cells[row, column], cells[row, column] / whole, row == column) for column in columns
        ]
        rows.append((names[row], line))
    return Matrix(task, [names[column] for column in columns], rows, len(ranked) - len(shown))
