"""A description of a tokenizer that is small enough to send to workers and to store."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from typing import TYPE_CHECKING

from oarlock.errors import InputError
from oarlock.pipelines.code import Code
from oarlock.storage.fingerprint import fingerprint

if TYPE_CHECKING:
    from spacy.language import Language
    from thinc.api import Config

DEFAULT_LANGUAGE = "en"


@dataclass(frozen=True)
class TokenizerSpec:
    lang: str = DEFAULT_LANGUAGE
    config: str = ""
    """The parts of a config that shape its tokenizer; empty for the language's default."""
    code: Code = field(default_factory=Code)

    @classmethod
    def of(
        cls, config: str | os.PathLike[str] | None, lang: str | None, code: Code
    ) -> "TokenizerSpec":
        if config is None:
            return cls(lang or DEFAULT_LANGUAGE, code=code)
        from oarlock.pipelines.configs import blamed_on, load_config

        with blamed_on(config):
            spec = cls.from_config(load_config(config), code)
        if lang and lang != spec.lang:
            raise InputError(f"{config} is for {spec.lang!r}, not {lang!r}. Leave out --lang.")
        return spec

    @classmethod
    def from_config(cls, config: "Config", code: Code) -> "TokenizerSpec":
        from thinc.api import Config

        whole = config.interpolate()
        start = whole.get("initialize", {})
        shaping = {
            "nlp": {**whole["nlp"], "pipeline": [], "disabled": [], "batch_size": 1000},
            "components": {},
            "initialize": {key: start[key] for key in ("before_init", "tokenizer") if key in start},
        }
        # This callback may look for components, and none are built here.
        shaping["nlp"]["after_pipeline_creation"] = None
        return cls(whole["nlp"]["lang"], Config(shaping).to_str(), code)

    @property
    def name(self) -> str:
        return self.lang

    @cached_property
    def digest(self) -> str:
        return fingerprint(self.lang, self.config, self.code.digest, version("spacy"))

    def build(self) -> "Language":
        import spacy

        from oarlock.pipelines.configs import blamed_on, build, parse_config

        self.code.load()
        if self.config:
            with blamed_on("The config"):
                nlp = build(parse_config(self.config))
                nlp.initialize()
            return nlp
        try:
            return spacy.blank(self.lang)
        except ImportError as error:
            raise InputError(
                f"spaCy cannot tokenize {self.lang!r}: {error}\n"
                "Give a language code that spaCy has, or xx for its multilingual rules."
            ) from None
