"""Checks of the data against a recipe, which are made before any rank starts."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from spacy.language import Language
from spacy.tokens import Doc

from oarlock import log, spec
from oarlock.corpus.docs import to_doc, unannotated_doc
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.schema import DOC_COLUMNS, Row
from oarlock.corpus.views import SOURCE_COLUMNS, in_real_text
from oarlock.errors import InputError
from oarlock.evaluate.ceilings import ceilings, described, reach
from oarlock.model.code import LOADING
from oarlock.model.config import has_custom_components, leaves
from oarlock.model.loading import BY_CHARACTER
from oarlock.preprocess.language import has_uncut_words
from oarlock.recipe.recipe import NEEDS, ROLES, Recipe, is_annotated, label_kind
from oarlock.recipe.vectors import readers_of_vectors, require_vectors

HOPELESS = 0.5
"""A generated config is refused if its ceiling on recall is below this."""
FEW_UNCUT = 0.1
"""Under this share of documents, text that is not cut into words gets no warning."""
SAMPLE = 300
_CALLBACKS = ("before_init", "after_init")
_DTYPES = (".transformer_config.dtype", ".transformer_config.torch_dtype")


def check_training(recipe: Recipe, corpora: Mapping[str, Corpus]) -> list[str]:
    """Raise if the recipe cannot be trained on these corpora. Otherwise return the warnings."""
    used = {role: corpora[role] for role in recipe.roles_read_by_oarlock}
    _check_layers(recipe)
    if recipe.cross_validates:  # The dev set is then part of the training data, and is not scored.
        corpora = {role: corpus for role, corpus in corpora.items() if role != "dev"}
    return _check_labels(recipe, used) + overlaps(corpora) + _check_tokens(recipe, used)


def check_overrides(recipe: Recipe, overrides: Mapping[str, Any]) -> None:
    """Refuse an override that gives a path which the training would not use."""
    for name, value in overrides.items():
        if value and (cause := _why_unused(recipe, name)):
            raise InputError(f"--{name} has no effect, because {cause}, or leave it out.")


def _why_unused(recipe: Recipe, name: str) -> str | None:
    """Return why a setting that names a path is not used, with the remedy, or None if it may be."""
    config = recipe.config
    is_path = name.startswith("paths.") and name.removeprefix("paths.") not in ROLES
    if not (is_path or name in ("initialize.vectors", "initialize.init_tok2vec")):
        return None
    users = {name}
    if is_path:
        variables = (f"${{{name}}}", f"${{{name.replace('.', ':', 1)}}}", "${paths}")
        users = {
            setting
            for setting, value in leaves(dict(config))
            if any(variable in str(value) for variable in variables)
        }
    # Custom code can read any setting, and the vectors.
    has_callbacks = any(name.endswith(".@callbacks") for name, _ in leaves(dict(config)))
    if has_custom_components(recipe.nlp.config) or (has_callbacks and recipe.code.source):
        return None
    if not users:
        return f"the config does not refer to ${{{name}}}. Refer to it"
    if users == {"initialize.vectors"} and not readers_of_vectors(recipe.nlp):
        return (
            "no layer reads static vectors. Turn on include_static_vectors (in a HashEmbedCNN, "
            "pretrained_vectors)"
        )
    if users == {"initialize.init_tok2vec"} and not config.get("pretraining"):
        return "the config has no [pretraining] to say which layer takes the weights. Add it"
    return None


def _check_layers(recipe: Recipe) -> None:
    """Raise if a layer could not run as the config describes it."""
    whole = recipe.config.interpolate()
    for name, value in leaves(dict(whole)):
        if name.endswith(_DTYPES) and value not in (None, "auto", "float32"):
            raise InputError(
                f"{name} is {value}, and spaCy trains only float32 weights. Leave it out. "
                "--precision bf16 computes in bfloat16."
            )
    # Vectors that arrive while the pipeline is initialised are checked there.
    if not any(whole["initialize"][name] for name in ("vectors", *_CALLBACKS)):
        require_vectors(recipe.nlp)


def overlaps(corpora: Mapping[str, Corpus]) -> list[str]:
    """Return a warning for each of dev and test that has texts of the training data."""
    if "train" not in corpora:
        return []
    warnings = []
    for role, corpus in corpora.items():
        if role != "train" and (count := corpus.copies_in(corpora["train"])):
            warnings.append(
                f"{count:,} of {corpus.docs:,} {role} documents are also in the training data, "
                "which flatters the scores. Take them out of it, as `oarlock run` does."
            )
    return warnings


def check_gate(gate: spec.Gate, recipe: Recipe, corpora: Mapping[str, Corpus]) -> None:
    """Refuse a gate that could not judge this recipe, which would show only after the training."""
    if recipe.own.reads_elsewhere:
        raise InputError(
            "The config's own reader does not read --train, so the gate cannot tell which test "
            "texts are new to the model. Have the reader's settings refer to ${paths.train}."
        )
    weights = recipe.nlp.config["training"]["score_weights"]
    scores = [name for name in weights if "_per_" not in name]
    for name in filter(None, [gate.score, *gate.floors]):
        if name not in scores:
            raise InputError(f"The gate names the score {name!r}. Choose from {', '.join(scores)}.")
    known: set[str] = set()
    for corpus in corpora.values():
        for labels in corpus.manifest["labels"].values():
            known.update(labels)
    if unknown := sorted(set(gate.label_floors) - known):
        raise InputError(f"gate.label_floors names {unknown[0]!r}, which the data does not have.")


def _check_labels(recipe: Recipe, corpora: Mapping[str, Corpus]) -> list[str]:
    """Raise if a component has nothing to learn from, and warn of what dev cannot score."""
    nlp = recipe.nlp
    train, dev = corpora.get("train"), corpora.get("dev")
    if not (trained := recipe.trained):
        raise InputError("The config has no component to train. Add one, or unfreeze one.")
    warnings = []
    for name, pipe in trained.items():
        factory = nlp.get_pipe_meta(name).factory
        if factory not in NEEDS or train is None:
            continue
        kind = label_kind(factory, pipe)
        if not is_annotated(factory, pipe, train):
            has = ", ".join(train.manifest["annotated"]) or "no annotation"
            raise InputError(
                f"{name} has nothing to learn from: it needs {kind}, and the training data has "
                f"{has}. Remove it from the pipeline, or add it to training.frozen_components."
            )
        if dev is None:
            continue
        if not is_annotated(factory, pipe, dev):
            warnings.append(f"The dev set has no {kind}, so it cannot tell how good {name} is.")
        known = {label for label, count in train.manifest["labels"].get(kind, {}).items() if count}
        met = {label for label, count in dev.manifest["labels"].get(kind, {}).items() if count}
        if unknown := sorted(met - known - set(getattr(pipe, "labels", ()))):
            warnings.append(
                f"{name} cannot learn labels that only the dev set has: {', '.join(unknown)}."
            )
    return warnings


def _check_tokens(recipe: Recipe, corpora: Mapping[str, Corpus]) -> list[str]:
    """Warn of tokens that keep the model from learning, as the first training documents show."""
    train = corpora.get("train")
    if train is None:
        return []
    section = recipe.config.get("oarlock", {})
    columns = [*DOC_COLUMNS, *SOURCE_COLUMNS] if section.get("real_text") else DOC_COLUMNS
    first = map(in_real_text, islice(train.rows(columns), SAMPLE))
    rows = [row for row in first if len(row["text"]) < 20_000]
    only_classifies = set(train.manifest["annotated"]) <= {"cats"}
    # A transformer cuts a classifier's texts itself.
    has_encoder = any("transformer" in name for name in recipe.nlp.pipe_factories.values())
    uncut = (has_uncut_words(row["text"].split()) for row in rows)
    if only_classifies and (has_encoder or not any(uncut)):
        return []
    try:
        if (tokenizing := _tokenizing(recipe)) is None:
            return []
        docs = [unannotated_doc(tokenizing, row) for row in rows]
    except Exception as error:  # A tokenizer may work only once it has seen the examples.
        log.debug(log.traceback_of(error))
        return []
    warnings = [] if only_classifies else _check_ceilings(recipe, docs, rows)
    return warnings + _check_words(recipe, docs)


def _tokenizing(recipe: Recipe) -> Language | None:
    """Return a pipeline that has the trained model's tokenizer, or None if that cannot be known."""
    start = recipe.config["initialize"]
    if start["after_init"]:
        return None
    if not (start["before_init"] or any(start["tokenizer"].values())):
        return recipe.tokenizing
    if recipe.config["nlp"].get("after_pipeline_creation"):
        return None
    with LOADING:
        return recipe.tokenizer.build()


