"""The user's config, checked and tied to its data before any rank starts."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any

from spacy import util
from spacy.language import Language
from thinc.api import Config

from oarlock import log, spec
from oarlock.corpus.manifest import Corpus
from oarlock.errors import InputError
from oarlock.model.code import Code
from oarlock.model.config import (
    blamed_on,
    build,
    is_tokenizer_left_alone,
    leaves,
    load_config,
    training_settings,
    weigh_span_keys,
)
from oarlock.model.loading import TokenizerSpec
from oarlock.patches.special_cases import without_special_cases
from oarlock.recipe.custom_readers import CustomReaders
from oarlock.storage.location import Location

ROLES = ("train", "dev")
NEEDS = {
    "ner": ("ents",),
    "beam_ner": ("ents",),
    "entity_linker": ("ents",),
    "tagger": ("tags",),
    "morphologizer": ("pos", "morphs"),
    "trainable_lemmatizer": ("lemmas",),
    "parser": ("deps",),
    "beam_parser": ("deps",),
    "senter": ("sent_starts", "deps"),
    "textcat": ("cats",),
    "textcat_multilabel": ("cats",),
    "spancat": ("spans",),
    "spancat_singlelabel": ("spans",),
    "span_finder": ("spans",),
}
"""For each kind of component, the annotations that it can learn from."""
_SECTION: dict[str, Any] = {
    **dict.fromkeys(("solver", "encoder", "vectors"), str | None),
    **dict.fromkeys(("real_text", "balance_recall", "cross_validate", "spelling_vectors"), bool),
    "sentences": int,
    "hide_words": int | float,
}
"""The settings of a config's `[oarlock]`, which spaCy passes over."""
_LENGTH_BATCHERS = (
    "spacy.batch_by_words.v1",
    "spacy.batch_by_padded.v1",
    "spacy.batch_by_sequence.v1",
)
BAG, COSINE = "spacy.TextCatBOW.v3", "spacy.TextCatParametricAttention.v1"
"""The architectures in which a solver can store a classifier of words."""
LEAST_COSINE_WIDTH = 27
"""Such a network needs this many dimensions beyond one for each label."""
_STANDARD_READERS = ("spacy.Corpus.v1", "oarlock.Corpus.v1")


def corpus_block(config: Config, role: str) -> dict[str, Any]:
    """Return the interpolated block that reads the train or dev data, or {} if it is no block."""
    whole = config.interpolate()
    block = util.dot_to_object(whole, whole["training"][f"{role}_corpus"])
    return block if isinstance(block, dict) else {}


def reads_documents_as_they_are(config: Config, role: str) -> bool:
    """Say whether the settings of a role's reader make exactly one example of each document."""
    block = corpus_block(config, role)
    return not any(map(block.get, ("augmenter", "gold_preproc", "limit", "max_length")))


def cosine_model(width: int, rows: int) -> dict[str, Any]:
    """Return the settings of the network in which a solver stores a multi-label classifier."""
    embed = {"attrs": ["LOWER"], "rows": [rows], "include_static_vectors": False}
    encode = {"depth": 1, "window_size": 1, "maxout_pieces": 3}
    tok2vec = {
        "@architectures": "spacy.Tok2Vec.v2",
        "embed": {"@architectures": "spacy.MultiHashEmbed.v2", "width": width, **embed},
        "encode": {"@architectures": "spacy.MaxoutWindowEncoder.v2", "width": width, **encode},
    }
    return {"@architectures": COSINE, "exclusive_classes": False, "nO": None, "tok2vec": tok2vec}


