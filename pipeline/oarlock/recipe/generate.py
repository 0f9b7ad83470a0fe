"""Configs that Oarlock writes: one for a corpus's annotations, or one that fine-tunes a model."""

from dataclasses import dataclass
from typing import Any

from spacy.language import Language
from thinc.api import Config

from oarlock.corpus.manifest import Corpus
from oarlock.errors import InputError
from oarlock.model.loading import ModelSpec
from oarlock.patches.internals import init_config
from oarlock.recipe.classes import is_single_label
from oarlock.recipe.recipe import NEEDS, is_annotated, label_kind

_COMPONENTS = {
    "tagger": ("tags",),
    "morphologizer": ("pos", "morphs"),
    "trainable_lemmatizer": ("lemmas",),
    "parser": ("deps",),
}
_GROWING = ("ner", "beam_ner", "parser", "beam_parser")
"""The output layer of these components takes new labels. Others are made afresh for them."""
_ALIKE = {"trainable_lemmatizer": "lemmatizer", "ner": "beam_ner", "parser": "beam_parser"}
_KEPT_SETTINGS = ("optimizer", "batcher", "dropout", "accumulate_gradient")


def components_for(corpus: Corpus) -> list[str]:
    """Return the components that can learn from a corpus's annotation, or raise if none can."""
    annotated = corpus.manifest["annotated"]
    labels = corpus.manifest["labels"]
    components = [name for name, kinds in _COMPONENTS.items() if set(kinds) & set(annotated)]
    if labels.get("ents"):
        components.append("ner")
    elif span_keys(corpus):
        components.append("spancat")
    if labels.get("cats"):
        components.append("textcat" if is_single_label(corpus) else "textcat_multilabel")
    if not components and "sent_starts" in annotated:
        components.append("senter")
    if not components:
        raise InputError(
            "The training data has no labels to learn from. If they are in a column that was not "
            "recognised, name it with --label-column. If each folder is a class, and each file "
            "a document, use --format folders."
        )
    return components


def span_keys(corpus: Corpus) -> list[str]:
    """Return the keys of a corpus's span groups, such as "sc"."""
    kinds = corpus.manifest["labels"]
    return [kind.removeprefix("spans.") for kind in kinds if kind.startswith("spans.")]


def generate_config(
    lang: str, components: list[str], corpus: Corpus, transformer: bool = False
) -> Config:
    """Return spaCy's efficiency config for these components, with the corpus's span key.

    With `transformer` it is spaCy's config for a GPU, which has a transformer if spaCy knows one
    for `lang`.
    """
    config = init_config(lang=lang, pipeline=components, optimize="efficiency", gpu=transformer)
    config["training"]["batcher"]["discard_oversize"] = False
    if "spancat" in components and "sc" not in (keys := span_keys(corpus)):
        config["components"]["spancat"]["spans_key"] = keys[0]
        weights = config["training"]["score_weights"]
        weights[f"spans_{keys[0]}_f"] = weights["spans_sc_f"]
        weights.update(dict.fromkeys(("spans_sc_f", "spans_sc_p", "spans_sc_r")))
    return config


@dataclass(frozen=True)
class FineTuning:
    """A config that fine-tunes a base model, and which components it trains or makes afresh."""

    config: Config
    trained: list[str]
    fresh: list[str]
    absent_labels: tuple[str, ...]
    """The base knows these entity labels, and the data lacks them."""


