"""Models and tokenizers, described so that a worker can load them, and kept once loaded."""

import gc
import json
import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import metadata
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oarlock import spec
from oarlock.errors import InputError, OarlockError, describe, machine_fault
from oarlock.model.code import Code
from oarlock.model.device import Device
from oarlock.storage.fingerprint import fingerprint, folder_fingerprint
from oarlock.storage.location import Location, is_url, on_local_disk

if TYPE_CHECKING:
    from spacy.language import Language
    from thinc.api import Config

DEFAULT_LANGUAGE = "en"
NEW_STRINGS = 100_000
"""A pipeline remembers every word it meets. It is loaded afresh after this many new ones."""


@dataclass(frozen=True)
class ModelSpec:
    name: str
    """An absolute folder, a URL, or an installed package."""
    digest: str
    code: Code
    options: spec.Prediction
    isolation: str
    has_transformer: bool = False
    """As far as its config tells."""

    @classmethod
    def of(cls, model: spec.File, options: spec.Options, code: Code | None = None) -> "ModelSpec":
        """`code` is that of the options, if it has been read already."""
        own, folder = options.part(spec.Prediction), Location.of(model)
        code = code or Code.read(own.code)
        if (folder / "config.cfg").exists() and (folder / "meta.json").exists():
            config = (folder / "config.cfg").read().decode(errors="replace")
            digest = fingerprint(folder_fingerprint(folder), code.digest)
            return cls(
                folder.url, digest, code, own, code.isolation(config), "transformer" in config
            )
        try:
            release = metadata.version(os.fspath(model))
        except (metadata.PackageNotFoundError, ValueError):
            inside = folder / "model-best"
            remedy = f"Did you mean {inside}?" if inside.exists() else "Check the path."
            raise InputError(
                f"{Location(os.fspath(model))} is neither a spaCy model folder "
                f"nor an installed package. {remedy}"
            ) from None
        digest = fingerprint(model, release, code.digest)
        found = cls(os.fspath(model), digest, code, own, code.digest)
        files, config = metadata.files(found.name) or (), found.config()
        is_plain = config and sum(file.suffix == ".py" for file in files) == 1
        isolation = code.isolation(config) if is_plain else code.digest
        return replace(found, isolation=isolation, has_transformer="transformer" in config)

    @property
    def locations(self) -> list[Location]:
        """What workers must be able to see."""
        return [Location(self.name)] if os.path.isabs(self.name) or is_url(self.name) else []

    @property
    def shared_place(self) -> Location | None:
        """If the model is on remote storage, that may be all that workers share with us."""
        return Location(self.name) if is_url(self.name) else None

    def __str__(self) -> str:
        return str(Location(self.name))

    def meta(self) -> dict[str, Any]:
        return json.loads(self._read("meta.json") or "{}")

    def config(self) -> str:
        return self._read("config.cfg").decode(errors="replace")

    def _read(self, name: str) -> bytes:
        """A file at the top of the model, which is not loaded for it."""
        for place in self.locations:
            return (place / name).read()
        found = (file for file in metadata.files(self.name) or () if file.name == name)
        return next((Path(str(file.locate())).read_bytes() for file in found), b"")

    def span_labels(self) -> list[str]:
        """Those of components with spaCy's usual names."""
        labels = self.meta().get("labels", {})
        return [label for name in ("ner", "spancat") for label in labels.get(name, ())]

    def build(self) -> "Language":
        import spacy

        self.code.load()
        Device.current().activate()
        try:
            if not is_url(self.name):
                return spacy.load(self.name)
            with on_local_disk(Location(self.name)) as folder:
                return spacy.load(folder)
        except OarlockError:
            raise
        except Exception as error:
            cause = describe(error).split("\n\n")[0]
            raise machine_fault(error) or InputError(
                f"{self} does not load: {cause}\nIf it has custom components, give --code."
            ) from None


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
        from oarlock.model.config import blamed_on, load_config

        with blamed_on(config):
            found = cls.from_config(load_config(config), code)
        if lang and lang != found.lang:
            raise InputError(f"{config} is for {found.lang!r}, not {lang!r}. Leave out --lang.")
        return found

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

    @property
    def isolation(self) -> str:
        return self.code.isolation(self.config)

    @cached_property
    def digest(self) -> str:
        return fingerprint(self.lang, self.config, self.code.digest, version("spacy"))

    def build(self) -> "Language":
        import spacy

        from oarlock.model.config import blamed_on, build, parse_config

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
                "Install what it needs, or give --lang a code that spaCy has, or xx for its "
                "multilingual rules."
            ) from None


@dataclass
class Loaded:
    nlp: "Language"
    strings: int
    """How many it had when it was loaded."""
    predictor: Any = None


_loaded: dict[Any, Loaded] = {}


def loaded(wanted: ModelSpec | TokenizerSpec) -> Loaded:
    """The one pipeline that this process keeps between partitions, in bounded memory."""
    key = wanted.digest, getattr(wanted, "options", None)
    held = _loaded.get(key)
    if held is None or len(held.nlp.vocab.strings) > held.strings + NEW_STRINGS:
        if _loaded:
            del held
            _loaded.clear()
            gc.unfreeze()
            gc.collect()
        nlp = wanted.build()
        held = _loaded[key] = Loaded(nlp, len(nlp.vocab.strings))
    return held
