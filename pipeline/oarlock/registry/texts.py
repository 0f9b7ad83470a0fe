"""The texts that a folder's models were trained and scored on, which must not pass as new."""

from contextlib import suppress

import numpy

from oarlock.corpus.manifest import Corpus, is_corpus
from oarlock.errors import InputError
from oarlock.registry.layout import PROMOTED, TRAINED_ON, TRAININGS, FolderLayout
from oarlock.storage.location import Location


def store_trained_on(place: Location, train: Corpus) -> None:
    """Keep the hashes of the training texts in a training's folder, unless they are there."""
    if not (place / TRAINED_ON).exists():
        with (place / TRAINED_ON).writing() as stream:
            numpy.save(stream, train.text_hashes())


def trained_on(place: Location) -> numpy.ndarray:
    """Return the hashes that are kept beside a promoted model."""
    try:
        return _load(place)
    except (FileNotFoundError, ValueError, EOFError):
        raise InputError(
            f"{place / TRAINED_ON} is missing or damaged, so the gate cannot compare fairly. "
            "Restore it, or choose another output."
        ) from None


def all_trained_on(root: Location) -> list[numpy.ndarray]:
    """Return the hashes of every training and promoted model that an output folder keeps."""
    found = []
    for kind in (TRAININGS, PROMOTED):
        for name in (root / kind).names():
            with suppress(FileNotFoundError, NotADirectoryError):
                found.append(_load(root / kind / name))
    return found


def corpora_in(root: Location) -> dict[str, Corpus]:
    """Return the corpus that an output folder keeps for each of train, dev and test."""
    places = {role: FolderLayout(root).corpus(role) for role in ("train", "dev", "test")}
    return {role: Corpus.open(place) for role, place in places.items() if is_corpus(place)}


def _load(place: Location) -> numpy.ndarray:
    with (place / TRAINED_ON).open() as stream:
        return numpy.load(stream, allow_pickle=False)
