"""What the options change in a record: labels renamed or dropped, unlabelled records left out."""

from dataclasses import dataclass, field

from oarlock.corpus.schema import Row
from oarlock.errors import InputError
from oarlock.formats.record import Record

_GRAMMAR = ("tags", "pos", "lemmas", "deps", "morphs")


@dataclass(frozen=True)
class Edits:
    rename: dict[str, str] = field(default_factory=dict)
    drop_labels: tuple[str, ...] = ()
    drop_unlabelled: bool = False
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.max_tokens < 1:
            raise InputError(f"--max-tokens must be 1 or more, not {self.max_tokens}.")
        if not all(self.rename.values()):
            raise InputError("--rename needs a new name, as in OLD=NEW. To drop one, --drop-label.")

    def apply_to_record(self, record: Record) -> None:
        """Before alignment, so that a dropped span cannot displace one that overlaps it."""
        if self.drop_labels and record.spans:
            record.spans = [span for span in record.spans if span.label not in self.drop_labels]

    def apply_to_row(self, row: Row) -> bool:
        """Edit the row, and say whether it stays."""
        if self.rename or self.drop_labels:
            self._relabel(row)
        return not self.drop_unlabelled or label_count(row) > 0

    def _relabel(self, row: Row) -> None:
        def new(label: str) -> str:
            return self.rename.get(label, label)

        if row.get("ents"):
            row["ents"] = [
                tag and ("O" if tag[2:] in self.drop_labels else tag[:2] + new(tag[2:]))
                for tag in row["ents"]
            ]
        for group in row.get("spans") or ():
            kept = [span for span in group["spans"] if span["label"] not in self.drop_labels]
            group["spans"] = [{**span, "label": new(span["label"])} for span in kept]
        if row.get("cats"):
            merged: dict[str, float] = {}
            for category in row["cats"]:
                if category["label"] not in self.drop_labels:
                    label = new(category["label"])
                    merged[label] = max(merged.get(label, 0.0), category["value"])
            row["cats"] = [{"label": label, "value": value} for label, value in merged.items()]


def label_count(row: Row) -> int:
    """How much an annotator has marked. Of duplicates, the copy with the most is kept."""
    marked = len(row.get("cats") or ()) + sum(map(bool, map(row.get, _GRAMMAR)))
    if ents := row.get("ents"):
        marked += len(ents) - ents.count("O") - (0 if all(ents) else ents.count(None))
    for group in row.get("spans") or ():
        marked += len(group["spans"])
    return marked
