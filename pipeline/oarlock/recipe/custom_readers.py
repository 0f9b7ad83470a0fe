"""What a run adds to a config whose corpora are read by the user's own readers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from oarlock.corpus.manifest import Corpus


@dataclass(frozen=True)
class CustomReaders:
    """The files and the held-out documents for such readers. It is unpickled without spaCy."""

    files: Mapping[str, list[str]] = field(default_factory=dict)
    """The files of each role that has several. The reader is called with each as `paths.ROLE`."""
    held_out: Corpus | None = None
    """The training reader yields these documents too, and they must not be trained on."""
