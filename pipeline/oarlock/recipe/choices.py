"""The recipe that fits a corpus. Each choice has its reason, and stands in the config."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy
from thinc.api import Config

from oarlock.corpus.manifest import Corpus
from oarlock.corpus.views import has_lone_sentences
from oarlock.patches.internals import init_config
from oarlock.recipe.generate import components_for, generate_config

SAMPLE = 5000
MANY_OVERLAPS = 0.05
LONGEST_SPAN = 60
PARSER_SENTENCES, ENTITY_SENTENCES = 6, 3
BAG_BYTES = 16 << 20
_INNER_END = re.compile(r"[^\W\d_]{3} ?[.!?] +[^\Wa-z\d_]")


@dataclass(frozen=True)
class RecipeOptions:
    """What the options ask of a generated config."""

    lang: str
    encoder: str | None = None
    vectors: str | None = None
    """As the user has named them."""
    transformer: bool = False
    """spaCy's own choice of one, for a GPU."""
    by_gradient: bool = False
    network: bool = False
    """A classifier is to be spaCy's ensemble of a network and a bag of words."""


def choose(corpus: Corpus, options: RecipeOptions) -> tuple[Config, list[str]]:
    """The config, and a sentence for each choice in it."""
    components, reasons = components_for(corpus), list[str]()
    if "ner" in components and (share := _overlaps(corpus)) >= MANY_OVERLAPS:
        components.insert(components.index("ner") + 1, "spancat")
        reasons.append(
            f"A spancat beside the NER, because {share:.0%} of the spans overlap another."
        )
    config = generate_config(options.lang, components, corpus, options.transformer)
    section: dict[str, Any] = {"encoder": options.encoder, "vectors": options.vectors}
    config["oarlock"] = section
    if options.encoder:
        large = generate_config("en", components, corpus, transformer=True)
        large["nlp"].update(lang=options.lang, tokenizer=config["nlp"]["tokenizer"])
        large["initialize"]["tokenizer"] = config["initialize"]["tokenizer"]
        large["components"]["transformer"]["model"]["name"] = options.encoder
        config, large["oarlock"] = large, section
    elif options.vectors or options.network:
        _use_network(config, options, components)
    is_small = "transformer" not in config["components"] or bool(options.encoder)
    only_classifies = len(components) == 1 and components[0].startswith("textcat")
    if (
        only_classifies
        and is_small
        and not (options.by_gradient or options.vectors or options.network)
    ):
        reasons.append(_use_solver(config, corpus, components[0]))
    if "spancat" in components:
        reasons.append(_cover_spans(config, corpus))
    if corpus.manifest.get("source_texts"):
        section["real_text"] = True
        reasons.append("The source's real text, because that is what the tokenizer will be given.")
    if (sentences := _run_length(corpus, components)) > 1:
        section["sentences"] = sentences
        reasons.append(f"Runs of up to {sentences} sentences, because each document is a lone one.")
    return config, reasons


def _overlaps(corpus: Corpus) -> float:
    labels = corpus.manifest["labels"]
    spans = sum(labels.get("spans.sc", {}).values())
    if spans <= sum(labels["ents"].values()):
        return 0.0
    total = crossing = 0
    for row in islice(corpus.rows(["words", "spans"]), SAMPLE):
        for group in (group for group in row.get("spans") or () if group["name"] == "sc"):
            reached = 0
            for start, end in sorted((span["start"], span["end"]) for span in group["spans"]):
                total, crossing, reached = (
                    total + 1,
                    crossing + (start < reached),
                    max(reached, end),
                )
    return crossing / max(total, 1)


def _use_network(config: Config, options: RecipeOptions, components: list[str]) -> None:
    parts = config["components"]
    if "tok2vec" not in parts:
        parts["tok2vec"] = init_config(lang=options.lang, pipeline=["ner"])["components"]["tok2vec"]
        config["nlp"]["pipeline"].insert(0, "tok2vec")
    for name in (name for name in components if name.startswith("textcat")):
        larger = init_config(lang=options.lang, pipeline=[name], optimize="accuracy")
        parts[name] = larger["components"][name]
        parts[name]["model"]["linear_model"]["length"] = 1 << 15
    parts["tok2vec"]["model"]["embed"]["include_static_vectors"] = bool(options.vectors)


def _use_solver(config: Config, corpus: Corpus, name: str) -> str:
    part, section = config["components"][name], config["oarlock"]
    section["solver"] = "svm" if name == "textcat" and not section["encoder"] else "logistic"
    if section["encoder"]:
        pools = {f"use_reduce_{one}": one == "mean" for one in ("first", "last", "max", "mean")}
        head = {"@architectures": "spacy.TextCatReduce.v1", "exclusive_classes": name == "textcat"}
        part["model"] = {**head, **pools, "nO": None, "tok2vec": part["model"]["tok2vec"]}
        return "A linear head on the frozen encoder, because fine-tuning is slow without a GPU."
    most = BAG_BYTES // (4 * len(corpus.manifest["labels"]["cats"]))
    part["model"]["length"] = 1 << min(max(most.bit_length() - 1, 14), 19)
    return "A linear model fitted by a solver, because that is quick, and hard to beat."


def _cover_spans(config: Config, corpus: Corpus) -> str:
    part = config["components"]["spancat"]
    lengths = Counter(
        span["end"] - span["start"]
        for row in islice(corpus.rows(["words", "spans"]), 20 * SAMPLE)
        for group in row.get("spans") or ()
        for span in group["spans"]
        if group["name"] == part["spans_key"]
    )
    ordered = sorted(lengths.elements()) or [1]
    ends = numpy.quantile(ordered, [0.002, 0.995], method="nearest")
    least, most = (int(min(max(end, 1), LONGEST_SPAN)) for end in ends)
    part["suggester"]["sizes"] = list(range(max(least - 1, 1), max(most, 3) + 1))
    covered = sum(lengths[size] for size in part["suggester"]["sizes"]) / len(ordered)
    return f"Suggested spans of up to {max(most, 3)} tokens, because {covered:.1%} are that short."


def _run_length(corpus: Corpus, components: list[str]) -> int:
    """A document's categories cannot be joined."""
    if "cats" in corpus.manifest["annotated"]:
        return 1
    if "sent_starts" in corpus.manifest["annotated"]:
        splits = {"parser", "senter"} & set(components)
        return (
            (PARSER_SENTENCES if splits else ENTITY_SENTENCES) if has_lone_sentences(corpus) else 1
        )
    texts = [row["text"] for row in islice(corpus.rows(["text"]), SAMPLE)]
    are_lone = sum(bool(_INNER_END.search(text)) for text in texts) < 0.1 * len(texts)
    return ENTITY_SENTENCES if are_lone and corpus.tokens < 50 * corpus.docs else 1


def still_fits(before: Config, corpus: Corpus, options: RecipeOptions) -> bool:
    """Whether a folder's generated config has been made for such data, and such options."""
    section, parts = before.get("oarlock", {}), before["components"]
    made = set(before["nlp"]["pipeline"]) - {"tok2vec", "transformer"}
    needed = set(components_for(corpus))
    asked = before["nlp"]["lang"], section.get("encoder"), section.get("vectors")
    return (
        made - ({"spancat"} if "ner" in made else set()) == needed
        and asked == (options.lang, options.encoder, options.vectors)
        and not (section.get("solver") and options.by_gradient)
        and not any("source" in part for part in parts.values())
    )
