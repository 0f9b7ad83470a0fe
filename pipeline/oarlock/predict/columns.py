"""What `annotate`'s options do to a prediction: `--min-score` and `--columns`."""

from collections.abc import Sequence
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

import orjson

from oarlock.corpus.marks import CATS, ENTS, SPANS
from oarlock.errors import InputError
from oarlock.model.device import on_host
from oarlock.predict.confidence import DocScores

if TYPE_CHECKING:
    from spacy.tokens import Doc

OF_TOKENS = {
    "words": "text",
    "lemmas": "lemma_",
    "tags": "tag_",
    "pos": "pos_",
    "morphs": "morph",
    "deps": "dep_",
}
OF_ENTITIES = {"ent_ids": "id_", "ent_kb_ids": "kb_id_"}
"""Each of these columns lists this attribute of the tokens, or of the entities."""
EXTENSION = "_."


def check_columns(names: Sequence[str]) -> None:
    """Refuse a column that no model has."""
    known = [*OF_TOKENS, *OF_ENTITIES]
    for name in names:
        if name not in known and not name.startswith(EXTENSION):
            near = get_close_matches(name, known, 1)
            remedy = f"Choose from {', '.join(known)}, or give an extension as {EXTENSION}{name}."
            raise InputError(
                f"--columns has no {name!r}. {f'Did you mean {near[0]}?' if near else remedy}"
            )


def drop_unsure(doc: "Doc", scored: DocScores, least: float) -> None:
    """Remove the entities, spans and classes that score under `least`. `doc.cats` stays whole."""
    scored.marks = [mark for mark in scored.marks if mark.score is None or mark.score >= least]
    kept = {mark[:4] for mark in scored.marks if mark.kind != CATS}

    def is_kept(kind: str, span: Any) -> bool:
        return (kind, span.start_char, span.end_char, span.label_) in kept

    if unsure := [ent for ent in doc.ents if not is_kept(ENTS, ent)]:
        doc.set_ents([], outside=unsure, default="unmodified")
    for name, group in list(doc.spans.items()):
        dropped = [at for at, span in enumerate(group) if not is_kept(SPANS + name, span)]
        if not dropped:
            continue
        # spaCy's `del group[at]` erases the wrong span.
        doc.spans[name] = [span for at, span in enumerate(group) if at not in dropped]
        doc.spans[name].attrs = attrs = dict(group.attrs)
        if (scores := attrs.get("scores")) is not None:
            scores = on_host(scores).tolist() if hasattr(scores, "shape") else scores
            attrs["scores"] = [one for at, one in enumerate(scores) if at not in dropped]


def columns_for(doc: "Doc", names: Sequence[str]) -> dict[str, Any]:
    """Return the value of each column, as JSON can hold it."""
    found: dict[str, Any] = {}
    for name in names:
        if name in OF_TOKENS:
            found[name] = [str(getattr(token, OF_TOKENS[name])) for token in doc]
        elif name in OF_ENTITIES:
            found[name] = [getattr(ent, OF_ENTITIES[name]) for ent in doc.ents]
        else:
            found[name] = _extension(doc, name.removeprefix(EXTENSION))
    return found


def _extension(doc: "Doc", name: str) -> Any:
    """Return an extension of the Doc, or else a list of that of its entities or its tokens."""
    from spacy.tokens import Doc, Span, Token

    if Doc.has_extension(name):
        value = doc._.get(name)
    elif Span.has_extension(name):
        value = [ent._.get(name) for ent in doc.ents]
    elif Token.has_extension(name):
        value = [token._.get(name) for token in doc]
    else:
        raise InputError(
            f"--columns names the extension {name!r}, which no Doc, Span or Token has. Check its "
            "spelling, and give the --code that sets it."
        )
    return orjson.loads(
        orjson.dumps(value, str, orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS)
    )
