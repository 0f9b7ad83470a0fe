"""Saved spaCy pipelines, as workers load them."""

import os
from dataclasses import dataclass
from importlib import metadata
from typing import TYPE_CHECKING

from oarlock.errors import InputError, OarlockError, describe
from oarlock.pipelines.code import Code
from oarlock.storage.fingerprint import fingerprint, folder_fingerprint
from oarlock.storage.folders import on_local_disk
from oarlock.storage.location import Location, is_url

if TYPE_CHECKING:
    from spacy.language import Language


@dataclass(frozen=True)
class ModelSpec:
    name: str
    """An absolute folder, a URL, or an installed package."""
    digest: str
    code: Code

    @classmethod
    def of(cls, model: str | os.PathLike[str], code: Code) -> "ModelSpec":
        folder = Location.of(model)
        if (folder / "config.cfg").exists() and (folder / "meta.json").exists():
            return cls(folder.url, fingerprint(folder_fingerprint(folder), code.digest), code)
        try:
            release = metadata.version(os.fspath(model))
        except (metadata.PackageNotFoundError, ValueError):
            inside = folder / "model-best"
            remedy = f"Did you mean {inside}?" if inside.exists() else "Check the path."
            raise InputError(
                f"{Location(os.fspath(model))} is neither a spaCy model folder "
                f"nor an installed package. {remedy}"
            ) from None
        return cls(os.fspath(model), fingerprint(model, release, code.digest), code)

    @property
    def locations(self) -> list[Location]:
        """What workers must be able to see."""
        return [Location(self.name)] if os.path.isabs(self.name) or is_url(self.name) else []

    @property
    def shared_place(self) -> Location | None:
        """If the model is on remote storage, that may be all that workers share with us."""
        return Location(self.name) if is_url(self.name) else None

    def __str__(self) -> str:
        return str(Location(self.name))

    def build(self) -> "Language":
        import spacy

        from oarlock.pipelines import devices

        self.code.load()
        devices.use()
        try:
            if not is_url(self.name):
                return spacy.load(self.name)
            with on_local_disk(Location(self.name)) as folder:
                return spacy.load(folder)
        except OarlockError:
            raise
        except Exception as error:
            cause = describe(error).split("\n\n")[0]
            raise InputError(
                f"{self} does not load: {cause}\nIf it has custom components, give --code."
            ) from None
