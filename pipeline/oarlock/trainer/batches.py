"""Which examples make each batch and each share. Every rank derives the same plan on its own."""

import itertools
import math
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy

from oarlock import progress
from oarlock.errors import InputError, OarlockError
from oarlock.runtime.workers import has_device

Item = TypeVar("Item", bound=Sized)

TOKENS_PER_SHARE = 50
"""A smaller share saves less time than its allreduce costs."""
TOKENS_PER_BAG_SHARE = 1000
"""The same for a bag of words, which has many weights and computes little for a token."""
_LENGTH_BATCHERS = (
    "spacy.batch_by_words.v1",
    "spacy.batch_by_padded.v1",
    "spacy.batch_by_sequence.v1",
)


class Stub:
    """Stands for an example in the batcher, which asks only for its length."""

    __slots__ = ("index", "length")

    def __init__(self, index: int, length: int) -> None:
        self.index = index
        self.length = length

    def __len__(self) -> int:
        return self.length


def needs_only_lengths(batcher: Mapping[str, Any]) -> bool:
    return batcher.get("@batchers") in _LENGTH_BATCHERS and not batcher.get("get_length")


def seed_python(*parts: object) -> None:
    random.seed(" ".join(map(str, parts)))


def seed_arrays(seed: int, *parts: int) -> None:
    numpy.random.seed([seed % 2**32, *parts])
    if torch := sys.modules.get("torch"):
        torch.manual_seed(int(numpy.random.randint(2**31)))
    if has_device():
        sys.modules["cupy"].random.seed(int(numpy.random.randint(2**31)))


def batches(
    epoch_items: Callable[[], Iterable[Item]],
    batcher: Callable[[Iterable[Item]], Iterable[list[Item]]],
    max_epochs: int,
    seed: int,
) -> Iterator[tuple[int, list[Item]]]:
    """(epoch, batch) for each step. Whatever is random in it depends on seed and step alone."""

    def unseeded() -> Iterator[tuple[int, list[Item]]]:
        for epoch in range(max_epochs) if max_epochs > 0 else itertools.count():
            batch = None
            for batch in batcher(epoch_items()):
                yield epoch, list(batch)
            if batch is None:
                raise InputError(
                    "The training data gives no batch. Check the corpus, its max_length, and the "
                    "batcher's size with discard_oversize."
                )

    stream = unseeded()
    for step in itertools.count():
        seed_python(seed, "data", step)
        numpy.random.seed([seed % 2**32, step])
        if (planned := next(stream, None)) is None:
            return
        yield planned


def pieces_of(batch: list[Item], accumulate: int) -> list[list[Item]]:
    """spaCy's `accumulate_gradient`: equal counts in order of length, and then the remainder."""
    ordered = sorted(batch, key=len)
    size = len(ordered) // accumulate
    pieces = [ordered[index * size : (index + 1) * size] for index in range(accumulate)]
    return [piece for piece in [*pieces, ordered[accumulate * size :]] if piece]


def deal(pieces: list[list[Item]], shares: int) -> list[list[list[Item]]]:
    """For each share, its part of each piece. The longest item goes to the lightest share."""
    dealt: list[list[list[Item]]] = [[[] for _ in pieces] for _ in range(shares)]
    loads = [0] * shares
    for number in reversed(range(len(pieces))):
        for item in reversed(pieces[number]):
            lightest = loads.index(min(loads))
            dealt[lightest][number].append(item)
            loads[lightest] += len(item)
    return [[part[::-1] for part in share] for share in dealt]


def scale_batches(config: Any, factor: float) -> None:
    """Change the batcher's size in the config itself, so that the model records its recipe."""
    if not factor > 0:
        raise InputError(f"--batch-scale must be more than 0, not {factor}.")
    size = config.interpolate()["training"]["batcher"].get("size")

    def scaled(value: float) -> int:
        return max(round(value * factor), 1)

    if isinstance(size, int | float):
        size = scaled(size)
    elif isinstance(size, list):
        size = list(map(scaled, size))
    elif isinstance(size, dict) and size.get("@schedules") in ("compounding.v1", "constant.v1"):
        size = {k: scaled(v) if k in ("start", "stop", "rate") else v for k, v in size.items()}
    else:
        raise InputError(
            "--batch-scale needs a training.batcher.size that is a number, a list, or a constant "
            "or compounding schedule. Change the batcher in the config instead."
        )
    config["training"]["batcher"]["size"] = size


def worthwhile_shares(
    batcher: Callable, mean_length: int, steps: int, most: int, only_bags: bool = False
) -> int:
    """How many shares the config's batches can keep busy. No timing enters into it."""
    endless = itertools.repeat(Stub(0, mean_length), 2_000_000)
    sizes = [len(batch) for batch in itertools.islice(batcher(endless), steps)]
    docs = sum(sizes) / max(len(sizes), 1)
    least = TOKENS_PER_BAG_SHARE if only_bags else TOKENS_PER_SHARE
    return max(min(most, int(docs), int(docs * mean_length / least)), 1)


@dataclass(frozen=True)
class Part:
    items: list[Sized]
    number: int
    weight: float
    """Its part in the losses that are means over a piece of the batch."""

    @property
    def tokens(self) -> int:
        return sum(map(len, self.items))


class Fitting:
    """As the config says, or with `merge` as many as the GPU's memory has been found to hold."""

    def __init__(self, merge: bool) -> None:
        self._merge = merge
        self._most_tokens = math.inf

    def parts(self, share: list[list[Sized]], pieces: list[list[Sized]]) -> list[Part]:
        """`share` holds a share's items of each of the batch's pieces."""
        placed = list(enumerate(zip(share, pieces, strict=True)))
        if not self._merge:
            return [Part(mine, n, len(mine) / len(piece)) for n, (mine, piece) in placed if mine]
        groups: list[list[tuple[Sized, float]]] = []
        room = -1.0
        for _, (mine, piece) in placed:
            for item in mine:
                if len(item) > room:
                    groups.append([])
                    room = self._most_tokens
                groups[-1].append((item, 1 / len(piece)))
                room -= len(item)
        return [
            Part([item for item, _ in group], number, sum(weight for _, weight in group))
            for number, group in enumerate(groups)
        ]

    def shrink(self, failed: Part) -> None:
        """After running out of memory on a part. Raises if nothing smaller can be tried."""
        if not self._merge or len(failed.items) == 1:
            remedy = (
                "Split long documents (--max-tokens, or corpora.train.max_length)"
                if len(failed.items) == 1
                else "Raise training.accumulate_gradient"
            )
            raise OarlockError(
                f"The GPU ran out of memory on {len(failed.items)} document(s) of "
                f"{failed.tokens:,} tokens. {remedy}, or use a smaller model."
            )
        self._most_tokens = failed.tokens // 2
        progress.say(
            f"The GPU ran out of memory on {failed.tokens:,} tokens. The share is repeated, "
            f"{self._most_tokens:,} tokens at a time, which makes the same update."
        )
