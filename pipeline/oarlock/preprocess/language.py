"""The language of some files' texts, as spaCy names it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from itertools import islice

from oarlock import log
from oarlock.corpus.manifest import Corpus
from oarlock.errors import InputError
from oarlock.formats.detect import READERS, detect
from oarlock.formats.record import NotAnnotations, ReadOptions, Rejected
from oarlock.formats.sources import find_sources
from oarlock.formats.view import View
from oarlock.model.code import Code
from oarlock.model.loading import (
    BY_CHARACTER,
    DEFAULT_LANGUAGE,
    UNSPACED_LANGUAGES,
    TokenizerSpec,
    loaded,
)
from oarlock.preprocess.convert import text_of

MOST_FILES = 30
MOST_RECORDS, FEW_RECORDS = 600, 60
PASSAGE_BYTES = 500
MOST_PASSAGES = 200
AGREEMENT = 0.7
_SPACY_CODES = {
    "no": "nb",
    "bs": "hr",
    "ku": "kmr",
    "hbo": "he",
    "ltg": "lv",
    "dz": "bo",
    "wuu": "zh",
    "yue": "zh",
    "arz": "ar",
    "ary": "ar",
}
"""py3langid's codes for which spaCy has another, or has the rules of the standard language."""
_UNSPACED_SCRIPTS = {
    # Kana, Han and Yi.
    re.compile("[\u3040-\u30ff\u3400-\u9fff\ua000-\ua48f\uff66-\uff9f\U00020000-\U000323af]"): 4,
    # Thai, Lao, Tibetan, Myanmar, Khmer, the Tai scripts, Balinese and Javanese.
    re.compile(
        "[\u0e00-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf\u1b00-\u1b7f\ua980-\ua9ff]"
    ): 9,
}
"""The scripts that are written without spaces, each with twice the letters of a usual word."""


def has_uncut_words(tokens: Iterable[str]) -> bool:
    """Say whether a text is mostly in a script without spaces, in tokens too long to be words."""
    letters = ["".join(filter(str.isalpha, token)) for token in tokens]
    whole = "".join(letters)
    if whole.isascii():
        return False
    for script, longest in _UNSPACED_SCRIPTS.items():
        count = len(script.findall(whole))
        if 2 * count > len(whole):
            return count > longest * len(list(filter(script.search, letters)))
    return False


def language_of(inputs: list[str], options: ReadOptions) -> str:
    """Return spaCy's code for the language of a sample of the texts, and log the reason for it."""
    texts = [text[:PASSAGE_BYTES] for text in _texts(inputs, options)]
    votes = _votes(texts)
    passages = votes.total()
    if not votes:
        code = DEFAULT_LANGUAGE
        reason = "there is too little text to tell"
    else:
        ((code, count),) = votes.most_common(1)
        reason = f"{count} of {log.plural(passages, 'passage')} of the training data look like it"
        if count < AGREEMENT * passages and code != DEFAULT_LANGUAGE:
            reason = f"the texts are in several ({', '.join(list(votes)[:5])})"
            code = "xx"
        elif not find_spec(f"spacy.lang.{code}"):
            reason = f"spaCy has no rules of its own for {code!r}"
            code = "xx"
    uncut = [text for text in texts if has_uncut_words(text.split())]
    if code not in UNSPACED_LANGUAGES and 2 * len(uncut) > len(texts):
        reason = "the texts are written without spaces, and its tokenizer cuts them into characters"
        code = BY_CHARACTER
    log.info(f"Language {code!r}, because {reason}. --lang sets another.")
    return code


def tokenizer_for(inputs: list[str], options: ReadOptions, code: Code) -> TokenizerSpec:
    """Return the English tokenizer, unless the texts are written without spaces."""
    texts = []
    with suppress(InputError):  # Reading the files says what is wrong with them.
        texts = [text[:PASSAGE_BYTES] for text in _texts(inputs, options, FEW_RECORDS)]
    if 2 * sum(has_uncut_words(text.split()) for text in texts) <= len(texts):
        return TokenizerSpec(code=code)
    tokenizer = TokenizerSpec(language_of(inputs, options), code=code)
    try:
        loaded(tokenizer)
    except InputError:
        log.info("Its tokenizer is not installed, so each character is a token.")
        return TokenizerSpec(BY_CHARACTER, code=code)
    return tokenizer


def foreign_language(corpus: Corpus, other: Corpus) -> tuple[str, str] | None:
    """Return the languages of two corpora, if each has one and the other has none of the first."""
    theirs, ours = (_votes(_sample_of(one)) for one in (corpus, other))
    if not (theirs and ours):
        return None
    ((their_code, their_count),) = theirs.most_common(1)
    ((our_code, our_count),) = ours.most_common(1)
    are_clear = min(their_count / theirs.total(), our_count / ours.total()) >= AGREEMENT
    return (their_code, our_code) if are_clear and not ours[their_code] else None


def _votes(texts: list[str]) -> Counter[str]:
    """Join short texts into passages, and count the passages that look like each language."""
    import py3langid

    passages = []
    passage = ""
    for text in texts:
        passage = f"{passage} {text}"
        if len(passage.encode()) > PASSAGE_BYTES:
            passages.append(passage)
            passage = ""
    if passages:
        passages = passages[:: len(passages) // MOST_PASSAGES + 1]
    elif not passage.isascii():
        passages = [passage]
    return Counter(_SPACY_CODES.get(code, code) for code, _ in map(py3langid.classify, passages))


def _sample_of(corpus: Corpus) -> list[str]:
    rows = islice(corpus.rows(["text"]), 0, None, corpus.docs // MOST_RECORDS + 1)
    return [row["text"][:PASSAGE_BYTES] for row in rows]


def _texts(inputs: list[str], options: ReadOptions, most: int = MOST_RECORDS) -> Iterator[str]:
    sources = find_sources(inputs)
    sources = sources[:: len(sources) * (MOST_RECORDS // MOST_FILES) // most + 1]
    for source in sources:
        with suppress(NotAnnotations):
            layout = detect(source, options)
            reader = READERS[layout.format]
            for _, raw in islice(reader.scan(View(source, layout)), most // len(sources)):
                with suppress(Rejected):
                    yield text_of(reader.parse(raw, layout), None)
