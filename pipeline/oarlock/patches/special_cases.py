"""Building spaCy's own tokenizer without loading its language's special cases each time.

Indonesian has 16,000 of them, which take seconds to load. A pipeline that is built only to check
a config tokenizes nothing, and a saved model brings its own. A fork server loads them once for all
its children.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from types import SimpleNamespace
from typing import Any

from spacy import util

STANDARD_TOKENIZER = "spacy.Tokenizer.v1"
Making = Callable[[Callable[[Any], Any], Any], Any]
"""It returns the tokenizer for a new pipeline, given spaCy's own function that makes one."""

_MAKING: ContextVar[Making | None] = ContextVar("making", default=None)
_ahead: dict[str, Any] = {}
"""For a language, a tokenizer that no pipeline has used yet."""


def without_special_cases(is_wanted: bool = True) -> AbstractContextManager[None]:
    """Leave the special cases out of the standard tokenizers that this thread builds meanwhile."""
    return _making(_bare if is_wanted else None)


def build_ahead(lang: str) -> None:
    """Build a language's tokenizer for `reusing_tokenizer`, if it is the standard one."""
    language = util.get_lang_class(lang)
    is_standard = language.default_config["nlp"]["tokenizer"] == {"@tokenizers": STANDARD_TOKENIZER}
    if is_standard and lang not in _ahead:
        _ahead[lang] = language().tokenizer


def saved_form_ahead(lang: str) -> bytes | None:
    """Return the bytes that a model would save of the tokenizer that was built ahead, if any."""
    return _ahead[lang].to_bytes(exclude=["vocab"]) if lang in _ahead else None


def reusing_tokenizer(is_wanted: bool = True) -> AbstractContextManager[None]:
    """Give the next pipeline that this thread builds the tokenizer that was built ahead, if any."""
    return _making(_reused if is_wanted else None)


def _bare(make: Callable[[Any], Any], nlp: Any) -> Any:
    defaults = type("Defaults", (nlp.Defaults,), {"tokenizer_exceptions": {}})
    return make(SimpleNamespace(vocab=nlp.vocab, Defaults=defaults))


def _reused(make: Callable[[Any], Any], nlp: Any) -> Any:
    """The pipeline takes the tokenizer's vocabulary too. It has no components yet."""
    if (tokenizer := _ahead.pop(nlp.lang, None)) is None:
        return make(nlp)
    tokenizer.vocab.vectors = nlp.vocab.vectors
    nlp.vocab = tokenizer.vocab
    return tokenizer


@contextmanager
def _making(making: Making | None) -> Iterator[None]:
    _register()
    token = _MAKING.set(making)
    try:
        yield
    finally:
        _MAKING.reset(token)


@cache
def _register() -> None:
    create = util.registry.get("tokenizers", STANDARD_TOKENIZER)
    if create.__module__ != "spacy.language":
        return  # Custom code has taken the name.

    @wraps(create)
    def create_as_wanted() -> Callable[[Any], Any]:
        make = create()

        def tokenizer_for(nlp: Any) -> Any:
            making = _MAKING.get()
            return making(make, nlp) if making else make(nlp)

        return tokenizer_for

    util.registry.tokenizers.register(STANDARD_TOKENIZER, func=create_as_wanted)
