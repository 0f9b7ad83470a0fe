"""A run's output folder: its trainings, and the `model-best` and `model-last` that show one."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from oarlock.errors import InputError
from oarlock.storage import commits
from oarlock.storage.fingerprint import folder_fingerprint
from oarlock.storage.location import Location, unique_name
from oarlock.train.state import State

FORMAT = commits.Format("run", 1)
SHOWN = {"model-best": "best", "model-last": "last"}
_OWN_FOLDERS = ("trainings",)
_WRITTEN = re.compile(r"\.?(?:model|checkpoint)-(\d{8})-(\w+).*|\.\w+\.draft")


@dataclass
class Training:
    name: str
    identity: dict[str, Any]
    limits: dict[str, Any]
    seed: int
    shares: int
    blas: str | None = None
    tag: str = ""
    """Of the only group whose checkpoints may be committed."""
    state: State = field(default_factory=State)


def check_output(root: Location) -> dict[str, str]:
    """Refuse to replace what Oarlock did not write. Returns the digests of the models shown."""
    if root.path.is_file():
        raise InputError(f"{root} is a file. Give a folder as the output.")
    pointer = commits.latest(root, FORMAT)
    present = {name: folder_fingerprint(root / name) for name in SHOWN if (root / name).exists()}
    foreign = [
        name for name, digest in present.items() if digest not in (pointer or {}).get("ours", ())
    ]
    foreign += [name for name in _OWN_FOLDERS if pointer is None and (root / name).exists()]
    if foreign:
        raise InputError(
            f"{root / foreign[0]} was not written by Oarlock, or has been changed since. "
            "Move it away, or choose another output."
        )
    return present


class RunFolder:
    def __init__(self, writer: commits.Writer, shown: dict[str, str]) -> None:
        self.root = writer.root
        stored = (writer.state or {}).get("trainings", [])
        known = (Training(**{**one, "state": State(**one["state"])}) for one in stored)
        # Deleting a training's folder is how a user frees its space.
        self.trainings = [training for training in known if self.place_of(training).exists()]
        """The current one is last."""
        self._writer = writer
        self._shown = shown

    @classmethod
    @contextmanager
    def open(cls, root: Location) -> Iterator["RunFolder"]:
        if not root.is_local:
            raise InputError(f"{root} is a URL. Models are written to a local or mounted folder.")
        if not (root / commits.STATE).exists():
            check_output(root)  # Before the lease, so that nothing is left in a stranger's folder.
        with commits.writing(root, FORMAT) as writer:
            folder = cls(writer, check_output(root))
            folder.commit()
            if folder.trainings:
                folder.catch_up(folder.trainings[-1])
            yield folder

    def place_of(self, training: Training) -> Location:
        return self.root / "trainings" / training.name

    def next_name(self) -> str:
        taken = [int(training.name) for training in self.trainings]
        taken += [int(name) for name in (self.root / "trainings").names() if name.isdecimal()]
        return f"{max(taken, default=0) + 1:04}"

    def make_current(self, training: Training) -> None:
        self.trainings = [other for other in self.trainings if other is not training] + [training]
        self.commit()
        self._show(training)

    def admit_group(self, training: Training) -> None:
        """Give the training a new tag. Whatever earlier ranks write from now on is ignored."""
        training.tag = unique_name()
        self.commit()
        self._prune(training)

    def catch_up(self, training: Training) -> None:
        """Commit the newest whole checkpoint of the admitted group, and show its models."""
        place = self.place_of(training)
        stems = [name.removesuffix(".json") for name in place.names() if name.endswith(".json")]
        saved = [stem for stem in stems if stem.startswith("checkpoint-") and training.tag in stem]
        if training.tag and saved and max(saved) != training.state.checkpoint:
            training.state = State(**(place / f"{max(saved)}.json").read_json())
            self.commit()
            self._prune(training)
        self._show(training)

    def commit(self) -> None:
        models = [getattr(t.state, role) for t in self.trainings[-1:] for role in SHOWN.values()]
        ours = {*self._shown.values(), *(model["digest"] for model in models if model)}
        self._writer.commit({"trainings": list(map(asdict, self.trainings)), "ours": sorted(ours)})

    def check_lease(self) -> None:
        self._writer.check()

    def _show(self, training: Training) -> None:
        swap = self.root / commits.STATE / "swap"
        for name, role in SHOWN.items():
            model = getattr(training.state, role)
            if model is None or self._shown.get(name) == model["digest"]:
                continue
            source = self.place_of(training) / model["name"]
            if not source.exists():
                raise InputError(f"{source} has been deleted. Delete {source.parent} too.")
            self._writer.check()
            swap.remove()
            shutil.copytree(source.path, (swap / "new").path)
            self._writer.check()
            if (self.root / name).exists():
                (self.root / name).move(swap / "old")
            (swap / "new").move(self.root / name)
            self._shown[name] = model["digest"]
            swap.remove()

    def _prune(self, training: Training) -> None:
        """Delete what the committed state no longer needs, but not what is being written."""
        state, place = training.state, self.place_of(training)
        needed = {f"{state.checkpoint}.json", f"{state.checkpoint}.npz"}
        needed |= {model["name"] for model in (state.best, state.last) if model}
        writing = state.checkpoint is not None and training.tag in state.checkpoint
        for name in set(place.names()) - needed:
            if match := _WRITTEN.fullmatch(name):
                newer = match[1] is None or (
                    match[2] == training.tag and int(match[1]) >= state.step - 1
                )
                if not (writing and newer) or state.finished:
                    (place / name).remove()
