"""Scores over shards that equal spaCy's scorer on all the predictions at once."""

import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from numbers import Real
from typing import Any

import numpy
import spacy.scorer
from spacy.language import Language
from spacy.pipeline import EntityLinker, TextCategorizer
from spacy.scorer import PRFScore
from spacy.tokens import Doc
from spacy.training import Example

from oarlock import log
from oarlock.corpus.docs import to_doc, to_row
from oarlock.corpus.schema import ANNOTATIONS
from oarlock.errors import describe
from oarlock.evaluate import calibration
from oarlock.evaluate.categories import CategoryScoring, GoldCategories
from oarlock.evaluate.counts import RESAMPLES, CountTree, Estimate, ScoreCounts, Tally, add_into
from oarlock.predict.confidence import DocScores

_SUMS = {
    *("ner_score", "entity_ruler_score", "tagger_score", "morphologizer_score", "lemmatizer_score"),
    *("senter_score", "spancat_score", "span_finder_score", "attribute_ruler_score"),
}
_CATEGORIES = {"textcat_score", "textcat_multilabel_score"}
_GROUNDS = {
    "ents_": ("ents",),
    "spans_": ("spans",),
    "cats_": ("cats",),
    "tag_": ("tags",),
    "pos_": ("pos",),
    "morph_": ("morphs",),
    "lemma_": ("lemmas",),
    "dep_": ("deps",),
    "sents_": ("sent_starts", "deps"),
}
"""The annotation that each score needs. Without it, spaCy may still report 0 or 100."""
TOKENIZER = ""
_lock = threading.Lock()
RUNS = 100
MOST_DOCS = 64
"""Resamples are no larger than this, and their spread is scaled to the whole (m out of n)."""


class Scoring:
    """A pipeline's scorers, split into tallying some documents and scoring the sum of tallies."""

    def __init__(
        self,
        nlp: Language,
        fully_parsed: bool,
        unscored: Iterable[str] = (),
        annotated: Collection[str] = ANNOTATIONS,
        gold: GoldCategories | None = None,
    ) -> None:
        """Sort the pipeline's scorers by whether their scores are made of sums of counts.

        `fully_parsed` says that all gold tokens have heads, or that none has. `unscored` lists the
        entity labels to ignore.
        """
        self.nlp = nlp
        self._groundless = tuple(
            prefix for prefix, kinds in _GROUNDS.items() if not set(kinds) & set(annotated)
        )
        self.unscored = set(unscored)
        self._scorers: dict[str, Callable[[Sequence[Example]], Any]] = {}
        kinds = {}
        for name, part in [(TOKENIZER, nlp.tokenizer), *nlp.pipeline]:
            if hasattr(part, "score") and getattr(part, "scorer", True) is not None:
                self._scorers[name] = part.score
                kinds[name] = _builtin_name(part)
        sums = {*_SUMS, "tokenizer"}
        # spaCy's parser score carries unannotated positions over from one document to the next.
        if fully_parsed:
            sums.add("parser_score")
        countable = {*sums, "parser_score"}
        self._countable = [name for name, kind in kinds.items() if kind in countable]
        self._central = [name for name, kind in kinds.items() if kind not in sums | _CATEGORIES]
        # spaCy reports only the last text categorizer's scores.
        last = [name for name, pipe in nlp.pipeline if isinstance(pipe, TextCategorizer)]
        last = [name for name in last if name in kinds][-1:]
        self._categorizing = [name for name in last if kinds[name] in _CATEGORIES]
        self.categories: CategoryScoring | None = None
        if last:
            self.categories = CategoryScoring(nlp, nlp.get_pipe(last[0]), gold or GoldCategories())
        self.scores_categories = bool(self._categorizing)
        """Whether the scores of categories are made here, and not by a custom scorer."""
        self.opaque = [self._scorers[name] for name in self._central if name not in self._countable]
        """The scorers of which nothing is known but their result."""
        self.entity_scorer = None
        """The name of the NER, if only it and the tokenizer are scored, both by spaCy's scorers."""
        if list(kinds.values()) == ["tokenizer", "ner_score"]:
            self.entity_scorer = list(kinds)[1]
        # The entity linker predicts again while it scores.
        self._needs_tensor = any(isinstance(pipe, EntityLinker) for _, pipe in nlp.pipeline)

    def tally(
        self,
        examples: Sequence[Example],
        positions: Sequence[Any],
        seconds: float,
        each: Callable[[int, CountTree], None] | None = None,
        doc_scores: Sequence[DocScores] = (),
    ) -> Tally:
        """Return the tally of some examples, which took `seconds` to predict.

        `positions` sort the examples into the corpus's order. `each` is called with an example's
        index and its counts, once for each scorer that counts.
        """
        if self.unscored:
            for example in examples:
                kept = [ent for ent in example.x.ents if ent.label_ not in self.unscored]
                example.x.set_ents(kept)
        tally = Tally(words=sum(len(example.x) for example in examples), seconds=seconds)
        if doc_scores:
            marks = (scored.marks for scored in doc_scores)
            tally.confidence = calibration.count(examples, marks, self.unscored)
        for name in self._countable:
            score = self._scorers[name]
            is_sum = name not in self._central
            if each:
                for index, example in enumerate(examples):
                    counts = counted(score, [example])
                    each(index, counts)
                    add_into(tally.counts.setdefault(name, {}), counts if is_sum else {})
            elif is_sum:
                tally.counts[name] = counted(score, examples)
        if self.categories and examples:
            tally.categories = [(numpy.array(positions), self.categories.block_of(examples))]
        if self._central:
            placed = zip(positions, examples, strict=True)
            tally.pairs = [
                (position, self._pack(eg.x), self._pack(eg.y)) for position, eg in placed
            ]
        return tally

    def examples(self, total: Tally) -> list[Example]:
        """Return the examples for the scorers that are not sums, in the corpus's order."""
        pairs = sorted(total.pairs, key=lambda pair: pair[0])
        return [Example(self._unpack(x), self._unpack(y)) for _, x, y in pairs]

    def scores(self, total: Tally, examples: list[Example] | None = None) -> dict[str, Any]:
        """Return spaCy's scores for a tally. Give its `examples` if they are unpacked already."""
        if examples is None:
            examples = self.examples(total)
        scores: dict[str, Any] = {}
        for name, score in self._scorers.items():
            if self.categories and name in self._categorizing:
                own_scores = self.categories.scores([block for _, block in total.categories])
            elif name in self._central:
                own_scores = _plain(score(examples))
            else:
                own_scores = resolve(total.counts.get(name, {}))
            scores.update(own_scores)
            if score not in self.opaque:
                scores.update({key: None for key in own_scores if key.startswith(self._groundless)})
        scores["speed"] = total.words / max(total.seconds, 1e-9)
        return scores

    def central_scores(self, examples: list[Example]) -> dict[str, Any]:
        """Return the scores of those scorers that are not sums, on some of the examples."""
        results = (self._scorers[name](examples) for name in self._central if examples)
        return {key: _plain(value) for result in results for key, value in result.items()}

    def opaque_estimates(
        self, examples: list[Example], scores: dict[str, Any], weights: Iterable[str]
    ) -> dict[str, Estimate]:
        """Return estimates of the headline scores whose scorers give no counts."""
        named = {name: scores.get(name) for name in (*weights, "nel_score")}
        wanted = {name: value for name, value in named.items() if isinstance(value, int | float)}
        return _opaque_estimates(self.opaque, examples, wanted)

    def _pack(self, doc: Doc) -> dict[str, Any]:
        return {**to_row(doc), "tensor": doc.tensor if self._needs_tensor else None}

    def _unpack(self, packed: dict[str, Any]) -> Doc:
        doc = to_doc(self.nlp.vocab, packed)
        if packed["tensor"] is not None:
            doc.tensor = packed["tensor"]
        return doc


