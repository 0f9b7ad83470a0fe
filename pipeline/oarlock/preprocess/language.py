"""The language of some files' texts, as spaCy names it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from itertools import islice

from oarlock import log
from oarlock.formats.detect import READERS, detect
from oarlock.formats.record import NotAnnotations, ReadOptions, Rejected
from oarlock.formats.sources import find_sources
from oarlock.formats.view import View
from oarlock.model.loading import DEFAULT_LANGUAGE
from oarlock.preprocess.convert import text_of

MOST_FILES = 30
MOST_RECORDS = 600
PASSAGE_BYTES = 500
MOST_PASSAGES = 200
AGREEMENT = 0.7
_SPACY_CODES = {"no": "nb", "wuu": "zh", "yue": "zh", "bs": "hr"}


def language_of(inputs: list[str], options: ReadOptions) -> str:
    """Return spaCy's code for the language of a sample of the texts, and log the reason for it."""
    import py3langid

    passages = []
    passage = ""
    for text in _texts(inputs, options):
        passage = f"{passage} {text[:PASSAGE_BYTES]}"
        if len(passage.encode()) > PASSAGE_BYTES:
            passages.append(passage)
            passage = ""
    if passages:
        passages = passages[:: len(passages) // MOST_PASSAGES + 1]
    elif not passage.isascii():
        passages = [passage]
    votes = Counter(_SPACY_CODES.get(code, code) for code, _ in map(py3langid.classify, passages))
    if not votes:
        code = DEFAULT_LANGUAGE
        reason = "there is too little text to tell"
    else:
        ((code, count),) = votes.most_common(1)
        reason = (
            f"{count} of {log.plural(len(passages), 'passage')} of the training data look like it"
        )
        if count < AGREEMENT * len(passages) and code != DEFAULT_LANGUAGE:
            reason = f"the texts are in several ({', '.join(list(votes)[:5])})"
            code = "xx"
        elif not find_spec(f"spacy.lang.{code}"):
            reason = f"spaCy has no rules of its own for {code!r}"
            code = "xx"
    log.info(f"Language {code!r}, because {reason}. --lang sets another.")
    return code


def _texts(inputs: list[str], options: ReadOptions) -> Iterator[str]:
    sources = find_sources(inputs)
    sources = sources[:: len(sources) // MOST_FILES + 1]
    for source in sources:
        with suppress(NotAnnotations):
            layout = detect(source, options)
            reader = READERS[layout.format]
            for _, raw in islice(reader.scan(View(source, layout)), MOST_RECORDS // len(sources)):
                with suppress(Rejected):
                    yield text_of(reader.parse(raw, layout), None)
