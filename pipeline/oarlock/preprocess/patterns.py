"""Proving that a regular expression cannot match in a word of ASCII letters.

This reads the tree of Python's own, private parser. Whatever it does not know counts as a match.
"""

import re
from string import ascii_letters
from typing import Any

_LETTERS = [ord(letter) for letter in ascii_letters]
_NO_LETTERS = ("CATEGORY_DIGIT", "CATEGORY_SPACE", "CATEGORY_NOT_WORD")


def can_match_letters(rule: Any) -> bool:
    """`rule` is any function, such as the `search` of a compiled pattern."""
    pattern, parser = getattr(rule, "__self__", None), getattr(re, "_parser", None)
    # Without regard to case, the Kelvin sign matches a K.
    if parser is None or not isinstance(pattern, re.Pattern) or pattern.flags & re.IGNORECASE:
        return True
    return _sequence_can(parser.parse(pattern.pattern, pattern.flags))


def _sequence_can(items: Any) -> bool:
    return all(_item_can(str(kind), value) for kind, value in items)


def _item_can(kind: str, value: Any) -> bool:
    match kind:
        case "LITERAL":
            return value in _LETTERS
        case "RANGE":
            return any(value[0] <= letter <= value[1] for letter in _LETTERS)
        case "CATEGORY":
            return str(value) not in _NO_LETTERS
        case "IN":
            return any(_item_can(str(inner), member) for inner, member in value)
        case "BRANCH":
            return any(map(_sequence_can, value[1]))
        case "SUBPATTERN":
            _, flags, _, items = value
            return bool(flags) or _sequence_can(items)
        case "MAX_REPEAT" | "MIN_REPEAT":
            least, _, items = value
            return not least or _sequence_can(items)
        case "ASSERT":
            return _sequence_can(value[1])
    return True
