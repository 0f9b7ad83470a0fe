"""Entity tags in IO, IOB1, IOB2, BILUO, BIOES and BMES, however they are spelt, read into IOB2."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

from oarlock.formats.record import CharSpan, Problem, Record, shown

OUTSIDE = ("O", "0", "o")
NAMELESS = "ENTITY"
"""The label of entities whose tags are only B and I."""
_TAG = re.compile(r"O|[BILUES]-\S.*")
_UNKNOWN = (None, "", "-", "_")
_SPELLINGS = {
    "before": re.compile(r"(?P<place>[BIMLUESbimlues])[-_](?P<label>\S.*)"),
    "after": re.compile(r"(?P<label>\S.*)[-_](?P<place>[BIMLUES])"),
    "alone": re.compile(r"(?P<place>[BIMLUES])(?P<label>)"),
}
"""Where the letter stands that gives a token's place in its entity."""


def is_tag(value: object) -> bool:
    """Say whether the value is a tag in the usual spelling, such as `B-PER` or `O`."""
    return isinstance(value, str) and _TAG.fullmatch(value) is not None


@lru_cache(maxsize=1 << 12)
def respelt(tag: str, spelling: str = "before") -> str:
    """Return a tag in the usual spelling. A value that is no tag is returned as it is."""
    if tag in OUTSIDE:
        return "O"
    if spelling in _SPELLINGS and (match := _SPELLINGS[spelling].fullmatch(tag)):
        place = match["place"].upper().replace("M", "I")
        return f"{place}-{match['label'] or NAMELESS}"
    return tag


def spelling_of(values: Iterable[object]) -> str:
    """Return where the tags have their letter: `before`, `after`, `alone`, or `bare` for nowhere.

    This is decided for a whole file, because `E_MAIL` and `VITAMIN-B` may be plain labels.
    """
    counts = Counter(
        value for value in values if isinstance(value, str) and value not in (*OUTSIDE, *_UNKNOWN)
    )
    for name, pattern in _SPELLINGS.items():
        places = set()
        matching = 0
        for tag, times in counts.items():
            if match := pattern.fullmatch(tag):
                places.add(match["place"].upper())
                matching += times
        telling_places = {"B"} if name == "alone" else {"B", "I"}
        if places & telling_places and matching >= 0.7 * counts.total():
            return name
    return "before" if not counts or any(map(is_tag, counts)) else "bare"


def are_tags(values: Sequence[object], bare: bool = True) -> bool:
    """Say whether a column holds entity tags. With `bare`, mostly O and plain labels will do."""
    known = [value for value in values if isinstance(value, str) and value not in _UNKNOWN]
    spelling = spelling_of(known)
    tags = [respelt(value, spelling) for value in known]
    tagged = sum(map(is_tag, tags))
    outside = tags.count("O")
    if tagged > outside:
        return tagged >= 0.7 * len(tags) and (spelling != "alone" or outside > 0)
    others = {value for value in known if value not in OUTSIDE}
    # A 0 stands for O only beside labels that are not numbers.
    others_are_names = bool(others) and not any(re.match(r"[-+.\d]", value) for value in others)
    return bare and outside * 2 > len(tags) and ("O" in known or others_are_names)


def are_tag_names(labels: Iterable[str]) -> bool:
    """Say whether what should be labels are tags. One `B-CELL` or `E-MAIL` among others is not."""
    names = set(labels)
    spelling = spelling_of(names)
    tags = {respelt(name, spelling) for name in names}
    begun = {tag[2:] for tag in tags if tag.startswith("B-")}
    if spelling == "alone":
        return {"B", "I"} <= names
    goes_on = any(f"{place}-{label}" in tags for label in begun for place in "ILE")
    all_are_tags = all(tag == "O" or tag[:2] in ("B-", "I-", "U-", "S-") for tag in tags)
    return goes_on or (
        all_are_tags and len(tags) > 1 and bool(begun or "O" in names) and spelling != "bare"
    )


def scheme_of(sentences: Iterable[Sequence[str | None]]) -> str:
    """Return the tags' scheme: `io`, `iob1` or `iob2`.

    It is `io` if no tag has a place, and `iob1` if most entities open with I. If the spelling is
    an unusual one, its name follows after a space.
    """
    sentences = list(sentences)
    spelling = spelling_of(tag for tags in sentences for tag in tags)
    if spelling == "bare":
        return "io"
    opened = {"B": 0, "I": 0}
    for tags in sentences:
        before = "O"
        for given in tags:
            tag = respelt(given, spelling) if isinstance(given, str) else "O"
            if tag != "O" and is_tag(tag) and tag[2:] != before[2:]:
                opened["B" if tag[0] in "BUS" else "I"] += 1
            before = tag
    order = "iob1" if opened["I"] > opened["B"] else "iob2"
    return order if spelling == "before" else f"{order} {spelling}"


def to_iob2(tags: Sequence[str | None], scheme: str, problems: list[Problem]) -> list[str | None]:
    """Return a sentence's tags in IOB2, with None where unknown, and add any faults to `problems`.

    An entity starts at its own prefix, or at any tag that continues no entity of its type.
    """
    order, _, spelling = scheme.partition(" ")
    if not spelling:
        spelling = "bare" if order == "io" else "before"
    result: list[str | None] = []
    open_label = None
    for given in tags:
        tag = given if given == "O" or given is None else respelt(given, spelling)
        if tag == "O":
            result.append("O")
            open_label = None
            continue
        if tag is not None and order == "io" and tag not in _UNKNOWN and not is_tag(tag):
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
        if prefix in "ILE" and not continues and order == "iob2":
            detail = f"{shown(given)} continues no entity, so it starts one"
            problems.append(Problem("tag-starts-entity", detail))
        result.append(f"{'I' if continues else 'B'}-{label}")
        open_label = label if prefix in "BI" else None
    return result


def join_tagged_spans(record: Record, spelling: str) -> None:
    """Replace a record's span for each token, labelled B-X, I-X or O, by one for each entity."""
    text = record.text or " ".join(record.row.get("words", ()))
    joined: list[CharSpan] = []
    is_open = False
    for span in sorted(record.spans or (), key=lambda span: span[:2]):
        if (tag := respelt(span.label, spelling)) == "O":
            is_open = False
            continue
        prefix, label = (tag[0], tag[2:]) if is_tag(tag) else ("U", tag)
        is_next = is_open and not text[joined[-1].end : span.start].strip()
        if is_next and prefix in "ILE" and label == joined[-1].label:
            joined[-1] = joined[-1]._replace(end=span.end, quote=None)
        else:
            joined.append(span._replace(label=label))
        is_open = prefix in "BI"
    record.spans = joined
