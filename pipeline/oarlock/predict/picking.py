"""The texts most worth labelling: doubtful, unlike each other, and not labelled already."""

import heapq

import numpy
import pyarrow as pa

from oarlock import log
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.marks import phrase_hash
from oarlock.corpus.schema import SCHEMA
from oarlock.errors import InputError
from oarlock.model.loading import ModelSpec
from oarlock.registry.texts import all_labelled
from oarlock.storage.location import Location

POOL = 5
"""For each text that is wanted, this many of the most doubtful are looked at."""
SMALLEST_POOL = 1000
READ_CHARACTERS = 2000


def labelled_texts(model: ModelSpec) -> numpy.ndarray:
    """Return the sorted hashes of the train, dev and test texts in a model's folder."""
    found = [hashes for root in _run_folders(model) for hashes in all_labelled(root)]
    if not found:
        log.warning(
            f"{model} is not in the folder of its training, so the texts that it was trained on "
            "are unknown, and may be picked."
        )
    return numpy.unique(numpy.concatenate([numpy.empty(0, "uint64"), *found]))


def _run_folders(model: ModelSpec) -> set[Location]:
    """Return the output folders that a model may come from.

    One is the folder that it lies in. A model that has been copied elsewhere names the other.
    """
    folders = {place.parent for place in model.locations}
    if output := model.meta().get("oarlock", {}).get("output"):
        folders.add(Location(output))
    return {place for place in folders if place.is_local or place.url in model.name}


def pick(corpus: Corpus, count: int, labelled: numpy.ndarray) -> pa.Table:
    """Return up to `count` rows that are most worth labelling, the best first.

    `labelled` is what `labelled_texts` returns.
    """
    pool = _most_doubtful(corpus, max(POOL * count, SMALLEST_POOL), labelled)
    if not pool:
        raise InputError("Every one of these texts is labelled already. Give new texts.")
    if len(pool) < count:
        log.warning(f"--pick is {count:,}, and only {log.plural(len(pool), 'text', 'are')} new.")
    doubts, negated_positions, _, texts = zip(*pool, strict=True)
    if not any(doubts):
        log.warning("this model gives no confidence, so the texts are picked only to be unlike.")
    chosen = _unlike(list(texts), numpy.array(doubts), min(count, len(pool)))
    return corpus.take(-numpy.array(negated_positions)[chosen], SCHEMA.names)


def _most_doubtful(
    corpus: Corpus, size: int, labelled: numpy.ndarray
) -> list[tuple[float, int, int, str]]:
    """Return the doubt, negated position, hash and text of the most doubtful unlabelled rows.

    Of equal texts, the first is taken.
    """
    pool: list[tuple[float, int, int, str]] = []
    held = set[int]()

    def is_labelled(key: int) -> bool:
        at = labelled.searchsorted(numpy.uint64(key))
        return bool(at < len(labelled) and labelled[at] == key)

    with log.phase("Picking texts", corpus.docs, "documents") as shown:
        for position, row in enumerate(corpus.rows(["text", "text_hash", "doubt"])):
            shown.done += 1
            if len(pool) == size and row["doubt"] <= pool[0][0]:
                continue
            key = phrase_hash(row["text"])
            if not (key in held or is_labelled(key) or is_labelled(row["text_hash"])):
                held.add(key)
                heapq.heappush(pool, (row["doubt"], -position, key, row["text"][:READ_CHARACTERS]))
                if len(pool) > size:
                    _, _, dropped_key, _ = heapq.heappop(pool)
                    held.remove(dropped_key)
    return sorted(pool, reverse=True)


def _unlike(texts: list[str], doubts: numpy.ndarray, count: int) -> list[int]:
    """Choose, one after another, the text with most doubt after a discount for its likeness.

    A text's likeness is its greatest TF-IDF similarity to any that has been chosen.
    """
    from sklearn.feature_extraction.text import TfidfVectorizer

    # A script without spaces has a feature for each character.
    words = r"[\u0e00-\u0e7f\u3040-\u9fff]|\w+|\S"
    vectors = TfidfVectorizer(token_pattern=words, sublinear_tf=True).fit_transform(texts)
    by_word = vectors.T.tocsr()
    likeness = numpy.zeros(len(texts))
    chosen: list[int] = []
    with log.phase("Choosing among the most doubtful", count, "texts") as shown:
        while len(chosen) < count:
            worth = (doubts + 1e-6) * (1 - likeness)
            best = int(worth.argmax())
            chosen.append(best)
            likeness = numpy.maximum(likeness, (vectors[best] @ by_word).toarray()[0])
            likeness[best] = numpy.inf
            shown.done += 1
    return chosen
