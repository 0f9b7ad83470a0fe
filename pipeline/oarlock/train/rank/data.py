"""Which examples make each batch and share. Every rank derives the same."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy

from oarlock import log
from oarlock.errors import InputError, OarlockError

Batched = TypeVar("Batched", bound=Sized)

TOKENS_PER_SHARE = 50
"""A smaller share saves less time than its allreduce costs."""
TOKENS_PER_BAG_SHARE = 1000
"""A bag of words needs larger shares, as it has many weights and computes little for a token."""
STEPS_TO_GROW = 50
"""After memory has run out, the limit doubles each time that about this many steps have fitted."""


class Stub:
    """A stand-in for an example in the batcher, which asks only for its length."""

    __slots__ = ("index", "length")

    def __init__(self, index: int, length: int) -> None:
        self.index = index
        self.length = length

    def __len__(self) -> int:
        return self.length


def seed_python(*parts: object) -> None:
    """Seed Python's random generator with the parts, such as a seed, a purpose and a step."""
    random.seed(" ".join(map(str, parts)))


class LeftOut:
    """A callback that warns, once, if the batcher keeps fewer examples than an epoch has."""

    def __init__(self, batcher: dict[str, Any]) -> None:
        self.is_expected = bool(batcher.get("discard_oversize"))
        self._has_warned = False

    def __call__(self, given: int, kept: int) -> None:
        if kept < given and not self._has_warned:
            self._has_warned = True
            setting = "Set training.batcher.discard_oversize to false"
            log.warning(
                f"The config's batcher leaves out {given - kept:,} of an epoch's {given:,} "
                f"training examples ({1 - kept / given:.0%}), as it does in spaCy. "
                f"{setting if self.is_expected else 'Change training.batcher'} to train on all."
            )


def batches(
    epoch_items: Callable[[], Iterable[Batched]],
    batcher: Callable[[Iterable[Batched]], Iterable[list[Batched]]],
    max_epochs: int,
    seed: int,
    counted: Callable[[int, int], None] = lambda given, kept: None,
) -> Iterator[tuple[int, list[Batched]]]:
    """Yield (epoch, batch) for each step. Whatever is random depends on seed and step alone."""

    def unseeded() -> Iterator[tuple[int, list[Batched]]]:
        epochs = range(max_epochs) if max_epochs > 0 else itertools.count()
        for epoch in epochs:
            items = epoch_items()
            streamed = itertools.count()
            kept = 0
            # A custom batcher may count on being given spaCy's list.
            if not isinstance(items, list):
                items = (item for item, _ in zip(items, streamed, strict=False))
            for batch in map(list, batcher(items)):
                kept += len(batch)
                yield epoch, batch
            if not kept:
                raise InputError(
                    "The training data gives no batch. Check the corpus, its max_length, and the "
                    "batcher's size with discard_oversize."
                )
            counted(len(items) if isinstance(items, list) else next(streamed), kept)

    stream = unseeded()
    for step in itertools.count():
        seed_python(seed, "data", step)
        numpy.random.seed([seed % 2**32, step])
        if (planned := next(stream, None)) is None:
            return
        yield planned


def sub_batches_of(batch: list[Batched], accumulate: int) -> list[list[Batched]]:
    """Split a batch as spaCy's `accumulate_gradient` does.

    The sub-batches have equally many items, in order of length. Any remainder makes one more.
    """
    ordered = sorted(batch, key=len)
    size = len(ordered) // accumulate
    sub_batches = [ordered[index * size : (index + 1) * size] for index in range(accumulate)]
    return [sub_batch for sub_batch in [*sub_batches, ordered[accumulate * size :]] if sub_batch]


def deal(sub_batches: list[list[Batched]], shares: int) -> list[list[list[Batched]]]:
    """Return each share's part of each sub-batch. The longest item goes to the lightest share."""
    dealt: list[list[list[Batched]]] = [[[] for _ in sub_batches] for _ in range(shares)]
    loads = [0] * shares
    for number in reversed(range(len(sub_batches))):
        for item in reversed(sub_batches[number]):
            lightest = loads.index(min(loads))
            dealt[lightest][number].append(item)
            loads[lightest] += len(item)
    return [[part[::-1] for part in share] for share in dealt]


