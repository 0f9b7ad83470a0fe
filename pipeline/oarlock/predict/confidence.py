"""How sure a pipeline is of each entity, span and category. Its predictions are not touched."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any

import numpy

from oarlock.accel import MOVE_PROBABILITIES
from oarlock.corpus.marks import CATS, ENTS, SPANS, Mark
from oarlock.model.device import on_host

if TYPE_CHECKING:
    from spacy.language import Language
    from spacy.tokens import Doc

CALIBRATION_VERSION = 1
DIGITS = 4
SOFTENING = 4
"""In training, raw scores' logits are divided by this, so that `DIGITS` tell the surest apart."""
_LEAST = 1e-15


@dataclass
class DocScores:
    """A model's confidence in its predictions for one document."""

    marks: list[Mark] = field(default_factory=list)
    doubt: float = 0.0
    """How near the model came to another decision anywhere in the document, from 0 to 1."""
    probabilities: dict[tuple[int, int, str], float] = field(default_factory=dict)
    """The probability of each entity that an NER has found.

    Later components may merge or replace those entities.
    """


def logit(score: float) -> float:
    """Return the log-odds of a probability. They are finite even for 0 and 1."""
    score = min(max(score, _LEAST), 1 - _LEAST)
    return math.log(score / (1 - score))


class Confidence:
    """The scores that a pipeline gives to its predictions, calibrated if it has a calibration."""

    def __init__(self, nlp: "Language", is_saved: bool) -> None:
        from spacy.pipeline import EntityRecognizer, MultiLabel_TextCategorizer, TextCategorizer

        stored = nlp.meta.get("oarlock", {}).get("calibration", {})
        self.fits = stored["fits"] if stored.get("version") == CALIBRATION_VERSION else {}
        """For each kind of mark, the slope and the offset of a logistic curve."""
        self.recognizers = {
            name for name, pipe in nlp.pipeline if isinstance(pipe, EntityRecognizer)
        }
        self._categorizers: list[tuple[Any, float | None]] = []
        """Each classifier's labels and threshold. One with exclusive classes has no threshold."""
        for _, pipe in nlp.pipeline:
            if isinstance(pipe, TextCategorizer):
                is_multilabel = isinstance(pipe, MultiLabel_TextCategorizer)
                threshold = pipe.cfg["threshold"] if is_multilabel else None
                self._categorizers.append((pipe.labels, threshold))
        self.kinds: list[str] = []
        """The kinds of mark that the model has scores for."""
        if self.recognizers:
            self.kinds.append(ENTS)
        if self._categorizers:
            self.kinds.append(CATS)
        for name in nlp.pipe_names:
            settings = nlp.get_pipe_config(name)
            if "spancat" in settings["factory"] and "spans_key" in settings:
                self.kinds.append(SPANS + settings["spans_key"])
        if not is_saved:
            self.fits = dict.fromkeys(self.kinds, (1 / SOFTENING, 0))
        thresholds = [threshold for _, threshold in self._categorizers]
        self.is_exclusive = thresholds == [None]
        """Whether the pipeline has exactly one classifier, whose classes are exclusive."""

    def describe(self) -> str:
        """Return a sentence on whether the scores are calibrated, or "" if there are none."""
        if not self.kinds:
            return ""
        raw = [kind for kind in self.kinds if kind not in self.fits]
        if not raw:
            return "Scores are calibrated on the model's dev set."
        return (
            f"The scores of {' and '.join(raw)} are raw: the model has no calibration for them, "
            "so they may be too sure."
        )

    def note_moves(
        self, ner: Any, docs: list["Doc"], presets: list[Any], doc_scores: list[DocScores]
    ) -> None:
        """Record the probability of each entity. Call this just after an NER has run.

        An entity's probability is that of the moves over it and beside it. `presets` holds the
        start and end of the entities that each document had before.
        """
        kept = [doc.user_data.pop(MOVE_PROBABILITIES, None) for doc in docs]
        moves = (
            _replayed(ner, docs) if any(probabilities is None for probabilities in kept) else kept
        )
        for doc, probabilities, preset, scored in zip(
            docs, moves, presets, doc_scores, strict=True
        ):
            for start, end in preset:
                probabilities[start:end] = [1.0] * (end - start)
            scored.doubt = max(scored.doubt, 1 - min(probabilities, default=1))
            for ent in doc.ents:
                if (ent.start, ent.end) not in preset:
                    around = probabilities[max(ent.start - 1, 0) : ent.end + 1]
                    scored.probabilities[ent.start_char, ent.end_char, ent.label_] = math.prod(
                        around
                    )

    def finish(self, doc: "Doc", scored: DocScores) -> None:
        """Fill in a predicted document's marks and doubt. What a rule has found has the score 1."""
        marks = []
        for ent in doc.ents:
            place = ent.start_char, ent.end_char, ent.label_
            marks.append(self._mark(ENTS, *place, scored.probabilities.get(place)))
        for name, group in doc.spans.items():
            scores = _scores_of(group)
            doubts = [1 - abs(2 * score - 1) for score in scores]
            scored.doubt = max([scored.doubt, *doubts])
            for span, score in zip(group, chain(scores, repeat(None)), strict=False):
                place = span.start_char, span.end_char, span.label_
                marks.append(self._mark(SPANS + name, *place, score))
        for label, score in self._categories(doc.cats, scored):
            marks.append(self._mark(CATS, 0, 0, label, score))
        scored.marks = marks

    def _mark(self, kind: str, start: int, end: int, label: str, score: float | None) -> Mark:
        return Mark(kind, start, end, label, self.calibrated(kind, score))

    def _categories(self, cats: dict[str, float], scored: DocScores) -> Iterator[tuple[str, float]]:
        """Yield each chosen category with its score, and raise the doubt for a narrow choice."""
        for labels, threshold in self._categorizers or [(cats, 0.5)]:
            ranked = sorted(filter(cats.__contains__, labels), key=cats.__getitem__, reverse=True)
            if not ranked:
                continue
            if threshold is None:
                runner_up = cats[ranked[1]] if len(ranked) > 1 else 0
                margin = cats[ranked[0]] - runner_up
                yield ranked[0], cats[ranked[0]]
            else:
                margin = min(2 * abs(cats[label] - threshold) for label in ranked)
                yield from ((label, cats[label]) for label in ranked if cats[label] >= threshold)
            scored.doubt = max(scored.doubt, 1 - margin)

    def calibrated(self, kind: str, score: float | None) -> float:
        """Return a raw score as the chance that its mark is right. None stands for a rule's."""
        if score is None:
            return 1.0
        if fit := self.fits.get(kind):
            slope, offset = fit[0], fit[1]
            exponent = min(-slope * logit(score) - offset, 50)
            return round(1 / (1 + math.exp(exponent)), DIGITS)
        return float(score)


