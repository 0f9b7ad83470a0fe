"""Which examples of a share go through the model together."""

import math
from collections.abc import Sized
from dataclasses import dataclass

from oarlock import progress
from oarlock.errors import OarlockError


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
