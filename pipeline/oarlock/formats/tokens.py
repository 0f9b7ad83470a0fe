"""Tokens that a JSON object or a table's row brings along, and what is annotated on them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from oarlock.corpus.schema import token_starts
from oarlock.formats.record import CharSpan, Problem, Record, Rejected, shown
from oarlock.formats.tags import are_tags, to_iob2
from oarlock.formats.trees import clean
from oarlock.formats.values import EVERYWHERE, label_of, whole

WORD_KEYS = ("tokens", "words")
LONGEST_WORD = 12
"""Most tokens have no more characters than this. Most texts do, even without spaces."""
TAG_KEYS = ("ner_tags", "ner", "tags", "labels", "entities", "tag", "label")
# Keys of a token in `Doc.to_json`, and of a list in `Example.from_dict`, which are our columns too.
_ATTRIBUTES = {"tag": "tags", "pos": "pos", "morph": "morphs", "lemma": "lemmas", "dep": "deps"}


def words_key(objects: list[dict[str, Any]], text: str | None) -> str | None:
    """Return the key that holds a list of tokens, or else one whose string may be split up."""
    for key in (*WORD_KEYS, text, "tokenized_text"):
        if any(isinstance(fields.get(key), list) for fields in objects):  # type: ignore[arg-type]
            return key
    spaced = (key for key in WORD_KEYS for fields in objects if " " in str(fields.get(key, "")))
    return next(spaced, text)


def are_words(value: Any) -> bool:
    """Say whether a value is a list of strings that are mostly tokens, and not whole texts."""
    if not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
        return False
    return 2 * sum(" " in item or len(item) > LONGEST_WORD for item in value) < len(value)


def listed(value: Any, tags: bool = False) -> list[Any] | None:
    """Return a list as it is, a string split at spaces, and None for any other value.

    Tags may have commas between them instead.
    """
    if isinstance(value, str):
        spaced = value.replace(",", " ") if tags else value
        return spaced.split()
    return value if isinstance(value, list) else None


def tag_keys(objects: list[dict[str, Any]], words: str | None, named: Sequence[str]) -> list[str]:
    """Return the keys that hold an entity tag for each token.

    The first such key in `named` is returned alone. If there is none, all other such keys are.
    """
    keys = dict.fromkeys(key for fields in objects for key in fields)
    for key in named:
        if key in keys and _holds_tags(objects, words, key, is_named=True):
            return [key]
    others = (key for key in keys if key != words and "chunk" not in key and key not in named)
    return [key for key in others if _holds_tags(objects, words, key, is_named=False)]


def _holds_tags(objects: list[dict[str, Any]], words: Any, key: str, is_named: bool) -> bool:
    with_key = [fields for fields in objects if key in fields]
    pairs = [(listed(fields.get(words)), listed(fields[key], tags=True)) for fields in with_key]
    fitting = [tags for tokens, tags in pairs if tokens and tags and len(tokens) == len(tags)]
    has_lists = any(
        isinstance(fields.get(words), list) and isinstance(fields[key], list) for fields in with_key
    )
    is_usual = has_lists and key in TAG_KEYS
    if not is_usual and (len(fitting) < 0.8 * len(pairs) or max(map(len, fitting), default=0) < 2):
        return False
    values = [tag for tags in fitting for tag in tags]
    are_numbers = bool(values) and all(whole(tag) is not None for tag in values)
    return (is_named and are_numbers) or are_tags(values, bare=is_named)


def read(fields: dict[str, Any], details: dict[str, Any], record: Record) -> None:
    """Move the tokens and their annotation from `fields` into the record."""
    for key in WORD_KEYS:
        if isinstance(fields.get(key), list):
            break
    else:
        return
    tokens = fields.pop(key)
    if all(isinstance(token, dict) for token in tokens) and record.text is not None:
        _read_objects(tokens, fields, record)
    elif all(isinstance(token, str) and token for token in tokens):
        _read_words(tokens, fields, details, record)
    else:
        raise Rejected("bad-tokens", f"{shown(tokens)} is not a list of tokens")
    clean(record.row, record.problems)


def _read_objects(tokens: list[dict[str, Any]], fields: dict[str, Any], record: Record) -> None:
    """Read tokens that are objects with offsets, as `Doc.to_json` and Prodigy write them."""
    text = record.text or ""
    offsets = []
    position = 0
    for token in tokens:
        start, end = whole(token.get("start")), whole(token.get("end"))
        if (
            start is None
            or end is None
            or not position <= start < end <= len(text)
            or text[position:start].strip()
            or token.get("text", text[start:end]) != text[start:end]
        ):
            break
        offsets.append((start, end))
        position = end
    if len(offsets) < len(tokens) or text[position:].strip():
        if tokens:
            detail = "the record's tokens do not spell its text, so it was tokenized afresh"
            record.problems.append(Problem("bad-tokens", detail))
        return
    record.tokens = offsets
    present = set().union(*tokens)
    for name, column in _ATTRIBUTES.items():
        if name in present:
            record.row[column] = [_attribute(token.get(name), column) for token in tokens]
    if "head" in present:
        record.row["heads"] = [whole(token.get("head")) for token in tokens]
    if isinstance(fields.get("sents"), list):
        sentences = fields.pop("sents")
        starts = {whole(sent.get("start")) for sent in sentences if isinstance(sent, dict)}
        record.row["sent_starts"] = [start in starts for start, _ in offsets]
    for token, offset in zip(tokens, offsets, strict=True):
        if token.get("ent_unknown"):
            record.unknown.append(offset)


def _attribute(value: Any, column: str) -> str | None:
    """Return a token's string, or None if it has none. Only a morphology may be empty."""
    if not isinstance(value, str):
        return None
    return value if value or column == "morphs" else None


