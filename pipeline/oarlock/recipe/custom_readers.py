"""What a run adds to a config whose corpora are read by the user's own readers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from oarlock.corpus.manifest import Corpus


@dataclass(frozen=True)
class CustomReaders:
    """The files and the held-out documents for such readers. It is unpickled without spaCy."""

    files: Mapping[str, list[str]] = field(default_factory=dict)
    """The files of each role that has several. The reader is called with each as `paths.ROLE`."""
    held_out: Mapping[str, list[Corpus]] = field(default_factory=dict)
    """For each role, documents that its reader yields too, and that have been given another."""
    not_to_copy: list[Corpus] = field(default_factory=list)
    """The training reader's examples are left out if they have one of these texts."""
    has_copies: bool = False
    """Whether the training files are known to have such texts, which then shape the training."""
    reads_elsewhere: bool = False
    """Whether nothing shows that the training reader reads the run's training files."""