def _check_words(recipe: Recipe, docs: list[Doc]) -> list[str]:
    """Warn of text without spaces that the tokenizer leaves whole, or refuse a generated config."""
    uncut = [doc for doc in docs if has_uncut_words(token.text for token in doc)]
    share = len(uncut) / max(len(docs), 1)
    if share < FEW_UNCUT:
        return []
    example = max((token.text for token in uncut[0]), key=len)[:30]
    cause = (
        f"{share:.0%} of the first training texts are written without spaces, and the tokenizer "
        f"of {recipe.nlp.lang!r} does not cut them into words: {example} is one token."
    )
    remedy = (
        f"--lang ja for Japanese, --lang th for Thai, or --lang {BY_CHARACTER}, which makes each "
        "character of any script a token"
    )
    if not recipe.config.get("oarlock"):
        return [f"{cause} Give the config a tokenizer for their language."]
    if share > HOPELESS:
        raise InputError(f"{cause} Give {remedy}.")
    return [f"{cause} Train those texts apart, with {remedy}."]


def _check_ceilings(recipe: Recipe, docs: list[Doc], rows: list[Row]) -> list[str]:
    """Warn of a low ceiling on recall for these tokenized rows, or refuse a generated config."""
    section = recipe.config.get("oarlock", {})
    nlp = recipe.nlp
    try:
        golds = (to_doc(nlp.vocab, row) for row in rows)
        low = ceilings(reach(nlp, zip(docs, golds, strict=True)))
    except Exception as error:  # A suggester may work only once it is initialised.
        log.debug(log.traceback_of(error))
        return []
    for kind, share in low.items():
        if share < HOPELESS and section:
            if nlp.lang == "zh":
                remedy = "--nlp.tokenizer.segmenter jieba, after `pip install jieba`"
            else:
                remedy = "--lang, or a --config with another tokenizer"
            raise InputError(
                f"{described(kind, share)} The language is {nlp.lang!r}. Give {remedy}."
            )
    return [described(kind, share) for kind, share in low.items()]
