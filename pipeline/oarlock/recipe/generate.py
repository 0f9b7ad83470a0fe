"""Configs that Oarlock writes: one for a corpus's annotations, or one that fine-tunes a model."""

from dataclasses import dataclass
from typing import Any

from spacy.language import Language
from thinc.api import Config

from oarlock.corpus.manifest import Corpus
from oarlock.errors import InputError
from oarlock.model.loading import ModelSpec
from oarlock.patches.internals import init_config
from oarlock.recipe.recipe import NEEDS, is_annotated, label_kind

_COMPONENTS = {
    "tagger": ("tags",),
    "morphologizer": ("pos", "morphs"),
    "trainable_lemmatizer": ("lemmas",),
    "parser": ("deps",),
}
_GROWING = ("ner", "beam_ner", "parser", "beam_parser")
"""Components whose output layer takes new labels. Others are made afresh for them."""
_ALIKE = {"trainable_lemmatizer": "lemmatizer", "ner": "beam_ner", "parser": "beam_parser"}
_KEPT_SETTINGS = ("optimizer", "batcher", "dropout", "accumulate_gradient")


def components_for(corpus: Corpus) -> list[str]:
    annotated, labels = corpus.manifest["annotated"], corpus.manifest["labels"]
    found = [name for name, kinds in _COMPONENTS.items() if set(kinds) & set(annotated)]
    if labels.get("ents"):
        found.append("ner")
    elif span_keys(corpus):
        found.append("spancat")
    if cats := labels.get("cats"):
        exclusive = corpus.manifest["exclusive_cats"] and len(cats) > 1
        found.append("textcat" if exclusive else "textcat_multilabel")
    if not found and "sent_starts" in annotated:
        found.append("senter")
    if not found:
        raise InputError(
            "The training data has no labels to learn from. If they are in a column that was not "
            "recognised, name it with --label-column. If each folder is a class, and each file "
            "a document, use --format folders."
        )
    return found


def span_keys(corpus: Corpus) -> list[str]:
    return [
        kind[len("spans.") :] for kind in corpus.manifest["labels"] if kind.startswith("spans.")
    ]


def generate_config(
    lang: str, components: list[str], corpus: Corpus, transformer: bool = False
) -> Config:
    """With `transformer` it is spaCy's for a GPU, which has one if spaCy knows one for `lang`."""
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
    config: Config
    trained: list[str]
    fresh: list[str]
    absent_labels: tuple[str, ...]
    """Entity labels that the base knows and the data lacks."""


def fine_tuning(model: ModelSpec, corpus: Corpus) -> FineTuning:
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
    kinds = {*factories.values(), *("textcat" for name in taught if "textcat" in factories[name])}
    added = [
        factory
        for factory in components_for(corpus)
        if not {factory, _ALIKE.get(factory), factory.removesuffix("_multilabel")} & kinds
    ]
    components: dict[str, Any] = {name: {"source": model.name} for name in base.component_names}
    components.update({name: {"factory": factories[name]} for name in remade})
    components.update({factory: {"factory": factory} for factory in added})
    for name in remade:
        if "spans_key" in (settings := base.get_pipe(name).cfg):  # type: ignore[attr-defined]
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
    absent = {label for ner in ners for label in ner.labels} - set(
        corpus.manifest["labels"].get("ents", ())
    )
    return FineTuning(config, trained, [*remade, *added], tuple(sorted(absent)))


def _has_new_labels(base: Language, name: str, corpus: Corpus) -> bool:
    factory = base.get_pipe_meta(name).factory
    pipe: Any = base.get_pipe(name)
    if factory in _GROWING:
        return False
    if factory == "morphologizer":
        met = {
            (pos or "", morph or "")
            for row in corpus.rows(["words", "pos", "morphs"])
            for pos, morph in zip(
                *(row.get(c) or [None] * len(row["words"]) for c in ("pos", "morphs")), strict=True
            )
        }
        known = {frozenset(label.split("|")) for label in pipe.labels}
        wanted = ({*morph.split("|"), f"POS={pos}"} - {"", "POS="} for pos, morph in met)
        return any(features and frozenset(features) not in known for features in wanted)
    if factory in ("trainable_lemmatizer", "span_finder", "senter"):
        return False
    return not set(corpus.manifest["labels"].get(label_kind(factory, pipe), ())) <= set(pipe.labels)


def _skeleton(base: Language, model: ModelSpec, corpus: Corpus) -> Config:
    config, theirs = generate_config(str(base.lang), ["ner"], corpus), base.config.interpolate()
    config["nlp"] = theirs["nlp"]
    config["training"].update({name: theirs["training"][name] for name in _KEPT_SETTINGS})
    if "discard_oversize" in (batcher := config["training"]["batcher"]):
        batcher["discard_oversize"] = False
    config["initialize"]["components"] = {}
    config["initialize"]["before_init"] = {
        "@callbacks": "spacy.copy_from_base_model.v1",
        "tokenizer": model.name,
        "vocab": model.name,
    }
    return config


def _unweighted(base: Language, trained: list[str]) -> dict[str, None]:
    """The scores that only frozen components give. They must not pick the best model."""
    scores = {
        name: set(base.get_pipe_meta(name).default_score_weights or ())
        for name in base.component_names
    }
    ours = set().union(*(keys for name, keys in scores.items() if name in trained))
    for factory in set(trained) - set(scores):
        ours |= set(base.get_factory_meta(factory).default_score_weights or ())
    return dict.fromkeys(sorted(set().union(*scores.values()) - ours))
