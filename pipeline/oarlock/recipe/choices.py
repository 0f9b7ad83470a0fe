"""The recipe that fits a corpus. Each choice has its reason, and stands in the config."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy
from thinc.api import Config

from oarlock.corpus.manifest import Corpus
from oarlock.corpus.views import has_lone_sentences
from oarlock.patches.internals import init_config
from oarlock.recipe.generate import components_for, generate_config
from oarlock.recipe.recipe import COSINE, LEAST_COSINE_WIDTH, cosine_model

SAMPLE = 5000
MANY_OVERLAPS = 0.05
LONGEST_SPAN = 60
MOST_SUGGESTED_SIZES = 6
FINDER_THRESHOLD = 0.05
"""It is low, because the spancat can reject a span that is suggested, but cannot add one."""
PARSER_SENTENCES = 6
ENTITY_SENTENCES = 3
SHALLOW_TOKENS = 200_000
ENTITY_EPOCHS, FEWEST_WORDS_SEEN = 50, 400_000
"""After so many epochs of a smaller corpus, and so many words, a new best dev score is luck."""
NETWORK_STEPS_PER_TOKEN, NETWORK_PATIENCE = 0.05, 600
BAG_BYTES = 16 << 20
MOST_COSINE_WIDTH = 96
_OF_BAG = re.compile(r"components\.textcat_multilabel\.model\.(length|ngram_size|no_output_layer)")
_INNER_END = re.compile(r"[^\W\d_]{3} ?[.!?] +[^\Wa-z\d_]")


@dataclass(frozen=True)
class RecipeOptions:
    """What the options ask of a generated config."""

    lang: str
    encoder: str | None = None
    vectors: str | None = None
    """The static vectors, under the name that the user has given."""
    transformer: bool = False
    """Whether to use spaCy's own choice of a transformer, for a GPU."""
    by_gradient: bool = False
    network: bool = False
    """Whether a classifier is to be spaCy's ensemble of a network and a bag of words."""
    bag: bool = False
    """Whether a linear classifier must be a bag of words, because its settings are overridden."""
    is_student: bool = False


def names_a_bag(settings: Iterable[str]) -> bool:
    """Say whether any of these settings is one that only a multi-label bag of words has."""
    return any(map(_OF_BAG.fullmatch, settings))


def choose(corpus: Corpus, options: RecipeOptions) -> tuple[Config, list[str]]:
    """Return the config that fits a corpus, and a sentence for each choice in it."""
    components = components_for(corpus)
    reasons: list[str] = []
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
        large["oarlock"] = section
        config = large
    elif options.vectors or options.network:
        _use_network(config, options, components)
    is_small = "transformer" not in config["components"] or bool(options.encoder)
    only_classifies = len(components) == 1 and components[0].startswith("textcat")
    needs_gradients = options.by_gradient or options.vectors or options.network
    if only_classifies and is_small and not needs_gradients:
        reasons.append(_use_solver(config, corpus, components[0], options.bag))
    elif options.network:
        _limit_network(config, corpus)
    elif "tok2vec" in config["components"] and not only_classifies:
        reasons += _regularise(config, corpus, components)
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
    """Return the fraction of the first documents' spans that start inside an earlier span."""
    labels = corpus.manifest["labels"]
    spans = sum(labels.get("spans.sc", {}).values())
    if spans <= sum(labels["ents"].values()):
        return 0.0
    total = overlapping = 0
    for group in _span_groups(corpus, "sc", SAMPLE):
        reached = 0
        for start, end in sorted((span["start"], span["end"]) for span in group):
            total += 1
            if start < reached:
                overlapping += 1
            reached = max(reached, end)
    return overlapping / max(total, 1)


def _span_groups(corpus: Corpus, key: str, docs: int) -> Iterator[list[dict[str, Any]]]:
    """Yield the spans that each of the first `docs` documents has under this key."""
    for row in islice(corpus.rows(["words", "spans"]), docs):
        for group in row.get("spans") or ():
            if group["name"] == key:
                yield group["spans"]


