"""The texts that a folder's models were trained and scored on, which must not pass as new."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import numpy

from oarlock.corpus.manifest import MANIFEST_FILE, Corpus, is_corpus
from oarlock.corpus.marks import phrase_hashes, teachers_doubts
from oarlock.corpus.near_duplicates import find_in_signatures, save_signatures
from oarlock.corpus.passages import find_repeated
from oarlock.errors import InputError
from oarlock.registry.layout import (
    CROSS_VALIDATED,
    FOR_THE_GATE,
    GATE_SET,
    GIVEN_TEXTS,
    MODEL_LABELLED,
    PROMOTED,
    SEEN,
    SIGNATURES,
    TRAINED_ON,
    TRAININGS,
    FolderLayout,
)
from oarlock.storage.commits import CORPUS
from oarlock.storage.location import Location, copy_folder


def store_trained_on(place: Location, train: Corpus) -> None:
    """Keep the hashes of the training texts in a training's folder, unless they are there."""
    if (place / TRAINED_ON).exists():
        return
    hashes = train.text_hashes()
    if (doubts := teachers_doubts(train)) is not None:
        with (place / MODEL_LABELLED).writing() as stream:
            numpy.save(stream, hashes[~numpy.isnan(doubts)])
    with (place / TRAINED_ON).writing() as stream:
        numpy.save(stream, hashes)


def store_cross_validated(place: Location, probabilities: numpy.ndarray) -> None:
    """Keep a row of probabilities for each training text, in the order of the model's labels."""
    with (place / CROSS_VALIDATED).writing() as stream:
        numpy.save(stream, probabilities.astype("float32"))


def cross_validated(place: Location) -> numpy.ndarray:
    """Return the probabilities that `store_cross_validated` has kept."""
    return _load(place / CROSS_VALIDATED)


def store_for_the_gate(training: Location, train: Corpus, test: Corpus, is_held_out: bool) -> None:
    """Keep in a training's folder what later gates need, if its model is promoted.

    That is what shows near duplicates of its training texts, which test texts stand in them, and
    the test set itself if it was held out.
    """
    place = training / FOR_THE_GATE
    (place / TRAINED_ON).remove()  # It is written last, and so says that the rest is whole.
    place.remove()
    with (place / SIGNATURES).writing() as stream:
        save_signatures(train, stream)
    with (place / SEEN).writing() as stream:
        numpy.save(stream, test.text_hashes()[find_repeated(test, train)])
    if is_held_out:
        for part in test.parts:
            with part.open() as source, (place / GATE_SET / part.name).writing() as target:
                shutil.copyfileobj(source, target)
        manifest = {"format_version": CORPUS.version, **test.manifest}
        (place / GATE_SET / MANIFEST_FILE).write_json(manifest)
    store_trained_on(place, train)


def copy_for_the_gate(training: Location, place: Location) -> None:
    """Put beside a promoted model what later gates need.

    Of a model that no gate has judged, only the exact training texts are known.
    """
    if (training / FOR_THE_GATE / TRAINED_ON).exists():
        copy_folder(training / FOR_THE_GATE, place, durable=True)
        return
    with (place / TRAINED_ON).writing() as stream:
        numpy.save(stream, trained_on(training))


def trained_on(place: Location) -> numpy.ndarray:
    """Return the hashes of the training texts beside a model, or none if it has no record."""
    return _load(place / TRAINED_ON) if (place / TRAINED_ON).exists() else numpy.empty(0, "uint64")


def gate_set_of(place: Location) -> Corpus | None:
    """Return the held-out set on which a promoted model has passed the gate, if it had one."""
    if not (place / GATE_SET).exists():
        return None
    with _needed(place / GATE_SET / MANIFEST_FILE) as file:
        return Corpus(file.parent, file.read_json())


def seen_by(place: Location, test: Corpus) -> set[int]:
    """Return the positions of the documents that a promoted model's training data nearly had.

    Of a model that has no signatures, only the exact texts are known.
    """
    with _needed(place / TRAINED_ON) as file:
        hashes = _load(file)
    seen = set(numpy.flatnonzero(numpy.isin(test.text_hashes(), hashes)).tolist())
    if (place / SEEN).exists():
        with _needed(place / SEEN) as file:
            seen.update(numpy.flatnonzero(numpy.isin(test.text_hashes(), _load(file))).tolist())
    if (place / SIGNATURES).exists():
        with _needed(place / SIGNATURES) as file, file.open() as stream:
            seen.update(find_in_signatures(test, stream, len(hashes)).positions.tolist())
    return seen


def remember_given(layout: FolderLayout, corpora: Mapping[str, Corpus]) -> None:
    """Keep the hashes of the texts of each corpus that was given, and so lies elsewhere."""
    folder = layout.corpus(GIVEN_TEXTS)
    for role, corpus in corpora.items():
        file = folder / f"{role}-{corpus.fingerprint}.npy"
        if corpus.root.parent != folder.parent and not file.exists():
            with file.writing() as stream:
                numpy.save(stream, phrase_hashes(corpus))
        for name in folder.names():
            if name.startswith(f"{role}-") and name != file.name:
                (folder / name).remove()


def all_labelled(root: Location) -> list[numpy.ndarray]:
    """Return hashes of all the texts that an output folder's models were trained or scored on.

    Some are of the exact texts, and some ignore case and spacing. A teacher's labels do not count.
    """
    layout = FolderLayout(root)
    given = layout.corpus(GIVEN_TEXTS)
    files = [given / name for name in given.names() if name.endswith(".npy")]
    for kind in (TRAININGS, PROMOTED):
        files += [root / kind / name / TRAINED_ON for name in (root / kind).names()]
    found = []
    for file in files:
        with suppress(FileNotFoundError, NotADirectoryError):
            hashes, by_teacher = _load(file), file.parent / MODEL_LABELLED
            found.append(
                numpy.setdiff1d(hashes, _load(by_teacher)) if by_teacher.exists() else hashes
            )
    for place in map(layout.corpus, ("train", "dev", "test", GATE_SET)):
        if is_corpus(place):
            found.append(phrase_hashes(Corpus.open(place)))
    return found


@contextmanager
def _needed(file: Location) -> Iterator[Location]:
    try:
        yield file
    except (FileNotFoundError, ValueError, EOFError):
        raise InputError(
            f"{file} is missing or damaged, so the gate cannot compare fairly. "
            "Restore it, or choose another output."
        ) from None


def _load(file: Location) -> numpy.ndarray:
    with file.open() as stream:
        return numpy.load(stream, allow_pickle=False)