@dataclass(frozen=True)
class Recipe:
    """A checked config, with the pipeline that it describes and the user's code that it needs."""

    config: Config
    nlp: Language
    """The pipeline is built, but not initialised. Only `tokenizing` has all of its tokenizer."""
    code: Code
    unscored: tuple[str, ...] = ()
    """The dev set's scores leave out these entity labels."""
    own: CustomReaders = field(default_factory=CustomReaders)
    cross_validates: bool = False
    """Whether its solver learns the held-out dev set too, once folds or that set have scored it."""

    @property
    def tokenizer(self) -> TokenizerSpec:
        """The config's tokenizer, described for the workers."""
        return TokenizerSpec.from_config(self.config, self.code)

    @property
    def tokenizing(self) -> Language:
        """The pipeline, once its tokenizer has the special cases that checking did without."""
        tokenizer: Any = self.nlp.tokenizer
        if is_tokenizer_left_alone(self.config, self.code) and not tokenizer.rules:
            tokenizer.rules = self.nlp.Defaults.tokenizer_exceptions
        return self.nlp

    @property
    def roles_read_by_oarlock(self) -> list[str]:
        """Which of train and dev have a standard reader, in whose place Oarlock reads the data."""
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
    def weights(self) -> dict[str, float]:
        """The `score_weights` that make up the dev score, without those that are zero."""
        stated = self.nlp.config.interpolate()["training"]["score_weights"]
        return {name: weight for name, weight in stated.items() if weight}

    @property
    def solver(self) -> str | None:
        """The solver that fits a linear model, or None if training takes gradient steps."""
        return self.config.get("oarlock", {}).get("solver")

    @property
    def trains_only_bags(self) -> bool:
        """Whether every trained component is a bag-of-words classifier."""
        values = dict(leaves(self.nlp.config.interpolate()["components"]))
        return all(
            ".TextCatBOW." in values.get(f"{name}.model.@architectures", "")
            for name in self.trained
        )

    def path_of(self, role: str) -> str:
        """Return the config's path of the train or dev data, or raise if it has none."""
        path = corpus_block(self.config, role).get("path")
        if not path:
            raise InputError(f"The config has no {role} data. Give it with --paths.{role}.")
        return str(path)


def load_recipe(
    file: spec.File,
    options: spec.TrainingOptions,
    code: Code,
    paths: Mapping[str, str] | None = None,
) -> Recipe:
    """Load a config file, apply the options to it, and check it by building its pipeline.

    `paths` fill in those entries of `[paths]` that the config has.
    """
    code.load()
    config = load_config(file, options.overrides)
    if options.asks_for_gradients and config.get("oarlock", {}).pop("solver", None):
        log.info("Training by gradient steps, and not with the config's solver, as options ask.")
    for name, path in (paths or {}).items():
        if name in config.get("paths", ()):
            config["paths"][name] = path
    with log.phase("Checking the config"), blamed_on(file):
        with without_special_cases(is_tokenizer_left_alone(config, code)):
            nlp = build(config.copy())
        weigh_span_keys(nlp)
        settings = training_settings(nlp)
        # Defaults are written out, but not for components: that would undo their `source`.
        filled = config.copy()
        for section in ("paths", "system", "corpora", "training", "initialize"):
            filled[section] = nlp.config[section]
        if options.batch_scale != 1:
            _scale_batches(filled, options.batch_scale)
            nlp.config["training"] = filled["training"]
        for name in ("frozen_components", "annotating_components"):
            if unknown := set(settings[name]) - set(nlp.component_names):
                raise ValueError(f"training.{name} names {sorted(unknown)}, not in the pipeline.")
        for name in ("eval_frequency", "accumulate_gradient"):
            if settings[name] < 1:
                raise ValueError(f"training.{name} must be 1 or more.")
        for role in ROLES:
            corpus_block(filled, role)  # This raises if the config lacks the block.
        _check_section(nlp)
    return Recipe(filled, nlp, code)


def _check_section(nlp: Language) -> None:
    """Raise if `[oarlock]` has a bad setting, or a solver that cannot fit the pipeline."""
    section = nlp.config.get("oarlock", {})
    for name, value in section.items():
        if not isinstance(value, _SECTION.get(name, ())):
            raise ValueError(
                f"oarlock.{name} = {value!r} is no setting. See the manual's [oarlock]."
            )
    if section.get("sentences", 1) < 1:
        raise ValueError("oarlock.sentences must be 1 or more.")
    if section.get("hide_words", 0) < 0:
        raise ValueError("oarlock.hide_words must be 0 or more.")
    if section.get("spelling_vectors") and not _can_take_spelling_vectors(nlp.config):
        raise ValueError(
            "oarlock.spelling_vectors needs a shared tok2vec with MultiHashEmbed, no other "
            "vectors, and the standard reader. Give --oarlock.spelling_vectors false."
        )
    if solver := section.get("solver"):
        model = nlp.config["components"][nlp.pipe_names[-1]].get("model", {})
        pools = [name for name, is_on in model.items() if name.startswith("use_reduce") and is_on]
        is_bag = model.get("@architectures") == BAG and not model["no_output_layer"]
        embed = model.get("tok2vec", {}).get("embed", {})
        is_cosine = model == cosine_model(embed.get("width"), embed.get("rows", [0])[0])
        is_head = pools == ["use_reduce_mean"] and nlp.pipe_names[:-1] == ["transformer"]
        is_linear = ((is_bag or is_cosine) and len(nlp.pipeline) == 1) or is_head
        if solver not in ("svm", "logistic") or not is_linear:
            raise ValueError(
                "oarlock.solver is svm or logistic. It fits a lone TextCatBOW.v3, a generated "
                "TextCatParametricAttention.v1, or a TextCatReduce.v1 of the mean on a transformer."
            )


