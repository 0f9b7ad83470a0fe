"""Prediction in batches that are bounded by tokens, so that they fit the processor's cache."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from oarlock.runtime.workers import has_device

if TYPE_CHECKING:
    from spacy.language import Language
    from spacy.tokens import Doc

BATCH_TOKENS = 2000
GPU_BATCH_TOKENS = 16_000


def batches_by_tokens(lengths: Sequence[int]) -> list[list[int]]:
    """Indices in batches, longest documents first."""
    batches: list[list[int]] = []
    room = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if not batches or lengths[index] > room:
            batches.append([])
            room = GPU_BATCH_TOKENS if has_device() else BATCH_TOKENS
        batches[-1].append(index)
        room -= lengths[index]
    return batches


def predict_batch(nlp: "Language", docs: list["Doc"]) -> list["Doc"]:
    from oarlock.accel.cpu import greedy
    from oarlock.compat import internals

    predicted = docs
    for name, pipe in nlp.pipeline:
        if greedy.can_parse(pipe):
            greedy.parse(pipe, predicted)
        else:
            # spaCy's parser works on a quarter of the size that it is given.
            predicted = internals.run_pipe(nlp, name, pipe, predicted, 4 * max(len(docs), 1))
    if len(predicted) != len(docs):
        raise ValueError("A component dropped documents. Its error handler must not skip them.")
    return predicted


def predict(nlp: "Language", docs: list["Doc"]) -> Iterator[tuple[int, "Doc"]]:
    """Each predicted Doc with its index, in no particular order."""
    for batch in batches_by_tokens([len(doc) for doc in docs]):
        yield from zip(batch, predict_batch(nlp, [docs[index] for index in batch]), strict=True)
