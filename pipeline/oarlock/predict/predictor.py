"""A model's predictions: loading it, accelerating it, and batching its documents."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy

from oarlock import log, spec
from oarlock.accel import Target, accelerate
from oarlock.errors import OarlockError
from oarlock.model.device import Device, on_host
from oarlock.model.loading import ModelSpec, loaded
from oarlock.predict.confidence import Confidence, DocScores

if TYPE_CHECKING:
    from spacy.tokens import Doc
    from spacy.training import Example

    from oarlock.accel.arrays.pipeline import ArrayRecognizer
    from oarlock.model.selfcheck import Probe


class Predictor:
    """A pipeline that predicts in batches that suit its device, with or without scores."""

    def __init__(self, target: Target, device: Device, is_saved: bool = False) -> None:
        """`is_saved` is False for a model in training, which has no calibration that holds."""
        self._is_saved = is_saved
        self.nlp = target.nlp
        self.accelerated: list[str] = []
        self._target = target
        self._device = device

    @classmethod
    def of(cls, model: ModelSpec) -> "Predictor":
        """Return a saved model's predictor, which this process keeps between partitions."""
        held = loaded(model)
        if held.predictor is None and model.members:
            from oarlock.predict.ensemble import Ensemble

            held.predictor = Ensemble(model, held.nlp)
        elif held.predictor is None:
            predictor = cls(Target(held.nlp, remembered={}), Device.current(), is_saved=True)
            predictor.accelerate(model.options)
            held.predictor = predictor
        return held.predictor

    def accelerate(
        self,
        options: spec.Prediction,
        probe: "Probe | None" = None,
        allgather: Callable[[bytes], list[bytes]] = lambda data: [data],
    ) -> None:
        """Apply the accelerators and the precision that the options ask for.

        `probe` and `allgather` are for a GPU's check. Its default probe predicts a few texts.
        """
        from oarlock.accel.shared.precision import lower_precision
        from oarlock.model.selfcheck import TEXTS, SelfCheck

        def predicting() -> dict[str, Any]:
            return self.probe([self.nlp.make_doc(text) for text in TEXTS])

        target, device = self._target, self._device
        guard = SelfCheck(target, probe or predicting, allgather)
        accelerators = [] if options.no_accel else device.accelerators()
        self.accelerated = accelerate(
            target, accelerators, guard if device.checks_accelerators else None
        )
        if options.precision == "bf16":
            lower_precision(target)

    def probe(self, docs: list["Doc"]) -> dict[str, Any]:
        """Predict copies of the documents, and return the arrays that a GPU's check compares."""
        from oarlock.model.selfcheck import predictions

        return predictions(self._target, self._through_pipeline, docs)

    @contextmanager
    def fixed_weights(self) -> Iterator[None]:
        """Let layers remember what follows from their weights, which the block must not change."""
        self._target.remembered = {}
        try:
            yield
        finally:
            self._target.remembered = None

    @property
    def example(self) -> "type[Example]":
        """The class that pairs a prediction with its gold."""
        from spacy.training import Example

        return self._target.example or Example

    @property
    def array_recognizer(self) -> "ArrayRecognizer | None":
        """The whole pipeline as a function of arrays, if it is only a tok2vec and an NER."""
        return self._target.array_recognizer

    @cached_property
    def confidence(self) -> Confidence:
        """The scoring of this pipeline's predictions."""
        return Confidence(self.nlp, self._is_saved)

    def announce(self, scores: bool = False) -> None:
        """Log the accelerators and the precision. With `scores`, log the calibration too."""
        if scores and (sentence := self.confidence.describe()):
            log.info(sentence)
        log.info(f"Accelerated in prediction: {', '.join(self.accelerated) or 'nothing'}.")
        if self._target.is_in_bf16:
            log.info("Predicting in bfloat16. That is a change of recipe, and can move the scores.")

    def batches(self, lengths: Sequence[int]) -> list[list[int]]:
        """Return indices in batches of a size that suits the device, longest documents first."""
        batches: list[list[int]] = []
        room = 0
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            if not batches or lengths[index] > room:
                batches.append([])
                room = self._device.batch_tokens
            batches[-1].append(index)
            room -= lengths[index]
        return batches

    def predict_batch(
        self, docs: list["Doc"], doc_scores: list[DocScores] | None = None
    ) -> list["Doc"]:
        """Return the predicted Docs of one batch. `doc_scores`, one for each, are filled in."""
        predicted = self._through_pipeline(docs, doc_scores)
        for key in self._target.scratch:
            for doc in predicted:
                doc.user_data.pop(key, None)
        if doc_scores:
            for doc, scored in zip(predicted, doc_scores, strict=False):
                self.confidence.finish(doc, scored)
        return predicted

    def mean_vectors(self, docs: list["Doc"]) -> Any:
        """Return each document's mean token vector, as the last component sees it.

        That component is a classifier, and these are the inputs of its own layer.
        """
        *before, (_, last) = self.nlp.pipeline
        for name, pipe in before:
            docs = self._through(name, pipe, docs)
        arrays = last.model.get_ref("tok2vec").predict(docs)  # type: ignore[attr-defined]
        return numpy.stack([on_host(array).sum(axis=0) / max(len(array), 1) for array in arrays])

    def _through_pipeline(
        self, docs: list["Doc"], doc_scores: list[DocScores] | None = None
    ) -> list["Doc"]:
        predicted = docs
        for name, pipe in self.nlp.pipeline:
            is_scored_ner = bool(doc_scores) and name in self.confidence.recognizers
            presets = []
            if is_scored_ner:
                presets = [{(ent.start, ent.end) for ent in doc.ents} for doc in predicted]
            predicted = self._through(name, pipe, predicted)
            if len(predicted) != len(docs):
                raise ValueError(
                    "A component dropped documents. Its error handler must not skip them."
                )
            if doc_scores and is_scored_ner:
                self.confidence.note_moves(pipe, predicted, presets, doc_scores)
        return predicted

    def _through(self, name: str, pipe: Any, docs: list["Doc"]) -> list["Doc"]:
        """Run one component, on halves of the documents for as long as memory runs out."""
        from oarlock.patches import internals

        try:
            if runner := self._target.runners.get(name):
                runner(docs)
                return docs
            # spaCy's parser works on a quarter of the size that it is given.
            return internals.run_pipe(self.nlp, name, pipe, docs, 4 * max(len(docs), 1))
        except Exception as error:
            if not self._device.is_out_of_memory(error):
                raise
        if len(docs) < 2:
            raise OarlockError(
                f"The GPU ran out of memory in {name}, on a document of {sum(map(len, docs)):,} "
                "tokens. Split long documents with `oarlock preprocess --max-tokens`."
            )
        self._device.free_memory()
        halves = docs[: len(docs) // 2], docs[len(docs) // 2 :]
        return [doc for half in halves for doc in self._through(name, pipe, half)]

    def predict(self, docs: list["Doc"], doc_scores: list[DocScores] | None = None) -> list["Doc"]:
        """Return the predicted Docs in their order. `doc_scores`, one for each, are filled in."""
        predicted = list(docs)
        for batch in self.batches([len(doc) for doc in docs]):
            batch_scores = [doc_scores[at] for at in batch] if doc_scores else None
            batch_docs = self.predict_batch([docs[at] for at in batch], batch_scores)
            for at, doc in zip(batch, batch_docs, strict=True):
                predicted[at] = doc
        return predicted

    def predict_with_scores(self, docs: list["Doc"]) -> tuple[list["Doc"], list[DocScores]]:
        """Return the predicted Docs in their order, and the model's confidence in each."""
        doc_scores = [DocScores() for _ in docs]
        return self.predict(docs, doc_scores), doc_scores