def _use_network(config: Config, options: RecipeOptions, components: list[str]) -> None:
    """Give the config a tok2vec, with any static vectors, and make its classifiers ensembles."""
    parts = config["components"]
    if "tok2vec" not in parts:
        parts["tok2vec"] = init_config(lang=options.lang, pipeline=["ner"])["components"]["tok2vec"]
        config["nlp"]["pipeline"].insert(0, "tok2vec")
    classifiers = [name for name in components if name.startswith("textcat")]
    for name in classifiers:
        larger = init_config(lang=options.lang, pipeline=[name], optimize="accuracy")
        parts[name] = larger["components"][name]
        parts[name]["model"]["linear_model"]["length"] = 1 << 15
    parts["tok2vec"]["model"]["embed"]["include_static_vectors"] = bool(options.vectors)


def _limit_network(config: Config, corpus: Corpus) -> None:
    """Shorten the training of a linear model's rival, which soon knows a few rows by heart."""
    training = config["training"]
    steps = max(int(NETWORK_STEPS_PER_TOKEN * corpus.tokens), NETWORK_PATIENCE)
    training.update(patience=NETWORK_PATIENCE, max_steps=min(steps, training["max_steps"]))


def _regularise(config: Config, corpus: Corpus, components: list[str]) -> list[str]:
    """Make spaCy's CNN hold up on words that it has not seen, and return the reasons."""
    config["training"]["dropout"] = 0.2
    config["training"]["optimizer"]["use_averages"] = True
    config["oarlock"]["hide_words"] = 1.0
    reasons = ["Averaged weights, and rare words hidden at times, because new text has new words."]
    if not config["oarlock"]["vectors"] and {"ner", "tagger", "morphologizer"} & set(components):
        config["oarlock"]["spelling_vectors"] = True
        reasons.append(
            "Vectors fitted on the words' spelling, because that tells of new words too."
        )
    if "ner" in components:
        config["oarlock"]["balance_recall"] = True
    if components == ["ner"] and corpus.tokens < SHALLOW_TOKENS:
        config["components"]["tok2vec"]["model"]["encode"]["depth"] = 2
        config["training"]["max_epochs"] = max(ENTITY_EPOCHS, FEWEST_WORDS_SEEN // corpus.tokens)
        reasons.append("Two layers, because more learn no more entities from this much data.")
    return reasons


def _use_solver(config: Config, corpus: Corpus, name: str, is_bag: bool) -> str:
    """Make the classifier a linear model that a solver fits, and return the reason."""
    part = config["components"][name]
    section = config["oarlock"]
    section["solver"] = "logistic" if section["encoder"] else "svm"
    section["cross_validate"] = True
    if section["encoder"]:
        pools = {f"use_reduce_{pool}": pool == "mean" for pool in ("first", "last", "max", "mean")}
        head = {"@architectures": "spacy.TextCatReduce.v1", "exclusive_classes": name == "textcat"}
        part["model"] = {**head, **pools, "nO": None, "tok2vec": part["model"]["tok2vec"]}
        return "A linear head on the frozen encoder, because fine-tuning is slow without a GPU."
    labels = len(corpus.manifest["labels"]["cats"])
    width = math.ceil((labels + LEAST_COSINE_WIDTH) / 16) * 16
    # A bag's scores grow with a text's length. That does no harm where only the best one counts.
    if name == "textcat_multilabel" and width <= MOST_COSINE_WIDTH and not is_bag:
        part["model"] = cosine_model(width, BAG_BYTES // (4 * width))
    else:
        exponent = (BAG_BYTES // (4 * labels)).bit_length() - 1
        part["model"]["length"] = 1 << min(max(exponent, 14), 19)
    return "A linear model fitted by a solver, because that is quick, and hard to beat."


def _cover_spans(config: Config, corpus: Corpus) -> str:
    """Have the spancat's suggester cover nearly all the spans' lengths, and return the reason."""
    part = config["components"]["spancat"]
    groups = _span_groups(corpus, part["spans_key"], 20 * SAMPLE)
    lengths = Counter(span["end"] - span["start"] for group in groups for span in group)
    ordered = sorted(lengths.elements()) or [1]
    ends = numpy.quantile(ordered, [0.002, 0.995], method="nearest")
    least, most = (int(min(max(end, 1), LONGEST_SPAN)) for end in ends)
    part["suggester"]["sizes"] = list(range(max(least - 1, 1), max(most, 3) + 1))
    sizes = part["suggester"]["sizes"]
    covered = sum(lengths[size] for size in sizes) / len(ordered)
    reason = f"Suggested spans of up to {sizes[-1]} tokens, because {covered:.1%} are that short."
    if len(sizes) <= MOST_SUGGESTED_SIZES or "tok2vec" not in config["components"]:
        return reason
    _use_span_finder(config, sizes[-1])
    return f"{reason} A span finder picks them, because trying all is slow."


def _use_span_finder(config: Config, longest: int) -> None:
    """Have the spancat label only the spans whose first and last tokens a span finder suggests."""
    spancat, pipeline = config["components"]["spancat"], config["nlp"]["pipeline"]
    key = spancat["spans_key"]
    spancat["suggester"] = {"@misc": "spacy.preset_spans_suggester.v1", "spans_key": key}
    config["components"]["span_finder"] = {
        "factory": "span_finder",
        "spans_key": key,
        "threshold": FINDER_THRESHOLD,
        "min_length": None,
        "max_length": longest,
        "scorer": None,  # Its scores would have the names of the spancat's.
        "model": {
            "@architectures": "spacy.SpanFinder.v1",
            "scorer": {"@layers": "spacy.LinearLogistic.v1", "nO": 2},
            "tok2vec": dict(spancat["model"]["tok2vec"]),
        },
    }
    pipeline.insert(pipeline.index("spancat"), "span_finder")
    config["training"]["annotating_components"] = ["tok2vec", "span_finder"]


def _run_length(corpus: Corpus, components: list[str]) -> int:
    """Return the most documents to join into one, which is 1 unless each is a lone sentence.

    Documents with categories are never joined, because their categories cannot be.
    """
    if "cats" in corpus.manifest["annotated"]:
        return 1
    if "sent_starts" in corpus.manifest["annotated"]:
        if not has_lone_sentences(corpus):
            return 1
        splits_sentences = "parser" in components or "senter" in components
        return PARSER_SENTENCES if splits_sentences else ENTITY_SENTENCES
    texts = [row["text"] for row in islice(corpus.rows(["text"]), SAMPLE)]
    with_several_sentences = [text for text in texts if _INNER_END.search(text)]
    are_lone = len(with_several_sentences) < 0.1 * len(texts)
    return ENTITY_SENTENCES if are_lone and corpus.tokens < 50 * corpus.docs else 1


def _has_room(model: dict[str, Any], corpus: Corpus, options: RecipeOptions) -> bool:
    """Say whether a model is wide enough for the labels, which may have become many more."""
    if model.get("@architectures") != COSINE:
        return True
    labels = len(corpus.manifest["labels"].get("cats", ()))
    room = model["tok2vec"]["embed"]["width"] - labels
    return room > LEAST_COSINE_WIDTH // 2 and not options.bag


def still_fits(before: Config, corpus: Corpus, options: RecipeOptions) -> bool:
    """Say whether a folder's generated config has been made for such data, and such options."""
    section = before.get("oarlock", {})
    parts = before["components"]
    made = set(before["nlp"]["pipeline"]) - {"tok2vec", "transformer", "span_finder"}
    if "ner" in made:
        # `choose` adds a spancat beside the NER, which `components_for` does not list.
        made.discard("spancat")
    needed = set(components_for(corpus))
    asked = before["nlp"]["lang"], section.get("encoder"), section.get("vectors")
    return (
        made == needed
        and asked == (options.lang, options.encoder, options.vectors)
        and not (section.get("solver") and options.by_gradient)
        and all(_has_room(part.get("model", {}), corpus, options) for part in parts.values())
        and not (options.is_student and "transformer" in parts)
        and not any("source" in part for part in parts.values())
    )
