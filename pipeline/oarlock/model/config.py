"""Loading and checking spaCy configs, with errors that name the file."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from spacy import util
from spacy.language import Language
from spacy.schemas import ConfigSchemaTraining
from thinc.api import Config

from oarlock import log
from oarlock.errors import InputError, OarlockError, machine_fault
from oarlock.model.code import Code
from oarlock.patches.special_cases import STANDARD_TOKENIZER
from oarlock.storage.location import Location

_SPAN_SCORERS = ("spacy.spancat_scorer.v1", "spacy.span_finder_scorer.v1")
_TRUSTED = ("spacy.", "spacy-legacy.", "spacy-transformers.", "spacy-curated-transformers.")
_FACTORIES = {
    *("tok2vec", "transformer", "curated_transformer"),
    *("tagger", "morphologizer", "trainable_lemmatizer", "lemmatizer"),
    *("senter", "sentencizer", "parser", "ner", "spancat", "spancat_singlelabel", "span_finder"),
    *("textcat", "textcat_multilabel", "entity_linker"),
    *("attribute_ruler", "entity_ruler", "span_ruler"),
}
_URL_SECRETS = re.compile(r"(?<=://)[^/\s@\"]+@|(?<=\w)\?[^\s\"]*=[^\s\"]*")
_SECRET_SETTING = re.compile(r"(?im)^(\w*(?:password|secret|api_?key|_token)|token) = .*$")


@contextmanager
def blamed_on(source: object) -> Iterator[None]:
    """Turn an error in this block into an `InputError` that names the config's `source`.

    spaCy raises many types for a bad config. All but the machine's faults are the user's to fix.
    """
    try:
        yield
    except OarlockError:
        raise
    except Exception as error:
        lines = [line.rstrip() for line in str(error).splitlines() if line.strip()]
        # spaCy appends whole config sections and registries, which bury the cause.
        cause = "\n  ".join(line[:400] for line in lines[:8] if not line.startswith("{"))
        raise machine_fault(error) or InputError(
            f"{source} is not a usable spaCy config:\n  {cause or type(error).__name__}\n"
            "Fix it (`python -m spacy debug config` checks one), or give its functions with --code."
        ) from None


def load_config(file: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Config:
    """Read a config file and apply the overrides. Its variables are not interpolated."""
    location = Location.of(file)
    exists = location.path.is_file() if location.is_local else location.exists()
    if not exists:
        raise InputError(
            f"{file} does not exist. Make a config with `python -m spacy init config`."
        )
    with blamed_on(file):
        text = location.read().decode("utf-8-sig")
        config = parse_config(text.replace("\r\n", "\n"), overrides)
        if "lang" not in config.get("nlp", {}):
            raise ValueError("It has no [nlp] section with a lang.")
        return config


def parse_config(text: str, overrides: Mapping[str, Any] | None = None) -> Config:
    """Parse a config's text and apply the overrides. Its variables are not interpolated."""
    blank = Config(section_order=util.CONFIG_SECTION_ORDER)
    return blank.from_str(text, overrides=dict(overrides or {}), interpolate=False)


def build(config: Config) -> Language:
    """Return the pipeline that a config describes, with defaults filled in and no weights yet."""
    return util.load_model_from_config(config, auto_fill=True)


def leaves(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every value of a config under its dotted name."""
    if not isinstance(section, dict):
        yield prefix[:-1], section
        return
    for key, value in section.items():
        yield from leaves(value, f"{prefix}{key}.")


def has_custom_components(config: Mapping[str, Any]) -> bool:
    """Say whether a config names a factory or a layer that is not known to be spaCy's own."""
    for name, value in leaves(config.get("components", {})):
        if name.endswith(".factory") and value not in _FACTORIES:
            return True
        if name.endswith((".@architectures", ".@layers")) and not _is_trusted(value):
            return True
    return False


def _is_trusted(name: str) -> bool:
    """Say whether a registered name belongs to spaCy, its own plug-ins, or Thinc.

    Thinc's layers, such as a transformer's pooling, are registered without a prefix.
    """
    layers: Any = util.registry.layers
    is_thincs = name in layers and layers.get(name).__module__.startswith("thinc.layers.")
    return is_thincs or name.startswith(_TRUSTED)


def is_tokenizer_left_alone(config: Mapping[str, Any], code: Code) -> bool:
    """Say whether a config has the standard tokenizer, and no code that may use or change it.

    This is about building the pipeline, and not about initialising it.
    """
    named = {value for name, value in leaves(dict(config.get("nlp", {}))) if ".@" in name}
    is_standard = named - {"spacy.Vectors.v1"} == {STANDARD_TOKENIZER}
    return is_standard and not (code.source or has_custom_components(config))


def weigh_span_keys(nlp: Language) -> None:
    """Move the weights of the scores `spans_sc_*` to the keys that the components really have.

    spaCy weights those scores whatever the key is, and the dev score is then always 0. Weights
    that name a real key are the user's own, and stay.
    """
    blocks = nlp.config.interpolate()["components"]
    keys = set[str]()
    for name in nlp.pipe_names:
        if blocks[name].get("scorer") in [{"@scorers": scorer} for scorer in _SPAN_SCORERS]:
            keys.add(blocks[name].get("spans_key", "sc"))
        elif "spans_sc_f" in (nlp.get_pipe_meta(name).default_score_weights or ()):
            keys.add("sc")
    weights = nlp.config["training"]["score_weights"]

    def is_weighted(key: str) -> bool:
        return any(weights.get(f"spans_{key}_{measure}") for measure in "fpr")

    if not keys or not is_weighted("sc") or any(map(is_weighted, keys)):
        return
    for measure in "fpr":
        weight = weights.get(f"spans_sc_{measure}")
        weights[f"spans_sc_{measure}"] = None
        for key in sorted(keys):
            weights[f"spans_{key}_{measure}"] = weight and weight / len(keys)
    log.info(
        f"The dev score counts the spans under {', '.join(map(repr, sorted(keys)))}, because no "
        "component has the key 'sc' that training.score_weights names."
    )


def training_settings(nlp: Language) -> dict[str, Any]:
    """Return the `[training]` section with its functions made. Schedules in it start afresh."""
    section = nlp.config.interpolate()["training"]
    return util.registry.resolve(section, schema=ConfigSchemaTraining)


def without_secrets(config: str) -> str:
    """Return a config's text without credentials in URLs, and without settings named as secrets."""
    return _SECRET_SETTING.sub(r"\1 = (left out)", _URL_SECRETS.sub("", config))
