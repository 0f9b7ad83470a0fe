"""What a search has found, as its report shows it."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class RecipeRow:
    """One recipe's line in the report's table."""

    name: str
    scores: list[float]
    steps: int
    remark: str


@dataclass(frozen=True)
class SearchSummary:
    """The winner of a search, and how the other recipes did."""

    settings: dict[str, Any]
    """What the winner changes in the default recipe."""
    verdict: str
    recipes: list[RecipeRow]
    curves: list[tuple[str, list[tuple[int, float]]]]
    """Each trial's recipe, and its dev score at each step that has one."""
    sizes: list[tuple[int, float]]
    """The winner's dev score with each number of training documents."""
    more_data: str

    def shown(self) -> dict[str, Any]:
        """Return the part that the report shows."""
        return {name: value for name, value in asdict(self).items() if name != "settings"}