def _scores_of(group: Any) -> Any:
    """Return the scores that a component has left with a group of spans, if there are any."""
    scores = group.attrs.get("scores")
    if hasattr(scores, "shape"):
        return on_host(scores).ravel().tolist()  # A single-label spancat leaves a column.
    return scores or []


def _replayed(ner: Any, docs: list["Doc"]) -> list[Any]:
    """Return each token's move probability, by taking the NER again through its own moves."""
    from spacy.training.iob_utils import doc_to_biluo_tags

    probabilities = [[1.0] * len(doc) for doc in docs]
    if not any(probabilities):
        return probabilities
    names = list(map(ner.moves.get_class_name, range(ner.moves.n_moves)))
    number = {name: index for index, name in enumerate(names)}
    letters = numpy.array([name[0] for name in names])
    labels = numpy.array([name[2:] for name in names])
    opening = numpy.isin(letters, ["B", "U"]) & (labels != "")
    tags = [doc_to_biluo_tags(doc, missing="O") for doc in docs]
    model = ner.model.predict(docs)
    states = ner.moves.init_batch(docs)
    for at in range(max(map(len, docs))):
        live = [index for index, doc in enumerate(docs) if at < len(doc)]
        scores = on_host(model.predict([states[index] for index in live]))
        taken = numpy.zeros_like(scores)
        for row, index in enumerate(live):
            doc = docs[index]
            move = number.get(tags[index][at], number["O"])
            if letters[move] in "IL":
                allowed = numpy.isin(letters, ["I", "L"]) & (labels == labels[move])
            else:
                allowed = (letters == "O") | (opening & (not doc[at].is_space))
            if at + 1 == len(doc) or doc[at + 1].is_sent_start:
                allowed &= (letters != "B") & (letters != "I")
            allowed[move] = True
            taken[row, move] = 1
            rivals = numpy.minimum(scores[row, allowed] - scores[row, move], 50)
            probabilities[index][at] = 1 / float(numpy.exp(rivals, dtype="float64").sum())
        ner.transition_states([states[index] for index in live], taken)
    model.clear_memory()
    return probabilities