def _builtin_name(part: Any) -> str | None:
    """Return the name of a part's scoring function, if both it and the part are spaCy's own."""
    if not type(part).__module__.startswith("spacy."):
        return None
    if not hasattr(part, "scorer"):
        return "tokenizer" if type(part).__name__.endswith("Tokenizer") else None
    if getattr(part.scorer, "__module__", "").startswith("spacy.pipeline."):
        return getattr(part.scorer, "__name__", None)
    return None


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items()}
    return value.item() if isinstance(value, numpy.generic) else value


class _Counting(PRFScore):
    """Stands for the class behind spaCy's every precision, recall and F, to give their counts."""

    def __len__(self) -> int:
        return 1  # Whether anything was counted is decided for the whole, in `resolve`.

    @property
    def precision(self) -> Any:
        return ["precision", self.tp, self.fp, self.fn]

    @property
    def recall(self) -> Any:
        return ["recall", self.tp, self.fp, self.fn]

    @property
    def fscore(self) -> Any:
        return ["fscore", self.tp, self.fp, self.fn]


def counted(score: Callable[[Sequence[Example]], Any], examples: Sequence[Example]) -> CountTree:
    """Run one of spaCy's scorers, and return its result with `ScoreCounts` for each score."""
    with _lock:
        spacy.scorer.PRFScore = _Counting  # type: ignore[misc]
        try:
            return dict(score(examples))
        finally:
            spacy.scorer.PRFScore = PRFScore  # type: ignore[misc]


def resolve(tree: CountTree) -> dict[str, Any]:
    """Turn counts into scores. As in spaCy, a score for which nothing was counted is None."""
    return {key: _value(node) if _is_filled(node) else None for key, node in tree.items()}


def _is_filled(node: CountTree | ScoreCounts) -> bool:
    return any(map(_is_filled, node.values())) if isinstance(node, dict) else any(node[1:])


def _value(node: CountTree | ScoreCounts) -> Any:
    if isinstance(node, dict):
        return {key: _value(inner) for key, inner in node.items()}
    measure, tp, fp, fn = node
    return getattr(PRFScore(tp=tp, fp=fp, fn=fn), measure)


def _opaque_estimates(
    scorers: Iterable[Callable[[Sequence[Example]], Any]],
    examples: Sequence[Example],
    wanted: dict[str, float],
) -> dict[str, Estimate]:
    """Return estimates of the `wanted` scores, by running the scorers on small resamples.

    `wanted` holds the values of those scores on all the examples.
    """
    if not (wanted and examples):
        return {}
    estimates = {}
    size = min(len(examples), MOST_DOCS)
    drawn = numpy.random.default_rng(0).integers(len(examples), size=(RUNS, size))
    for score in scorers:
        runs: list[dict[str, Any]] = []
        try:
            for indices in drawn:
                runs.append(score([examples[index] for index in indices]))
                if not wanted.keys() & runs[0].keys():
                    break
        except Exception as error:
            log.warning(f"no interval from a scorer that failed on a resample: {describe(error)}")
            continue
        for name in wanted.keys() & runs[0].keys():
            results = [run.get(name) for run in runs]
            values = numpy.array([v if isinstance(v, Real) else numpy.nan for v in results])
            if not numpy.isnan(values).all():
                spread = (values - numpy.nanmean(values)) * (size / len(examples)) ** 0.5
                resampled = wanted[name] + numpy.resize(spread, RESAMPLES)
                estimates[name] = Estimate(wanted[name], resampled, docs=len(examples))
    return estimates
