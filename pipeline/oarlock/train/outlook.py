"""What a call that trains is going to load, as far as its options tell before spaCy is imported.

A wrong guess that PyTorch is needed, or of the language, only costs time.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from oarlock import spec
from oarlock.patches.imports import may_need_torch
from oarlock.registry.layout import FolderLayout
from oarlock.runtime import forks
from oarlock.runtime.child import child_environment, variables_of_kind
from oarlock.runtime.cluster import has_local_workers
from oarlock.storage.location import Location, is_url

Training = spec.Job | spec.Train | spec.Audit
_LANG = re.compile(r'(?m)^lang\s*=\s*"(\w+)"')


@dataclass(frozen=True)
class Outlook:
    """What the recipe of a call is likely to need."""

    may_use_torch: bool
    """If this is False, the recipe is sure not to need PyTorch."""
    ranks_have_torch: bool
    has_transformer: bool
    lang: str | None

    @classmethod
    def of(cls, options: Training) -> "Outlook":
        """Look at the options, and at the text of the config that they name or their folder has."""
        tries = getattr(options, "tries", None) or {}
        base, encoder, vectors = (getattr(options, n, None) for n in ("base", "encoder", "vectors"))
        is_generated = not options.config
        text = _config_text(options)
        found = _LANG.search(text or "")
        lang = found[1] if found else getattr(getattr(options, "data", options), "lang", None)
        settings = (text or "") + json.dumps([options.overrides, tries], default=str)
        has_encoder = is_generated and bool(encoder or "encoder" in tries)
        is_pretrained = bool(base) or has_encoder or (is_generated and bool(vectors))
        ranks_have_torch = is_pretrained or may_need_torch(settings, options.code)
        has_teacher = bool(getattr(options, "teacher", None))
        is_open = text is None or has_teacher or (is_generated and options.asks_for_gpus)
        has_transformer = has_encoder or "spacy-transformers." in settings
        return cls(ranks_have_torch or is_open, ranks_have_torch, has_transformer, lang)


def _config_text(options: Training) -> str | None:
    """Return the config's text, which is empty if it is yet to be made, or None if unknown."""
    try:
        if options.config:
            return Path(options.config).read_text()
        if is_url(str(options.output)):
            return None
        file = FolderLayout(Location.of(options.output)).config.path
        return file.read_text() if file.exists() else ""
    except (OSError, ValueError):  # What is wrong with the config is said later.
        return None


@contextmanager
def forking_children(options: Training, lang: str | None = None) -> Iterator[None]:
    """Have one process import spaCy for all the children of a call that trains on this machine.

    `lang` is the language, if it is known better than the options tell.
    """
    if not has_local_workers(options):
        yield
        return
    outlook = Outlook.of(options)
    # A GPU's children always start afresh.
    has_torch = outlook.ranks_have_torch and not options.asks_for_gpus and bool(find_spec("torch"))
    environment = child_environment() | variables_of_kind(has_torch)
    further = forks.IMPORTED_FOR_TRANSFORMERS if has_torch and outlook.has_transformer else ()
    with forks.fork_server(environment, (*forks.IMPORTED_FOR_TRAINING, *further)):
        if (lang := lang or outlook.lang) and not options.code:
            forks.expect_language(lang)
        yield
