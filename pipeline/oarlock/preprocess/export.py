"""A corpus as one `.spacy`, `.jsonl` or `.conllu` file."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import IO, Any

import orjson

from oarlock import log, spec
from oarlock.corpus.schema import DOC_COLUMNS, Row, entities, joined, offsets
from oarlock.errors import InputError
from oarlock.formats.conllu import escaped
from oarlock.model.code import Code
from oarlock.model.loading import TokenizerSpec
from oarlock.preprocess.convert import Converter
from oarlock.preprocess.stage import temporary_corpus
from oarlock.results import ExportResult
from oarlock.runtime.cluster import Cluster
from oarlock.storage import owned
from oarlock.storage.location import Location

_WHITE = re.compile(r"[\t\n\r]")
_LOST_WHITE = re.compile(r"[\t\n\r]|  |^ ")


def export(options: spec.Export, cluster: Cluster) -> ExportResult:
    target = Location.of(options.output)
    if (ending := next(filter(target.name.lower().endswith, _WRITERS), None)) is None:
        raise InputError(
            f"{target} must end in {', '.join(_WRITERS)}: the ending picks the format."
        )
    (write, lacks), met = _WRITERS[ending], set[str]()
    owned.check_replaceable(target)

    def rows() -> Iterator[Row]:
        for row in corpus.rows([*DOC_COLUMNS, "id", "meta"]):
            met.update(filter(row.get, lacks))
            if write is _conllu and _LOST_WHITE.search(row["text"]):
                met.add("line breaks, tabs or repeated spaces")
            shown.done += 1
            yield row

    converter = Converter(TokenizerSpec.of(None, options.lang, Code()))
    with (
        temporary_corpus(options.data, converter, cluster, target) as corpus,
        owned.replacing(target) as stream,
        log.phase("Exporting", corpus.docs, "documents") as shown,
    ):
        write(rows(), stream)
    left_out = sorted(met)
    log.info(f"Wrote {log.plural(corpus.docs, 'document')} to {target}")
    if left_out:
        log.info(f"  This format has no place for: {', '.join(left_out)}.")
    return ExportResult(str(target), corpus.docs, left_out)


def _spacy(rows: Iterator[Row], stream: IO[bytes]) -> None:
    from spacy.attrs import NORM
    from spacy.tokens import DocBin
    from spacy.vocab import Vocab

    from oarlock.corpus.docs import to_doc

    # A row without norms means the words in lower case.
    vocab, docs = Vocab(lex_attr_getters={NORM: str.lower}), DocBin(store_user_data=True)
    for row in rows:
        docs.add(to_doc(vocab, row))
    stream.write(docs.to_bytes())


def _jsonl(rows: Iterator[Row], stream: IO[bytes]) -> None:
    """The shape of `Doc.to_json`, with the id and other columns of the input beside it."""
    for row in rows:
        starts, ends = offsets(row)
        record: dict[str, Any] = orjson.loads(row.get("meta") or "{}")
        record.update({"id": row["id"]} if row.get("id") else {}, text=row["text"])
        tokens = [
            {"id": i, "start": s, "end": e}
            for i, (s, e) in enumerate(zip(starts, ends, strict=True))
        ]
        for name in ("tag", "pos", "morph", "lemma", "dep", "head"):
            for token, value in zip(
                tokens, row.get(name if name == "pos" else f"{name}s") or (), strict=False
            ):
                if value is not None:
                    token[name] = value
        record["tokens"] = tokens

        def span(start: int, end: int, label: str, kb_id: str | None) -> dict[str, Any]:
            place = {"start": tokens[start]["start"], "end": tokens[end - 1]["end"]}  # noqa: B023
            return {**place, "label": label, **({"kb_id": kb_id} if kb_id else {})}

        if row.get("ents"):
            links = row.get("ent_kb_ids") or [None] * len(tokens)
            record["ents"] = [span(*entity, links[entity[0]]) for entity in entities(row["ents"])]
            for token, tag in zip(tokens, row["ents"], strict=True):
                token.update({"ent_unknown": True} if tag is None else {})
        if row.get("ents") or row.get("spans"):
            record["spans"] = {
                group["name"]: [
                    span(s["start"], s["end"], s["label"], s["kb_id"]) for s in group["spans"]
                ]
                for group in row.get("spans") or ()
            }
        if row.get("sent_starts"):
            record["sents"] = [{"start": starts[a], "end": ends[b - 1]} for a, b in _sentences(row)]
        if row.get("cats"):
            record["cats"] = {category["label"]: category["value"] for category in row["cats"]}
        stream.write(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))


def _sentences(row: Row) -> list[tuple[int, int]]:
    starts = [i for i, start in enumerate(row.get("sent_starts") or ()) if start and i]
    return list(pairwise([0, *starts, len(row["words"])]))


def _conllu(rows: Iterator[Row], stream: IO[bytes]) -> None:
    for row in rows:
        lines = [f"# newdoc id = {' '.join(row['id'].split())}" if row.get("id") else "# newdoc"]
        for start, end in _sentences(row):
            # CoNLL-U has no tokens of white space, so a word before one has a space after it.
            kept = [i for i in range(start, end) if row["words"][i].strip()]
            if not kept:
                continue
            numbers = {index: number for number, index in enumerate(kept, 1)}
            spaces = [
                not row.get("spaces") or row["spaces"][i] or i + 1 not in numbers for i in kept
            ]
            text = joined([row["words"][i] for i in kept], spaces)
            lines.append(f"# text = {' '.join(text.split())}")
            lines += [_word(row, i, numbers, space) for i, space in zip(kept, spaces, strict=True)]
            lines.append("")
        stream.write("\n".join([*lines, ""]).encode())


def _word(row: Row, index: int, numbers: dict[int, int], space: bool) -> str:
    def value(column: str) -> Any:
        return row[column][index] if row.get(column) else None

    head = 0 if value("heads") == index else numbers.get(value("heads"))
    dep = "root" if value("deps") == "ROOT" else value("deps")
    misc = [] if space else ["SpaceAfter=No"]
    misc += [f"name={escaped(value('ents') or '_')}"] if row.get("ents") else []
    fields = [numbers[index], *map(value, ("words", "lemmas", "pos", "tags", "morphs"))]
    fields += [head, dep, None, "|".join(misc)]
    return "\t".join(
        "_" if field in (None, "") else _WHITE.sub(" ", str(field)) for field in fields
    )


_WRITERS = {
    ".spacy": (_spacy, ("id", "meta")),
    ".jsonl": (_jsonl, ("ent_ids", "norms", "user_data")),
    ".conllu": (_conllu, ("cats", "spans", "ent_kb_ids", "ent_ids", "norms", "user_data", "meta")),
}
"""Each ending's writer, and the columns that its format has no place for."""
