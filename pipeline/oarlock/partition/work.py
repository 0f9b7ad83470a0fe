"""What is to be done: stretches of units, and the job that does them."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol


@dataclass(frozen=True)
class Stretch:
    """The records of an item that start at units `start` to `stop`. Units are bytes or rows."""

    item: Any
    start: int
    stop: int
    divisible: bool = True
    """False where a part costs about as much as the whole. A crash still divides it."""

    @property
    def units(self) -> int:
        return self.stop - self.start

    def cut(self, units: int) -> tuple["Stretch", "Stretch"]:
        middle = self.start + units
        return replace(self, stop=middle), replace(self, start=middle)


Partition = list[Stretch]


class Job(Protocol):
    """Pickled once and sent to every process that works on it."""

    @property
    def isolation(self) -> str:
        """Jobs share a process only if this is equal: it names the user's code that they load."""

    def prepare(self) -> None:
        """Load what is needed. Its time is start-up, not cost per unit."""

    def run(self, partition: Partition) -> Any:
        """Do the work, write any bulk to storage, and return something small."""

    def give_up(self, stretch: Stretch, cause: str) -> Any:
        """The result for one unit that has killed its process twice. Raise if there is none."""


def units_of(partition: Iterable[Stretch]) -> int:
    return sum(stretch.units for stretch in partition)


def take(waiting: deque[Stretch], units: int) -> Partition:
    """Remove about `units` from the front: small items are packed and large ones are cut."""
    taken = []
    while waiting and units > 0:
        stretch = waiting.popleft()
        if stretch.units > units and stretch.divisible:
            stretch, rest = stretch.cut(units)
            waiting.appendleft(rest)
        taken.append(stretch)
        units -= stretch.units
    return taken


def divide(partition: Partition, ways: int = 8) -> list[Partition]:
    """Smaller partitions with the same units. Each death costs a restart, hence more than two."""
    if len(partition) > 1:
        step = -(-len(partition) // ways)
        return [partition[index : index + step] for index in range(0, len(partition), step)]
    (whole,) = partition
    step = -(-whole.units // ways)
    starts = range(whole.start, whole.stop, step)
    return [[replace(whole, start=start, stop=min(start + step, whole.stop))] for start in starts]
