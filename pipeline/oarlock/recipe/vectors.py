"""Static vectors: the package, folder or file that a user names, and the layers that read them."""

from pathlib import Path

import spacy
from spacy.language import Language
from spacy.training.initialize import convert_vectors
from spacy.vectors import Vectors  # type: ignore[import-not-found]
from thinc.api import Model

from oarlock import log
from oarlock.errors import InputError, describe, machine_fault
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location, version_of


def readers_of_vectors(nlp: Language) -> list[str]:
    """Return the enabled components that have a layer which reads static vectors."""
    names = []
    for name, pipe in nlp.pipeline:
        model = getattr(pipe, "model", None)
        if isinstance(model, Model) and any(n.name == "static_vectors" for n in model.walk()):
            names.append(name)
    return names


def require_vectors(nlp: Language) -> None:
    """Raise if a layer reads static vectors, and the pipeline's vocabulary has none."""
    vectors = nlp.vocab.vectors
    if isinstance(vectors, Vectors) and not vectors.size and (readers := readers_of_vectors(nlp)):
        named = nlp.config.interpolate()["initialize"]["vectors"]
        cause = f"{named} has none" if named else "the config names none"
        raise InputError(
            f"{readers[0]} reads static vectors, and {cause}. Give a model that has some, such as "
            "en_core_web_md, with --paths.vectors or --vectors, or train without them "
            "(include_static_vectors = false)."
        )


def language_of_vectors(name: str | None) -> str | None:
    """Return the language of the model that holds these vectors. A file of vectors has none.

    spaCy takes a model's vectors only for a pipeline of its language.
    """
    if not name:
        return None
    folder = spacy.util.get_package_path(name) if spacy.util.is_package(name) else Path(name)
    if not (folder / "meta.json").is_file():
        return None
    lang = Location.of(folder / "meta.json").read_json()["lang"]
    log.info(f"Language {lang!r}, because the vectors {name} are for it.")
    return lang


def loadable(name: str, lang: str, root: Location) -> str:
    """Return a name under which spaCy loads these vectors.

    A file is converted once, into a folder under `root`.
    """
    given = Location.of(name)
    if spacy.util.is_package(name) or (given.is_local and (given / "meta.json").exists()):
        return name
    if not (given.is_local and given.path.is_file()):
        raise InputError(
            f"--vectors {name} is no installed package, model folder or local file. For a "
            f"package, run `python -m spacy download {name}`."
        )
    folder = root / fingerprint(given.url, version_of(given.info()), lang)
    if not folder.path.exists():
        nlp = spacy.blank(lang)
        draft = root / ".draft"
        try:
            with log.phase(f"Converting {given.name}"):
                convert_vectors(nlp, given.path, truncate=0, prune=-1, name=given.name)
        except Exception as error:
            raise machine_fault(error) or InputError(
                f"{given} is not a file of vectors ({describe(error)[:200]}). It needs a word and "
                "its numbers on each line, as word2vec and fastText write them."
            ) from None
        draft.remove()
        root.path.mkdir(parents=True, exist_ok=True)
        nlp.to_disk(draft.path)
        draft.move(folder)
    return folder.url
