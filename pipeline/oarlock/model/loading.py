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
from oarlock.model.encoders import mend_encoders, without_random_weights
from oarlock.model.packages import tokenizer_packages
from oarlock.storage.fingerprint import fingerprint, folder_fingerprint
from oarlock.storage.location import Location, is_url, on_local_disk

if TYPE_CHECKING:
    from spacy.language import Language
    from thinc.api import Config

DEFAULT_LANGUAGE = "en"
BY_CHARACTER = "zh"
"""The language whose tokenizer makes each character a token, in any script."""
UNSPACED_LANGUAGES = ("ja", "th", "zh")
"""These are written without spaces, and spaCy has a tokenizer for them."""
MEMBERS = "oarlock-ensemble-1"
"""The folder in a model that has the other members of its ensemble. The number is its format."""
NEW_STRINGS = 100_000
"""A pipeline remembers every word it meets. It is loaded afresh after this many new ones."""


@dataclass(frozen=True)
class ModelSpec:
    """A saved model, described so that any worker can load it."""

    name: str
    """The name is an absolute folder, a URL, or an installed package."""
    digest: str
    code: Code
    options: spec.Prediction
    isolation: str
    has_transformer: bool = False
    """Whether the model has a transformer, as far as its config tells."""

    @classmethod
    def of(cls, model: spec.File, options: spec.Options, code: Code | None = None) -> "ModelSpec":
        """Describe a model's folder or package, without loading the model.

        `code` is that of the options, if it has been read already.
        """
        prediction = options.part(spec.Prediction)
        folder = Location.of(model)
        code = code or Code.read(prediction.code)
        if (folder / "config.cfg").exists() and (folder / "meta.json").exists():
            config = (folder / "config.cfg").read().decode(errors="replace")
            digest = fingerprint(folder_fingerprint(folder), code.digest)
            isolation = code.isolation(config)
            return cls(folder.url, digest, code, prediction, isolation, "transformer" in config)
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
        package = cls(os.fspath(model), digest, code, prediction, code.digest)
        modules = [file for file in metadata.files(package.name) or () if file.suffix == ".py"]
        config = package.config()
        # Any module besides the package's `__init__.py` is custom code, which may need PyTorch.
        is_plain = bool(config) and len(modules) == 1
        isolation = code.isolation(config) if is_plain else code.digest
        return replace(package, isolation=isolation, has_transformer="transformer" in config)

    @property
    def locations(self) -> list[Location]:
        """The model's folder, which workers must be able to see. A package has none."""
        return [Location(self.name)] if os.path.isabs(self.name) or is_url(self.name) else []

    @property
    def members(self) -> list[Location]:
        """The other models of its ensemble, if it is the first of one."""
        folders = (place / MEMBERS for place in self.locations)
        return [folder / name for folder in folders for name in sorted(folder.names())]

    @property
    def shared_place(self) -> Location | None:
        """The model's folder if it is on remote storage, which may be all that workers share."""
        return Location(self.name) if is_url(self.name) else None

    def __str__(self) -> str:
        return str(Location(self.name))

    def megabytes(self) -> float:
        """Return the size of the model's folder, or of its package's files."""
        if locations := self.locations:
            return sum(locations[0].files().values()) / 1e6
        return sum(file.size or 0 for file in metadata.files(self.name) or ()) / 1e6

    def meta(self) -> dict[str, Any]:
        """Return the model's `meta.json`, or an empty dict for a package that has none."""
        return json.loads(self._read("meta.json") or "{}")

    def config(self) -> str:
        """Return the text of the model's `config.cfg`, which is empty if a package has none."""
        return self._read("config.cfg").decode(errors="replace")

    def _read(self, name: str) -> bytes:
        """Read a file at the top of the model, without loading the model."""
        if locations := self.locations:
            return (locations[0] / name).read()
        for file in metadata.files(self.name) or ():
            if file.name == name:
                return Path(str(file.locate())).read_bytes()
        return b""

    def span_labels(self) -> list[str]:
        """Return the labels of the components that have spaCy's usual names `ner` and `spancat`."""
        labels = self.meta().get("labels", {})
        return [label for name in ("ner", "spancat") for label in labels.get(name, ())]

    def build(self) -> "Language":
        """Run the user's code, and load the pipeline onto this process's device."""
        self.code.load()
        Device.current().activate()
        try:
            with without_random_weights(self.has_transformer and not self.code.source):
                if is_url(self.name):
                    with on_local_disk(Location(self.name)) as folder:
                        nlp = self._load(folder)
                else:
                    nlp = self._load(self.name)
        except OarlockError:
            raise
        except Exception as error:
            cause = describe(error).split("\n\n")[0]
            raise machine_fault(error) or InputError(
                f"{self} does not load: {cause}\nIf it has custom components, give --code."
            ) from None
        mend_encoders(nlp)
        return nlp

    def _load(self, name: str | Path) -> "Language":
        """Load the pipeline. Its own special cases take the place of its language's."""
        import spacy

        from oarlock.model.config import is_tokenizer_left_alone, parse_config
        from oarlock.patches import special_cases

        config = parse_config(self.config())
        is_standard = is_tokenizer_left_alone(config, self.code)
        ahead = is_standard and special_cases.saved_form_ahead(config["nlp"]["lang"])
        if ahead and _has_tokenizer(Path(name), ahead):
            with special_cases.reusing_tokenizer():
                return spacy.load(name, exclude=["tokenizer"])
        with special_cases.without_special_cases(is_standard):
            return spacy.load(name)


