"""Building spaCy's own tokenizer without its language's special cases, where nothing uses them.

Indonesian has 16,000 of them, which take seconds to load. A pipeline that is built only to check
a config tokenizes nothing, and a saved model brings its own.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from types import SimpleNamespace
from typing import Any

from spacy import util

STANDARD_TOKENIZER = "spacy.Tokenizer.v1"
_LEFT_OUT = ContextVar("left_out", default=False)


@contextmanager
def without_special_cases(is_wanted: bool = True) -> Iterator[None]:
    """Leave the special cases out of the standard tokenizers that this thread builds meanwhile."""
    _register()
    token = _LEFT_OUT.set(is_wanted)
    try:
        yield
    finally:
        _LEFT_OUT.reset(token)


@cache
def _register() -> None:
    create = util.registry.get("tokenizers", STANDARD_TOKENIZER)
    if create.__module__ != "spacy.language":
        return  # Custom code has taken the name.

    @wraps(create)
    def create_as_wanted() -> Callable[[Any], Any]:
        make = create()

        def tokenizer_for(nlp: Any) -> Any:
            if not _LEFT_OUT.get():
                return make(nlp)
            defaults = type("Defaults", (nlp.Defaults,), {"tokenizer_exceptions": {}})
            return make(SimpleNamespace(vocab=nlp.vocab, Defaults=defaults))

        return tokenizer_for

    util.registry.tokenizers.register(STANDARD_TOKENIZER, func=create_as_wanted)