def _can_take_spelling_vectors(config: Config) -> bool:
    whole = config.interpolate()
    embed = whole["components"].get("tok2vec", {}).get("model", {}).get("embed", {})
    return (
        ".MultiHashEmbed." in embed.get("@architectures", "")
        and not whole["initialize"]["vectors"]
        and corpus_block(config, "train").get("@readers") in _STANDARD_READERS
    )


def with_path(config: Config, role: str, path: str) -> Config:
    """Return a copy of the config in which `paths.ROLE` is this path."""
    changed = config.copy()
    changed["paths"][role] = path
    return changed


def with_files(recipe: Recipe, data: spec.Data) -> Recipe:
    """Tie a run's files to the config's custom readers, and refuse what could not reach them."""
    config = recipe.config
    inputs = data.inputs()
    files, unread = {}, set()
    streams = config.interpolate()["training"]["max_epochs"] < 0
    read_by_user = set(ROLES) - set(recipe.roles_read_by_oarlock)
    for role in sorted(read_by_user & set(inputs)):
        own = f"The config's own reader reads the {role} data"
        for option in fields(data):
            if option.metadata.get("edits") and getattr(data, option.name):
                raise InputError(f"{own}, so {spec.flag_of(option)} has no effect. Leave it out.")
        if role == "train" and streams and "dev" not in inputs:
            raise InputError(f"{own} as a stream, so none can be held out. Give --dev.")
        block = corpus_block(config, role)
        if corpus_block(with_path(config, role, "other"), role) == block:
            if _places_in(block) >= set(map(Location.of, inputs[role])):
                continue
            unread.add(role)
            log.warning(f"{own}, and not from --{role}: it does not refer to ${{paths.{role}}}.")
        elif len(inputs[role]) > 1:
            if role == "train" and streams:
                raise InputError(f"{own} as a stream, which may never end. Give it one path.")
            files[role] = inputs[role]
    return replace(recipe, own=CustomReaders(files, reads_elsewhere="train" in unread))


def _places_in(block: dict[str, Any]) -> set[Location]:
    """Return the files and folders that a reader's settings may name."""
    places = set()
    for _, value in leaves(block):
        for one in value if isinstance(value, list) else [value]:
            if isinstance(one, str) and one:
                with suppress(InputError):
                    places.add(Location.of(one))
    return places


def needs_only_lengths(batcher: Mapping[str, Any]) -> bool:
    """Say whether a batcher is one of spaCy's that looks only at the examples' lengths."""
    return batcher.get("@batchers") in _LENGTH_BATCHERS and not batcher.get("get_length")


def _scale_batches(config: Any, factor: float) -> None:
    """Change the batcher's size in the config itself, so that the model records its recipe."""
    size = config.interpolate()["training"]["batcher"].get("size")

    def scaled(value: float) -> int:
        return max(round(value * factor), 1)

    if isinstance(size, int | float):
        size = scaled(size)
    elif isinstance(size, list):
        size = list(map(scaled, size))
    elif isinstance(size, dict) and size.get("@schedules") in ("compounding.v1", "constant.v1"):
        size = dict(size)
        for key in ("start", "stop", "rate"):
            if key in size:
                size[key] = scaled(size[key])
    else:
        raise InputError(
            "--batch-scale needs a training.batcher.size that is a number, a list, or a constant "
            "or compounding schedule. Change the batcher in the config instead."
        )
    config["training"]["batcher"]["size"] = size


def label_kind(factory: str, pipe: Any) -> str:
    """Return the key of a component's labels in a corpus's manifest."""
    kind = NEEDS[factory][0]
    return f"spans.{pipe.cfg['spans_key']}" if kind == "spans" else kind


def is_annotated(factory: str, pipe: Any, corpus: Corpus) -> bool:
    """Say whether a corpus has annotation that a component can learn from."""
    kinds, manifest = NEEDS[factory], corpus.manifest
    if kinds[0] in ("ents", "spans", "cats"):
        return bool(manifest["labels"].get(label_kind(factory, pipe)))
    return any(kind in manifest["annotated"] for kind in kinds)