def _has_tokenizer(folder: Path, saved_form: bytes) -> bool:
    """Say whether a model has this tokenizer, and no tables or vectors that change its words."""
    import srsly

    try:
        tables = (
            srsly.read_msgpack(folder / "vocab" / name) for name in ("lookups.bin", "key2row")
        )
        return (folder / "tokenizer").read_bytes() == saved_form and not any(tables)
    except (OSError, ValueError):  # It is a package, or loading it will say what is wrong.
        return False


@dataclass(frozen=True)
class TokenizerSpec:
    """A tokenizer, described so that any worker can build it."""

    lang: str = DEFAULT_LANGUAGE
    config: str = ""
    """The parts of a config that shape its tokenizer; empty for the language's default."""
    code: Code = field(default_factory=Code)

    @classmethod
    def of(
        cls, config: str | os.PathLike[str] | None, lang: str | None, code: Code
    ) -> "TokenizerSpec":
        """Describe the tokenizer of a config file, or else the default one of a language."""
        if config is None:
            return cls(lang or DEFAULT_LANGUAGE, code=code)
        from oarlock.model.config import blamed_on, load_config

        with blamed_on(config):
            tokenizer = cls.from_config(load_config(config), code)
        if lang and lang != tokenizer.lang:
            raise InputError(f"{config} is for {tokenizer.lang!r}, not {lang!r}. Leave out --lang.")
        return tokenizer

    @classmethod
    def from_config(cls, config: "Config", code: Code) -> "TokenizerSpec":
        """Describe a config's tokenizer, by the parts of the config that shape it."""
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
        """The language's code, which stands where a model has its name."""
        return self.lang

    @property
    def isolation(self) -> str:
        """The name of the processes that can run this tokenizer."""
        return self.code.isolation(self.config)

    @property
    def is_standard(self) -> bool:
        """Whether this is spaCy's standard tokenizer, with its language's rules and no others."""
        from spacy.util import get_lang_class

        from oarlock.model.config import is_tokenizer_left_alone, parse_config

        if self.config:
            is_left_alone = is_tokenizer_left_alone(parse_config(self.config), self.code)
            return is_left_alone and "@callbacks" not in self.config
        try:
            return is_tokenizer_left_alone(get_lang_class(self.lang).default_config, self.code)
        except ImportError:
            return False  # Building it says what to do.

    @cached_property
    def digest(self) -> str:
        """A fingerprint of the language, the config, the user's code and spaCy's version."""
        return fingerprint(self.lang, self.config, self.code.digest, version("spacy"))

    def build(self) -> "Language":
        """Run the user's code, and return a pipeline with this tokenizer and no components."""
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
                f"spaCy cannot tokenize {self.lang!r}: {error}\n{_remedy(self.lang)}"
            ) from None


def _remedy(lang: str) -> str:
    """Return what to do about a language that spaCy lacks, or whose tokenizer is not installed."""
    from spacy.util import get_lang_class

    by_character = f"--lang {BY_CHARACTER}, which makes each character a token"
    try:
        language = get_lang_class(lang)
    except ImportError:
        return (
            "Give --lang a code that spaCy has, or xx for its multilingual rules. For text "
            f"without spaces, give {by_character}."
        )
    packages = tokenizer_packages(language.default_config["nlp"]["tokenizer"])
    install = f"Run `pip install {' '.join(packages)}`" if packages else "Install what it needs"
    if language.lang in UNSPACED_LANGUAGES:
        return f"{install}, or give {by_character}."
    return f"{install}, or give --lang xx for spaCy's multilingual rules."


@dataclass
class Loaded:
    """A pipeline that this process keeps, with its predictor once one has been made."""

    nlp: "Language"
    strings: int
    """The number of strings that the vocabulary had when it was loaded."""
    predictor: Any = None


_loaded: dict[Any, Loaded] = {}


def loaded(wanted: ModelSpec | TokenizerSpec) -> Loaded:
    """Return the wanted pipeline, which this process keeps between partitions.

    To bound memory, only one is kept, and it is loaded afresh when its vocabulary has grown.
    """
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
