"""The pipeline that this process has loaded, kept between partitions in bounded memory."""

import gc
from dataclasses import dataclass
from typing import TYPE_CHECKING

from oarlock.pipelines.models import ModelSpec
from oarlock.pipelines.tokenizers import TokenizerSpec

if TYPE_CHECKING:
    from spacy.language import Language

NEW_STRINGS = 100_000
"""A pipeline remembers every word it meets. It is loaded afresh after this many new ones."""


@dataclass(frozen=True)
class _Loaded:
    nlp: "Language"
    strings: int


_loaded: dict[str, _Loaded] = {}


def pipeline(spec: ModelSpec | TokenizerSpec) -> "Language":
    held = _loaded.get(spec.digest)
    if held is None or len(held.nlp.vocab.strings) > held.strings + NEW_STRINGS:
        if _loaded:
            del held
            _loaded.clear()
            gc.collect()
        nlp = spec.build()
        if isinstance(spec, ModelSpec):
            from oarlock.layers import rules, speed_up

            speed_up(nlp)
            for _, pipe in nlp.pipeline:
                rules.remember_answers(pipe)
        held = _loaded[spec.digest] = _Loaded(nlp, len(nlp.vocab.strings))
    return held.nlp
