"""A model's predictions: loading it, accelerating it, and batching its documents."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from oarlock import log
from oarlock.accel import Target, accelerate
from oarlock.model.device import Device
from oarlock.model.loading import ModelSpec, loaded

if TYPE_CHECKING:
    from spacy.tokens import Doc


class Predictor:
    def __init__(self, target: Target, device: Device, accelerated: list[str]) -> None:
        from spacy.training import Example

        self.nlp = target.nlp
        self.example = target.example or Example
        """The class that pairs a prediction with its gold."""
        self.accelerated = accelerated
        self._runners = target.runners
        self._device = device

    @classmethod
    def of(cls, model: ModelSpec) -> "Predictor":
        """For a saved model, which stays loaded in this process from one partition to the next."""
        held = loaded(model)
        if held.predictor is None:
            target, device = Target(held.nlp), Device.current()
            names = accelerate(target, [] if model.options.no_accel else device.accelerators())
            held.predictor = cls(target, device, names)
        return held.predictor

    def announce(self) -> None:
        log.info(f"Accelerated in prediction: {', '.join(self.accelerated) or 'nothing'}.")

    def batches(self, lengths: Sequence[int]) -> list[list[int]]:
        """Indices in batches of a size that suits the device, longest documents first."""
        batches: list[list[int]] = []
        room = 0
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            if not batches or lengths[index] > room:
                batches.append([])
                room = self._device.batch_tokens
            batches[-1].append(index)
            room -= lengths[index]
        return batches

    def predict_batch(self, docs: list["Doc"]) -> list["Doc"]:
        from oarlock.compat import internals

        predicted = docs
        for name, pipe in self.nlp.pipeline:
            if name in self._runners:
                self._runners[name](predicted)
            else:
                # spaCy's parser works on a quarter of the size that it is given.
                size = 4 * max(len(docs), 1)
                predicted = internals.run_pipe(self.nlp, name, pipe, predicted, size)
        if len(predicted) != len(docs):
            raise ValueError("A component dropped documents. Its error handler must not skip them.")
        return predicted

    def predict(self, docs: list["Doc"]) -> Iterator[tuple[int, "Doc"]]:
        """Each predicted Doc with its index, in no particular order."""
        for batch in self.batches([len(doc) for doc in docs]):
            yield from zip(batch, self.predict_batch([docs[at] for at in batch]), strict=True)
