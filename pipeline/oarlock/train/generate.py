"""A config for the annotations that a corpus has, from spaCy's own generator."""

from spacy.cli.init_config import init_config
from thinc.api import Config

from oarlock.corpus.manifest import Corpus
from oarlock.errors import InputError

_COMPONENTS = {
    "tagger": ("tags",),
    "morphologizer": ("pos", "morphs"),
    "trainable_lemmatizer": ("lemmas",),
    "parser": ("deps",),
}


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
            "recognised, name it with --label-column."
        )
    return found


def span_keys(corpus: Corpus) -> list[str]:
    return [
        kind[len("spans.") :] for kind in corpus.manifest["labels"] if kind.startswith("spans.")
    ]


def generate_config(lang: str, components: list[str], corpus: Corpus) -> Config:
    config = init_config(lang=lang, pipeline=components, optimize="efficiency")
    if "spancat" in components and "sc" not in (keys := span_keys(corpus)):
        config["components"]["spancat"]["spans_key"] = keys[0]
        weights = config["training"]["score_weights"]
        weights[f"spans_{keys[0]}_f"] = weights["spans_sc_f"]
        weights.update(dict.fromkeys(("spans_sc_f", "spans_sc_p", "spans_sc_r")))
    return config
