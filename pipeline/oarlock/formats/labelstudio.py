"""A task of a Label Studio export."""

from collections.abc import Sequence
from typing import Any

from oarlock.formats.record import Problem, Record, Rejected
from oarlock.formats.values import first, folded, label_of, read_spans

_RESULTS = ("annotations", "completions")


def is_task(fields: dict[str, Any]) -> bool:
    return isinstance(fields.get("data"), dict) and any(
        key in fields for key in (*_RESULTS, "predictions")
    )


def read_data(
    task: dict[str, Any], text_key: str, usual_keys: Sequence[str]
) -> tuple[Record, dict[str, Any]]:
    """The record, and the task's other data."""
    data = folded(task["data"])
    strings = [key for key, value in data.items() if isinstance(value, str)]
    likely = [text_key] if text_key else [*usual_keys, *(strings if len(strings) == 1 else ())]
    key = next((key for key in likely if key in strings), None)
    if key is None:
        raise Rejected("bad-record", "its data has no text. Name the field with --text-column")
    others = {name: value for name, value in task["data"].items() if name.strip().lower() != key}
    return Record(text=data[key]), {**others, "id": task["id"]} if "id" in task else others


def read_annotation(task: dict[str, Any], record: Record) -> None:
    done = [one for one in _objects(first(task, _RESULTS)) if not one.get("was_cancelled")]
    if not done:
        raise Rejected("not-accepted", "the task was skipped, or nobody has annotated it")
    chosen = next((one for one in done if one.get("ground_truth")), done[-1])
    if any(_values(one) != _values(chosen) for one in done):
        which = "the ground truth" if chosen.get("ground_truth") else "the last"
        detail = f"the task has {len(done)} annotations that differ, and {which} was used"
        record.problems.append(Problem("several-annotations", detail))
    for value in _values(chosen):
        if "labels" in value:
            record.spans = (record.spans or []) + read_spans([value], record)
        elif isinstance(choices := value.get("choices"), list) and "start" not in value:
            names = filter(None, map(label_of, choices))
            record.cats = {**(record.cats or {}), **dict.fromkeys(names, 1.0)}
            record.only_positive = True


def _objects(value: Any) -> list[dict[str, Any]]:
    return (
        [folded(one) for one in value if isinstance(one, dict)] if isinstance(value, list) else []
    )


def _values(annotation: dict[str, Any]) -> list[dict[str, Any]]:
    """Relations sit in the same list, and have no value."""
    return _objects([result.get("value") for result in _objects(annotation.get("result"))])