def _read_words(
    words: list[str], fields: dict[str, Any], details: dict[str, Any], record: Record
) -> None:
    """Read tokens that are strings, and the lists that have a value for each of them."""

    def parallel(key: str) -> list[Any] | None:
        """Take the list under a key out of `fields`, if it has a value for each word."""
        values = fields.get(key)
        return fields.pop(key) if isinstance(values, list) and len(values) == len(words) else None

    if details.get("tags") in fields:
        fields[details["tags"]] = listed(fields[details["tags"]], tags=True)
        tags = parallel(details["tags"])
        if tags is None:
            raise Rejected("bad-tokens", f"{details['tags']} does not have one tag for each token")
        tags = [label_of(tag, details["names"]) for tag in tags]
        record.row["ents"] = to_iob2(tags, details["scheme"], record.problems)
    for column in _ATTRIBUTES.values():
        strings = fields.get(column)
        named = isinstance(strings, list) and any(isinstance(value, str) for value in strings)
        if named and (values := parallel(column)):
            record.row[column] = [_attribute(value, column) for value in values]
    if starts := parallel("sent_starts"):
        record.row["sent_starts"] = [
            None if start is None else start in (1, "1") for start in starts
        ]
    if heads := parallel("heads"):
        record.row["heads"] = [whole(head) for head in heads]
    if record.text is not None and (offsets := _locate(words, record.text)):
        record.tokens = offsets
        return
    if record.text is not None:
        if not record.row:
            return
        detail = "the record's tokens do not spell its text, so the tokens were used"
        record.problems.append(Problem("bad-tokens", detail))
    record.text = None
    record.row["words"] = words
    if spaces := parallel("spaces"):
        record.row["spaces"] = [bool(space) for space in spaces]


def _edges(record: Record) -> list[tuple[int, int]]:
    """Return the offsets of a record's own tokens, of which it may have none."""
    if "words" in record.row:
        each = zip(token_starts(record.row), record.row["words"], strict=False)
        return [(start, start + len(word)) for start, word in each]
    return record.tokens or []


def span_counting(records: list[Record]) -> str | None:
    """Return how the spans of a sample count its tokens, or None if they count characters.

    They do if they would cut tokens as characters, and hardly any goes past the last token. It is
    "inclusive" if a span's end is its last token, and "exclusive" if it is the one after. Offsets
    that may count from 1 are not taken for tokens.
    """
    spans = as_characters = as_tokens = empty = 0
    firsts = Counter[int]()
    for record in records:
        edges = _edges(record) if record.spans else []
        starts, ends = {start for start, _ in edges}, {end for _, end in edges}
        for span in record.spans or ():
            spans += 1
            as_characters += span.start in starts and span.end in ends
            as_tokens += 0 <= span.start <= span.end <= len(edges)
            empty += span.start == span.end
            firsts[span.start] += 1
    if as_tokens < 0.9 * spans or as_characters >= 0.5 * spans:
        return None
    if not firsts[0] and firsts[1] > 2:
        return None
    return "inclusive" if empty > 0.02 * spans else "exclusive"


def count_characters(record: Record, counting: str) -> None:
    """Give a record's spans offsets in characters, in the place of those in tokens."""
    edges, spans = _edges(record), []
    for span in record.spans or ():
        last = span.end if counting == "inclusive" else span.end - 1
        if 0 <= span.start <= last < len(edges):
            spans.append(
                CharSpan(edges[span.start][0], edges[last][1], span.label, None, span.kb_id)
            )
            continue
        detail = (
            f"span {span.start}-{span.end} {shown(span.label)} is not among the record's "
            f"{len(edges)} tokens, so it is left out"
        )
        record.problems.append(Problem("span-not-found", detail))
    if record.unknown or len(spans) < len(record.spans or ()):
        record.unknown = [EVERYWHERE]
    record.spans = spans


def _locate(words: list[str], text: str) -> list[tuple[int, int]] | None:
    """Return each word's offsets in the text, or None if the words do not spell it."""
    offsets = []
    position = 0
    for word in words:
        start = text.find(word, position)
        if start < 0 or text[position:start].strip():
            return None
        position = start + len(word)
        offsets.append((start, position))
    return None if text[position:].strip() else offsets
