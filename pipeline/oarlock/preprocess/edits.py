"""What options change in a record: its labels, whether it stays, and where a long one is split."""

from dataclasses import dataclass, field
from itertools import accumulate, chain

from oarlock.corpus.schema import TOKEN_COLUMNS, Row, entities, hash_of, joined
from oarlock.errors import InputError
from oarlock.formats.record import Record

_GRAMMAR = ("tags", "pos", "lemmas", "deps", "morphs")
_SENTENCE_ENDS = (".", "!", "?", "。", "！", "？", "\n")


@dataclass(frozen=True)
class Edits:
    """The changes that options make to each record as it is read."""

    rename: dict[str, str] = field(default_factory=dict)
    drop_labels: tuple[str, ...] = ()
    drop_unlabelled: bool = False
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        if not all(self.rename.values()):
            raise InputError("--rename needs a new name, as in OLD=NEW. To drop one, --drop-label.")

    @property
    def labels(self) -> set[str]:
        """The labels that are to be renamed or dropped."""
        return {*self.rename, *self.drop_labels}

    def apply_to_record(self, record: Record) -> None:
        """Remove the record's spans whose labels are dropped.

        This comes before alignment, so that a dropped span cannot displace one that overlaps it.
        """
        if self.drop_labels and record.spans:
            record.edited |= self.labels & {span.label for span in record.spans}
            record.spans = [span for span in record.spans if span.label not in self.drop_labels]

    def apply_to_row(self, record: Record) -> bool:
        """Edit the record's row, and say whether it stays."""
        row = record.row
        if self.rename or self.drop_labels:
            spans = (span for group in row.get("spans") or () for span in group["spans"])
            met = {labelled["label"] for labelled in chain(spans, row.get("cats") or ())}
            met.update(tag[2:] for tag in row.get("ents") or () if tag)
            record.edited |= self.labels & met
            self._relabel(row)
        return not self.drop_unlabelled or label_count(row) > 0

    def _relabelled_tag(self, tag: str | None) -> str | None:
        if not tag:
            return tag
        label = tag[2:]
        if label in self.drop_labels:
            return "O"
        return tag[:2] + self.rename.get(label, label)

    def _relabel(self, row: Row) -> None:
        def new(label: str) -> str:
            return self.rename.get(label, label)

        if row.get("ents"):
            row["ents"] = list(map(self._relabelled_tag, row["ents"]))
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
    """Count what an annotator has marked."""
    marked = len(row.get("cats") or ()) + sum(map(bool, map(row.get, _GRAMMAR)))
    if ents := row.get("ents"):
        unknown = 0 if all(ents) else ents.count(None)
        marked += len(ents) - ents.count("O") - unknown
    for group in row.get("spans") or ():
        marked += len(group["spans"])
    return marked


def split_row(row: Row, limit: int) -> list[Row]:
    """Split a row into excerpts of at most `limit` tokens, or more where no cut is allowed."""
    size = len(row["words"])
    if size <= limit:
        return [row]
    allowed = _allowed_cuts(row)
    row.setdefault("document_hash", hash_of(row["text"].encode()))
    excerpts = []
    start = 0
    while start < size:
        end = size if size - start <= limit else _best_cut(row, allowed, start, limit)
        excerpts.append(_excerpt(row, start, end))
        start = end
    return excerpts


def _allowed_cuts(row: Row) -> list[bool]:
    """Say for each token, and for the end, whether an excerpt may start there.

    No cut is allowed inside an entity, a span or a dependency arc.
    """
    spans = [(start, end) for start, end, _ in entities(row.get("ents") or [])]
    for group in row.get("spans") or ():
        spans += [(span["start"], span["end"]) for span in group["spans"]]
    heads = enumerate(row.get("heads") or ())
    spans += [(min(i, head), max(i, head) + 1) for i, head in heads if head is not None]
    change = [0] * (len(row["words"]) + 2)
    for start, end in spans:
        if end > start:
            change[start + 1] += 1
            change[end] -= 1
    return [not depth for depth in accumulate(change[:-1])]


def _best_cut(row: Row, allowed: list[bool], start: int, limit: int) -> int:
    """Return where the excerpt from `start` ends: after a sentence if that is possible."""
    words = row["words"]
    sent_starts = row.get("sent_starts")
    cuts = [i for i in range(start + limit, start, -1) if allowed[i] and not words[i].isspace()]
    for cut in cuts:
        if sent_starts:
            starts_sentence = sent_starts[cut]
        else:
            starts_sentence = words[cut - 1].rstrip(" ").endswith(_SENTENCE_ENDS)
        if starts_sentence:
            return cut
    return cuts[0] if cuts else allowed.index(True, start + limit)


def _excerpt(row: Row, start: int, end: int) -> Row:
    excerpt = {**row, **{name: row[name][start:end] for name in TOKEN_COLUMNS if row.get(name)}}
    excerpt["text"] = joined(excerpt["words"], excerpt.get("spaces"))
    if starts := row.get("source_starts"):
        stop = next((offset for offset in starts[end:] if offset > starts[end - 1]), None)
        excerpt["source_text"] = row["source_text"][starts[start] : stop]
        excerpt["source_starts"] = [offset - starts[start] for offset in starts[start:end]]
    if excerpt.get("heads"):
        excerpt["heads"] = [None if head is None else head - start for head in excerpt["heads"]]
    if row.get("spans"):
        excerpt["spans"] = []
        for group in row["spans"]:
            spans = [
                {**span, "start": span["start"] - start, "end": span["end"] - start}
                for span in group["spans"]
                if start <= span["start"] < end
            ]
            excerpt["spans"].append({**group, "spans": spans})
    return excerpt