def worthwhile_shares(
    batcher: Callable, mean_length: int, steps: int, most: int, only_bags: bool = False
) -> int:
    """Return how many shares the config's batches can keep busy. No timing enters into it."""
    endless = itertools.repeat(Stub(0, mean_length), 2_000_000)
    sizes = [len(batch) for batch in itertools.islice(batcher(endless), steps)]
    docs = sum(sizes) / max(len(sizes), 1)
    least = TOKENS_PER_BAG_SHARE if only_bags else TOKENS_PER_SHARE
    return max(min(most, int(docs), int(docs * mean_length / least)), 1)


@dataclass(frozen=True)
class MicroBatch:
    """The items of a share that go through the model together."""

    items: list[Sized]
    number: int
    weight: float
    """Its weight in the losses that are means over a sub-batch."""

    @property
    def tokens(self) -> int:
        """The number of tokens in its items."""
        return sum(map(len, self.items))


class MicroBatcher:
    """Decides which examples of a share go through the model together.

    They are the config's sub-batches or, with `most_tokens`, up to that many tokens if memory
    holds them.
    """

    def __init__(self, most_tokens: float | None) -> None:
        self._merge = most_tokens is not None
        self._most_tokens = self._ceiling = most_tokens or math.inf
        self._patience = STEPS_TO_GROW
        self._good_steps = 0

    def parts(self, share: list[list[Sized]], sub_batches: list[list[Sized]]) -> list[MicroBatch]:
        """Return a share's micro-batches. `share` holds its items of each of the sub-batches."""
        placed = list(enumerate(zip(share, sub_batches, strict=True)))
        if not self._merge:
            return [
                MicroBatch(mine, n, len(mine) / len(sub_batch))
                for n, (mine, sub_batch) in placed
                if mine
            ]
        groups: list[list[tuple[Sized, float]]] = []
        tokens = sum(len(item) for mine in share for item in mine)
        even = tokens / max(math.ceil(tokens / self._most_tokens), 1)
        size = 0
        for _, (mine, sub_batch) in placed:
            for item in mine:
                if not groups or size >= even or size + len(item) > self._most_tokens:
                    groups.append([])
                    size = 0
                groups[-1].append((item, 1 / len(sub_batch)))
                size += len(item)
        return [
            MicroBatch([item for item, _ in group], number, sum(weight for _, weight in group))
            for number, group in enumerate(groups)
        ]

    def note_step(self) -> None:
        """Count a step that has fitted in memory, and now and then double a lowered limit.

        One long document, or another program, must not slow the rest of the training.
        """
        self._good_steps += 1
        if self._good_steps % self._patience == 0:
            self._most_tokens = min(2 * self._most_tokens, self._ceiling)

    def shrink(self, failed: MicroBatch) -> None:
        """Lower the limit after memory has run out, or fail if nothing smaller can be tried."""
        if not self._merge or len(failed.items) == 1:
            remedy = (
                "Split long documents (--max-tokens, or corpora.train.max_length)"
                if len(failed.items) == 1
                else "Raise training.accumulate_gradient"
            )
            raise OarlockError(
                f"The GPU ran out of memory on {log.plural(len(failed.items), 'document')} of "
                f"{failed.tokens:,} tokens. {remedy}, or use a smaller model."
            )
        self._most_tokens = failed.tokens // 2
        # If growing has led straight back here, it is tried half as often.
        if self._patience <= self._good_steps < 2 * self._patience:
            self._patience *= 2
        self._good_steps = 0
        log.info(
            f"The GPU ran out of memory on {failed.tokens:,} tokens. The share is repeated, "
            f"{self._most_tokens:,} tokens at a time, which makes the same update."
        )
