"""Splitting a long document without cutting an entity, a span or a dependency."""

from itertools import accumulate

from oarlock.corpus.schema import TOKEN_COLUMNS, Row, entities, joined

_SENTENCE_ENDS = (".", "!", "?", "。", "！", "？", "\n")


def split_row(row: Row, limit: int) -> list[Row]:
    """Pieces of at most `limit` tokens, or longer where no cut is allowed within that many."""
    size = len(row["words"])
    if size <= limit:
        return [row]
    allowed = _allowed_cuts(row)
    pieces, start = [], 0
    while start < size:
        end = size if size - start <= limit else _best_cut(row, allowed, start, limit)
        pieces.append(_piece(row, start, end))
        start = end
    return pieces


def _allowed_cuts(row: Row) -> list[bool]:
    """For each token, and for the end, whether a piece may start there."""
    spans = [(start, end) for start, end, _ in entities(row.get("ents") or [])]
    spans += [(s["start"], s["end"]) for group in row.get("spans") or () for s in group["spans"]]
    heads = enumerate(row.get("heads") or ())
    spans += [(min(i, head), max(i, head) + 1) for i, head in heads if head is not None]
    change = [0] * (len(row["words"]) + 2)
    for start, end in spans:
        if end > start:
            change[start + 1] += 1
            change[end] -= 1
    return [not depth for depth in accumulate(change[:-1])]


def _best_cut(row: Row, allowed: list[bool], start: int, limit: int) -> int:
    words, starts = row["words"], row.get("sent_starts")
    cuts = [i for i in range(start + limit, start, -1) if allowed[i] and not words[i].isspace()]
    for cut in cuts:
        if starts[cut] if starts else words[cut - 1].rstrip(" ").endswith(_SENTENCE_ENDS):
            return cut
    return cuts[0] if cuts else allowed.index(True, start + limit)


def _piece(row: Row, start: int, end: int) -> Row:
    piece = {**row, **{name: row[name][start:end] for name in TOKEN_COLUMNS if row.get(name)}}
    piece["text"] = joined(piece["words"], piece.get("spaces"))
    if piece.get("heads"):
        piece["heads"] = [None if head is None else head - start for head in piece["heads"]]
    if row.get("spans"):
        piece["spans"] = [
            {
                **group,
                "spans": [
                    {**span, "start": span["start"] - start, "end": span["end"] - start}
                    for span in group["spans"]
                    if start <= span["start"] < end
                ],
            }
            for group in row["spans"]
        ]
    return piece
