"""Tokenizing without a Doc gives spaCy's own tokens."""

import random
import re

import pytest
import spacy
from hypothesis import given, settings
from hypothesis import strategies as st
from spacy.tokenizer import Tokenizer

from oarlock.accel.shared.tokenizer import Splitter, can_match_letters

BITS = [
    *("ship", "Nord", "NASA", "km", "a", "s", "x", "é", "Ωμέγα", "корабль", "船", "🌊", "5", "3.5"),
    *".,:;!?'\"’()[]<>-–/_*&$%°+=^",
    *("...", "--", "'s", "http://example.org/a?b=1", "me@example.org"),
]
GAPS = ["", "", "", "", " ", " ", " ", "  ", "\n", " \n ", "\r\n", "\t", "\xa0", "\x1c"]


def texts(tokenizer, count):
    draw, cases = random.Random(0), sorted(tokenizer.rules)
    hard = [case for case in cases if not case.replace("'", "").replace("’", "").isalpha()]
    spaced = [case for case in cases if " " in case]
    pools = [pool for pool in (BITS, BITS, cases, hard, spaced) if pool]
    for _ in range(count):
        parts = [draw.choice(GAPS)]
        for _ in range(draw.randint(1, 6)):
            part = draw.choice(draw.choice(pools))
            # Halves of special cases, so that phrases overlap and reach over spaces.
            cut = draw.randrange(len(part))
            parts += [part[:cut], draw.choice(["", "", "", " "]), part[cut:], draw.choice(GAPS)]
        yield "".join(parts)


def assert_same(tokenizer, samples):
    split = Splitter(tokenizer)
    for text in samples:
        doc = tokenizer(text)
        assert split(text) == ([t.text for t in doc], [bool(t.whitespace_) for t in doc]), text


@pytest.mark.parametrize("lang", ["en", "de", "es", "id", "ru", "xx"])
def test_a_language_gives_the_same_tokens(lang, monkeypatch):
    monkeypatch.setattr("oarlock.accel.shared.tokenizer.REMEMBERED", 200)
    tokenizer = spacy.blank(lang).tokenizer
    assert_same(tokenizer, texts(tokenizer, 2000))


@pytest.mark.parametrize("faster_heuristics", [True, False])
@pytest.mark.parametrize(
    "rules",
    [
        {},
        {"prefix_search": re.compile("^(?:a|-)").search, "suffix_search": re.compile("b$").search},
        {"infix_finditer": re.compile("-|(?<=a)(?=b)").finditer},
        {"suffix_search": re.compile("-$").search, "token_match": re.compile("^b.*-$").match},
        {
            "infix_finditer": lambda text: re.finditer("b", text),
            "url_match": re.compile("a-").match,
        },
    ],
)
def test_custom_rules_give_the_same_tokens(rules, faster_heuristics):
    cases = [["a", "b"], ["a-"], ["-", "a-b"], ["b a"], ["b", " -"], ["bb"], ["-b-"]]
    tokenizer = Tokenizer(
        spacy.vocab.Vocab(),
        {"".join(words): [{"ORTH": word} for word in words] for words in cases},
        faster_heuristics=faster_heuristics,
        **rules,
    )
    draw = random.Random(0)
    samples = ("".join(draw.choices("aabb-- \n", k=draw.randint(1, 12))) for _ in range(1500))
    assert_same(tokenizer, samples)


def test_the_english_rules_are_known_to_spare_letters():
    """This fails if Python's private parser moves, which would only cost speed."""
    tokenizer = spacy.blank("en").tokenizer
    rules = tokenizer.prefix_search, tokenizer.suffix_search, tokenizer.infix_finditer
    assert not any(map(can_match_letters, rules))


ATOMS = [
    *"aZ1.^$",
    r"\d",
    r"\w",
    r"\W",
    r"\S",
    r"\b",
    "[0-9]",
    "[+-b]",
    "[^1]",
    "[^1-3]",
    "(?i:\u212a)",
]
FORMS = ["{}{}", "(?:{}|{})", "(?:{})*{}", "(?:{})+{}", "({})?{}", "(?={}){}", "(?!{}){}"]
patterns = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner),
    max_leaves=5,
)


@settings(max_examples=300)
@given(patterns)
def test_a_pattern_that_is_said_to_spare_letters_does(pattern):
    search = re.compile(pattern).search
    if not can_match_letters(search):
        assert not any(search(a + b + c) for a in "aZk" for b in ("", *"aZk") for c in ("", *"aZ"))