def fine_tuning(model: ModelSpec, corpus: Corpus) -> FineTuning:
    """Plan the fine-tuning of a base model on a corpus.

    Components that the corpus has annotation for are trained, missing ones are added, and the
    others are frozen.
    """
    base = model.build()
    factories = {name: base.get_pipe_meta(name).factory for name in base.pipe_names}
    taught = [
        name
        for name, factory in factories.items()
        if factory in NEEDS
        and factory != "entity_linker"
        and is_annotated(factory, base.get_pipe(name), corpus)
    ]
    remade = [name for name in taught if _has_new_labels(base, name, corpus)]
    present = set(factories.values())
    if any("textcat" in factories[name] for name in taught):
        present.add("textcat")
    added = []
    for factory in components_for(corpus):
        equivalents = {factory, _ALIKE.get(factory), factory.removesuffix("_multilabel")}
        if equivalents.isdisjoint(present):
            added.append(factory)
    components: dict[str, Any] = {name: {"source": model.name} for name in base.component_names}
    components.update({name: {"factory": factories[name]} for name in remade})
    components.update({factory: {"factory": factory} for factory in added})
    for name in remade:
        settings = base.get_pipe(name).cfg  # type: ignore[attr-defined]
        if "spans_key" in settings:
            components[name]["spans_key"] = settings["spans_key"]
    trained = [*taught, *added]
    for name, pipe in base.pipeline:
        listeners = set(getattr(pipe, "listening_components", ())) - set(remade)
        if listeners and listeners <= set(taught):
            trained.append(name)
            continue
        # Changing a shared layer would spoil its frozen listeners, so the others get a copy.
        for listener in listeners & set(taught):
            components[listener]["replace_listeners"] = ["model.tok2vec"]

    config = _skeleton(base, model, corpus)
    config["components"] = components
    config["nlp"]["pipeline"] = list(components)
    config["training"]["frozen_components"] = [name for name in components if name not in trained]
    config["training"]["score_weights"] = _unweighted(base, trained)
    ners: list[Any] = [
        base.get_pipe(name) for name in taught if NEEDS[factories[name]] == ("ents",)
    ]
    known = {label for ner in ners for label in ner.labels}
    absent = known - set(corpus.manifest["labels"].get("ents", ()))
    return FineTuning(config, trained, [*remade, *added], tuple(sorted(absent)))


def _has_new_labels(base: Language, name: str, corpus: Corpus) -> bool:
    """Say whether the corpus has labels for which a component must be made afresh."""
    factory = base.get_pipe_meta(name).factory
    pipe: Any = base.get_pipe(name)
    if factory in _GROWING:
        return False
    if factory == "morphologizer":
        return _has_new_morphology(pipe, corpus)
    if factory in ("trainable_lemmatizer", "span_finder", "senter"):
        return False
    labels = corpus.manifest["labels"].get(label_kind(factory, pipe), ())
    return not set(labels) <= set(pipe.labels)


def _has_new_morphology(morphologizer: Any, corpus: Corpus) -> bool:
    """Say whether a token's part of speech and features together are none of its labels."""
    met = set()
    for row in corpus.rows(["words", "pos", "morphs"]):
        missing = [None] * len(row["words"])
        for pos, morph in zip(row.get("pos") or missing, row.get("morphs") or missing, strict=True):
            met.add((pos or "", morph or ""))
    known = {frozenset(label.split("|")) for label in morphologizer.labels}
    for pos, morph in met:
        features = {*morph.split("|"), f"POS={pos}"} - {"", "POS="}
        if features and frozenset(features) not in known:
            return True
    return False


def _skeleton(base: Language, model: ModelSpec, corpus: Corpus) -> Config:
    """Return a config with the base's tokenizer, vocabulary and main training settings."""
    config = generate_config(str(base.lang), ["ner"], corpus)
    base_config = base.config.interpolate()
    config["nlp"] = base_config["nlp"]
    config["training"].update({name: base_config["training"][name] for name in _KEPT_SETTINGS})
    batcher = config["training"]["batcher"]
    if "discard_oversize" in batcher:
        batcher["discard_oversize"] = False
    config["initialize"]["components"] = {}
    config["initialize"]["before_init"] = {
        "@callbacks": "spacy.copy_from_base_model.v1",
        "tokenizer": model.name,
        "vocab": model.name,
    }
    return config


def _unweighted(base: Language, trained: list[str]) -> dict[str, None]:
    """Return a weight of None for each score that only frozen components give.

    Such scores must not pick the best model.
    """
    scores = {
        name: set(base.get_pipe_meta(name).default_score_weights or ())
        for name in base.component_names
    }
    of_trained: set[str] = set()
    for name in trained:
        if name in scores:
            of_trained |= scores[name]
        else:
            # A component that has been added is named for its factory.
            of_trained |= set(base.get_factory_meta(name).default_score_weights or ())
    of_base = {score for own in scores.values() for score in own}
    return dict.fromkeys(sorted(of_base - of_trained))
