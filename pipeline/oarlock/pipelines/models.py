"""Saved spaCy pipelines, as workers load them."""

import os
from dataclasses import dataclass
from importlib import metadata
from typing import TYPE_CHECKING

from oarlock.errors import InputError, OarlockError, describe
from oarlock.pipelines.code import Code
from oarlock.storage.fingerprint import fingerprint, folder_fingerprint
from oarlock.storage.location import Location

if TYPE_CHECKING:
    from spacy.language import Language


@dataclass(frozen=True)
class ModelSpec:
    name: str
    """An absolute folder, or an installed package."""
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
                f"{model} is neither a spaCy model folder nor an installed package. {remedy}"
            ) from None
        return cls(os.fspath(model), fingerprint(model, release, code.digest), code)

    @property
    def locations(self) -> list[Location]:
        """What workers must be able to see."""
        return [Location(self.name)] if os.path.isabs(self.name) else []

    def build(self) -> "Language":
        import spacy

        from oarlock.pipelines import blas

        self.code.load()
        blas.use()
        try:
            return spacy.load(self.name)
        except OarlockError:
            raise
        except Exception as error:
            cause = describe(error).split("\n\n")[0]
            raise InputError(
                f"{self.name} does not load: {cause}\nIf it has custom components, give --code."
            ) from None
