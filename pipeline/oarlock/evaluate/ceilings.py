"""The most recall that a pipeline's tokenizer and span suggester allow, whatever it learns."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import islice

from spacy.language import Language
from spacy.tokens import Doc, Span
from thinc.api import NumpyOps

from oarlock import log
from oarlock.corpus.docs import blank_of, to_doc
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.schema import DOC_COLUMNS
from oarlock.corpus.views import SOURCE_COLUMNS, in_real_text
from oarlock.errors import InputError
from oarlock.recipe.recipe import Recipe

LOW = 0.95
HOPELESS = 0.5
SAMPLE = 300
_OF_TOKENS = {"tagger", "morphologizer", "trainable_lemmatizer", "parser"}

Reach = Counter[tuple[str, bool]]
"""For entities, spans and tokens, how many of the gold ones can and cannot be predicted."""


def reach(nlp: Language, pairs: Iterable[tuple[Doc, Doc]]) -> Reach:
    """Each pair is a Doc as the tokenizer has made it, and its gold."""
    found: Reach = Counter()
    factories = {nlp.get_pipe_meta(name).factory: pipe for name, pipe in nlp.pipeline}
    spancat = factories.get("spancat") or factories.get("spancat_singlelabel")
    for own, gold in pairs:
        is_same = own.to_array("ORTH").tobytes() == gold.to_array("ORTH").tobytes()
        wanted = {
            "tokens": [] if is_same else [gold[i : i + 1] for i in range(len(gold))],
            "entities": gold.ents if "ner" in factories else (),
            "spans": gold.spans.get(spancat.key, ()) if spancat else (),  # type: ignore[attr-defined]
        }
        if not factories.keys() & _OF_TOKENS:
            del wanted["tokens"]
        elif is_same:
            found["tokens", True] += len(gold)
        for kind, spans in wanted.items():
            places = [(s.start, s.end) if is_same else _place(own, s) for s in spans]
            if kind == "spans" and places:
                suggested = spancat.suggester([own], ops=NumpyOps()).dataXd  # type: ignore[union-attr]
                possible = set(map(tuple, suggested.tolist()))
                found.update((kind, place in possible) for place in places)
            else:
                sizes = (place and place[1] - place[0] for place in places)
                found.update(
                    (kind, size == 1 if kind == "tokens" else bool(size)) for size in sizes
                )
    return found


def _place(own: Doc, span: Span) -> tuple[int, int] | None:
    same = own.char_span(span.start_char, span.end_char)
    return None if same is None else (same.start, same.end)


def ceilings(found: Reach) -> dict[str, float]:
    """Those that are low."""
    kinds = sorted({kind for kind, _ in +found})
    shares = {kind: found[kind, True] / (found[kind, True] + found[kind, False]) for kind in kinds}
    return {kind: share for kind, share in shares.items() if share < LOW}


def described(kind: str, share: float) -> str:
    makers = "tokenizer and the suggester" if kind == "spans" else "tokenizer"
    return (
        f"The {makers} can produce only {share:.1%} of the gold {kind}, so recall cannot be higher."
    )


def check_ceilings(recipe: Recipe, corpora: Mapping[str, Corpus]) -> list[str]:
    """On the first training documents. A generated config that cannot work is refused."""
    if (train := corpora.get("train")) is None or set(train.manifest["annotated"]) <= {"cats"}:
        return []
    section, nlp = recipe.config.get("oarlock", {}), recipe.nlp
    rows = islice(
        train.rows([*DOC_COLUMNS, *SOURCE_COLUMNS * section.get("real_text", False)]), SAMPLE
    )
    real = (row for row in map(in_real_text, rows) if len(row["text"]) < 20_000)
    try:
        low = ceilings(reach(nlp, ((blank_of(nlp, row), to_doc(nlp.vocab, row)) for row in real)))
    except Exception as error:  # A tokenizer or a suggester may work only once it is initialised.
        log.debug(log.traceback_of(error))
        return []
    for kind, share in low.items():
        if share < HOPELESS and section:
            other = "--nlp.tokenizer.segmenter jieba, after `pip install jieba`"
            remedy = other if nlp.lang == "zh" else "--lang, or a --config with another tokenizer"
            raise InputError(
                f"{described(kind, share)} The language is {nlp.lang!r}. Give {remedy}."
            )
    return [described(kind, share) for kind, share in low.items()]
