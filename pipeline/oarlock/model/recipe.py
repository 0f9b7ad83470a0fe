"""The user's config, checked and tied to its data before any rank starts."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from spacy import util
from spacy.language import Language
from thinc.api import Config

from oarlock import progress
from oarlock.corpus.manifest import Corpus
from oarlock.errors import InputError
from oarlock.formats.sources import find_sources
from oarlock.model.code import Code
from oarlock.model.config import blamed_on, build, load_config, training_settings
from oarlock.model.loading import TokenizerSpec
from oarlock.preprocess.convert import Converter
from oarlock.preprocess.stage import Reading, as_corpus
from oarlock.runtime.cluster import Pool
from oarlock.storage.location import Location
from oarlock.trainer.batches import scale_batches

ROLES = ("train", "dev")
_STANDARD_READERS = ("spacy.Corpus.v1", "oarlock.Corpus.v1")
_TRUSTED = ("spacy.", "spacy-legacy.", "spacy-transformers.")
_FACTORIES = {
    *("tok2vec", "transformer", "tagger", "morphologizer", "trainable_lemmatizer", "lemmatizer"),
    *("senter", "sentencizer", "parser", "ner", "spancat", "spancat_singlelabel", "span_finder"),
    *(
        "textcat",
        "textcat_multilabel",
        "entity_linker",
        "attribute_ruler",
        "entity_ruler",
        "span_ruler",
    ),
}


def corpus_block(config: Config, role: str) -> dict[str, Any]:
    whole = config.interpolate()
    block = util.dot_to_object(whole, whole["training"][f"{role}_corpus"])
    return block if isinstance(block, dict) else {}


def leaves(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every value of a config under its dotted name."""
    if not isinstance(section, dict):
        yield prefix[:-1], section
        return
    for key, value in section.items():
        yield from leaves(value, f"{prefix}{key}.")


def has_custom_components(config: Config) -> bool:
    for name, value in leaves(config["components"]):
        if name.endswith(".factory") and value not in _FACTORIES:
            return True
        if name.endswith((".@architectures", ".@layers")) and not value.startswith(_TRUSTED):
            return True
    return False


@dataclass(frozen=True)
class Recipe:
    config: Config
    nlp: Language
    """Built but not initialised."""
    code: Code
    unscored: tuple[str, ...] = ()
    """Entity labels that the dev set's scores leave out."""

    @property
    def tokenizer(self) -> TokenizerSpec:
        return TokenizerSpec.from_config(self.config, self.code)

    @property
    def roles_read_by_oarlock(self) -> list[str]:
        readers = {role: corpus_block(self.config, role).get("@readers") for role in ROLES}
        return [role for role in ROLES if readers[role] in _STANDARD_READERS]

    @property
    def trained(self) -> dict[str, Any]:
        """The components that can learn and are not frozen, by name."""
        frozen = self.config.interpolate()["training"]["frozen_components"]
        return {
            name: pipe
            for name, pipe in self.nlp.pipeline
            if name not in frozen and getattr(pipe, "is_trainable", False)
        }

    @property
    def trains_only_bags(self) -> bool:
        values = dict(leaves(self.nlp.config.interpolate()["components"]))
        return all(
            ".TextCatBOW." in values.get(f"{name}.model.@architectures", "")
            for name in self.trained
        )

    def check_paths(self) -> None:
        for role in self.roles_read_by_oarlock:
            find_sources([self._path(role)])

    def read_data(self, output: Location, pool: Pool) -> dict[str, Corpus]:
        reading = Reading(Converter(self.tokenizer))
        return {
            role: as_corpus([self._path(role)], output / "corpus" / role, reading, pool)
            for role in self.roles_read_by_oarlock
        }

    def _path(self, role: str) -> str:
        path = corpus_block(self.config, role).get("path")
        if not path:
            raise InputError(f"The config has no {role} data. Give it with --paths.{role}.")
        return str(path)


def load_recipe(
    file: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None,
    code: Code,
    paths: Mapping[str, str] | None = None,
    batch_scale: float = 1,
) -> Recipe:
    """`paths` fill in those entries of `[paths]` that the config has."""
    given = {
        k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in (overrides or {}).items()
    }
    code.load()
    config = load_config(file, given)
    for name in set(paths or ()) & set(config.get("paths", ())):
        config["paths"][name] = (paths or {})[name]
    with progress.phase("Checking the config"), blamed_on(file):
        nlp = build(config.copy())
        settings = training_settings(nlp)
        # Defaults are written out, but not for components: that would undo their `source`.
        filled = config.copy()
        for section in ("paths", "system", "corpora", "training", "initialize"):
            filled[section] = nlp.config[section]
        if batch_scale != 1:
            scale_batches(filled, batch_scale)
            nlp.config["training"] = filled["training"]
        for name in ("frozen_components", "annotating_components"):
            if unknown := set(settings[name]) - set(nlp.component_names):
                raise ValueError(f"training.{name} names {sorted(unknown)}, not in the pipeline.")
        for name in ("eval_frequency", "accumulate_gradient"):
            if settings[name] < 1:
                raise ValueError(f"training.{name} must be 1 or more.")
        for role in ROLES:
            corpus_block(filled, role)
    return Recipe(filled, nlp, code)
