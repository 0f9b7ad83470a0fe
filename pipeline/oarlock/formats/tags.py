"""Entity tags in IO, IOB1, IOB2, BILUO and BIOES, read into IOB2."""

import re
from collections.abc import Iterable, Sequence

from oarlock.formats.record import Problem, shown

_TAG = re.compile(r"O|[BILUES]-\S.*")
_UNKNOWN = (None, "", "-", "_")


def is_tag(value: object) -> bool:
    return isinstance(value, str) and _TAG.fullmatch(value) is not None


def scheme_of(sentences: Iterable[Sequence[str | None]]) -> str:
    """`iob2` if most entities open with their own prefix, `io` if none has any, else `iob1`."""
    opened = {"B": 0, "I": 0, "bare": 0}
    for tags in sentences:
        before = "O"
        for tag in tags:
            if not isinstance(tag, str) or tag in _UNKNOWN:
                tag = "O"
            elif not is_tag(tag):
                opened["bare"] += 1
            elif tag != "O" and tag[2:] != before[2:]:
                opened["B" if tag[0] in "BUS" else "I"] += 1
            before = tag
    if opened["bare"] and not opened["B"] + opened["I"]:
        return "io"
    return "iob1" if opened["I"] > opened["B"] else "iob2"


def to_iob2(tags: Sequence[str | None], scheme: str, problems: list[Problem]) -> list[str | None]:
    """An entity starts at its own prefix, or at any tag that continues no entity of its type."""
    result: list[str | None] = []
    open_label = None
    for tag in tags:
        if tag == "O":
            result.append("O")
            open_label = None
            continue
        if tag is not None and scheme == "io" and tag not in _UNKNOWN and not is_tag(tag):
            tag = f"I-{tag}"
        if tag is None or not is_tag(tag):
            if tag not in _UNKNOWN:
                detail = f"{shown(tag)} is not an entity tag, so its token is left unannotated"
                problems.append(Problem("bad-tag", detail))
            result.append(None)
            open_label = None
            continue
        prefix, label = tag[0], tag[2:]
        continues = prefix in "ILE" and label == open_label
        if prefix in "ILE" and not continues and scheme == "iob2":
            detail = f"{shown(tag)} continues no entity, so it starts one"
            problems.append(Problem("tag-starts-entity", detail))
        result.append(f"{'I' if continues else 'B'}-{label}")
        open_label = label if prefix in "BI" else None
    return result
