"""How sure a pipeline is of each entity, span and category. Its predictions are not touched."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy

from oarlock.accel import MOVE_CHANCES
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
    marks: list[Mark] = field(default_factory=list)
    doubt: float = 0.0
    """From 0 to 1: how near the model came to another decision, anywhere in the document."""
    chances: dict[tuple[int, int, str], float] = field(default_factory=dict)
    """Of the entities that an NER has found. Later components may merge or replace them."""


def logit(score: float) -> float:
    score = min(max(score, _LEAST), 1 - _LEAST)
    return math.log(score / (1 - score))


class Confidence:
    def __init__(self, nlp: "Language", is_saved: bool) -> None:
        from spacy.pipeline import EntityRecognizer, MultiLabel_TextCategorizer, TextCategorizer

        stored = nlp.meta.get("oarlock", {}).get("calibration", {})
        self.fits = stored["fits"] if stored.get("version") == CALIBRATION_VERSION else {}
        """For each kind of mark, the slope and the offset of a logistic curve."""
        self.recognizers = {n for n, pipe in nlp.pipeline if isinstance(pipe, EntityRecognizer)}
        self._categorizers: list[tuple[Any, float | None]] = [
            (pipe.labels, pipe.cfg["threshold"] if is_open else None)
            for _, pipe in nlp.pipeline
            if isinstance(pipe, TextCategorizer)
            for is_open in [isinstance(pipe, MultiLabel_TextCategorizer)]
        ]
        self.kinds = [ENTS] * bool(self.recognizers) + [CATS] * bool(self._categorizers)
        """Those that the model has scores for."""
        factories = (nlp.get_pipe_config(name) for name in nlp.pipe_names)
        self.kinds += [SPANS + f["spans_key"] for f in factories if "spancat" in f["factory"]]
        if not is_saved:
            self.fits = dict.fromkeys(self.kinds, (1 / SOFTENING, 0))
        self.is_exclusive = [limit for _, limit in self._categorizers] == [None]

    def describe(self) -> str:
        raw = [kind for kind in self.kinds if kind not in self.fits]
        if not raw:
            return "Scores are calibrated on the model's dev set." * bool(self.kinds)
        return (
            f"The scores of {' and '.join(raw)} are raw: the model has no calibration for them, "
            "so they may be too sure."
        )

    def note_moves(
        self, ner: Any, docs: list["Doc"], presets: list[Any], doc_scores: list[DocScores]
    ) -> None:
        """Just after an NER. An entity's chance is that of the moves over it and beside it."""
        kept = [doc.user_data.pop(MOVE_CHANCES, None) for doc in docs]
        moves = _replayed(ner, docs) if any(one is None for one in kept) else kept
        for doc, chances, preset, scored in zip(docs, moves, presets, doc_scores, strict=True):
            for start, end in preset:
                chances[start:end] = [1.0] * (end - start)
            scored.doubt = max(scored.doubt, 1 - min(chances, default=1))
            for ent in doc.ents:
                if (ent.start, ent.end) not in preset:
                    around = chances[max(ent.start - 1, 0) : ent.end + 1]
                    scored.chances[ent.start_char, ent.end_char, ent.label_] = math.prod(around)

    def finish(self, doc: "Doc", scored: DocScores) -> None:
        """What a rule has found has the score 1."""
        found: list[tuple[Any, ...]] = []
        for ent in doc.ents:
            place = ent.start_char, ent.end_char, ent.label_
            found.append((ENTS, *place, scored.chances.get(place)))
        for name, group in doc.spans.items():
            scores = group.attrs.get("scores")
            scores = on_host(scores).tolist() if hasattr(scores, "shape") else scores or []
            scored.doubt = max([scored.doubt, *(1 - abs(2 * one - 1) for one in scores)])
            for span, score in zip(group, [*scores, *[None] * len(group)], strict=False):
                found.append((SPANS + name, span.start_char, span.end_char, span.label_, score))
        found += [(CATS, 0, 0, *chosen) for chosen in self._categories(doc.cats, scored)]
        scored.marks = [Mark(*one[:4], self._calibrated(one[0], one[4])) for one in found]  # type: ignore[call-arg]

    def _categories(self, cats: dict[str, float], scored: DocScores) -> Iterator[tuple[str, float]]:
        for labels, threshold in self._categorizers or [(cats, 0.5)]:
            ranked = sorted(filter(cats.__contains__, labels), key=cats.__getitem__, reverse=True)
            if not ranked:
                continue
            if threshold is None:
                margin = cats[ranked[0]] - sum(cats[label] for label in ranked[1:2])
                yield ranked[0], cats[ranked[0]]
            else:
                margin = min(2 * abs(cats[label] - threshold) for label in ranked)
                yield from ((label, cats[label]) for label in ranked if cats[label] >= threshold)
            scored.doubt = max(scored.doubt, 1 - margin)

    def _calibrated(self, kind: str, score: float | None) -> float:
        if score is None:
            return 1.0
        if fit := self.fits.get(kind):
            return round(1 / (1 + math.exp(min(-fit[0] * logit(score) - fit[1], 50))), DIGITS)
        return float(score)


def _replayed(ner: Any, docs: list["Doc"]) -> list[Any]:
    """The chance of each token's move, by taking the NER through the moves that it has made."""
    from spacy.training.iob_utils import doc_to_biluo_tags

    found = [[1.0] * len(doc) for doc in docs]
    if not any(found):
        return found
    names = list(map(ner.moves.get_class_name, range(ner.moves.n_moves)))
    number = {name: index for index, name in enumerate(names)}
    letters, labels = (numpy.array([n[cut] for n in names]) for cut in (0, slice(2, None)))
    opening = numpy.isin(letters, ["B", "U"]) & (labels != "")
    tags = [doc_to_biluo_tags(doc, missing="O") for doc in docs]
    model, states = ner.model.predict(docs), ner.moves.init_batch(docs)
    for at in range(max(map(len, docs))):
        live = [index for index, doc in enumerate(docs) if at < len(doc)]
        scores = on_host(model.predict([states[index] for index in live]))
        taken = numpy.zeros_like(scores)
        for row, index in enumerate(live):
            doc, move = docs[index], number.get(tags[index][at], number["O"])
            if letters[move] in "IL":
                allowed = numpy.isin(letters, ["I", "L"]) & (labels == labels[move])
            else:
                allowed = (letters == "O") | (opening & (not doc[at].is_space))
            if at + 1 == len(doc) or doc[at + 1].is_sent_start:
                allowed &= (letters != "B") & (letters != "I")
            allowed[move], taken[row, move] = True, 1
            rivals = numpy.minimum(scores[row, allowed] - scores[row, move], 50)
            found[index][at] = 1 / float(numpy.exp(rivals, dtype="float64").sum())
        ner.transition_states([states[index] for index in live], taken)
    model.clear_memory()
    return found
