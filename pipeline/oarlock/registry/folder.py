"""A run's output folder: its trainings, its promoted models, and the folders that show them."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from oarlock import log
from oarlock.errors import InputError
from oarlock.registry import history
from oarlock.registry.history import PAPERS, Entry
from oarlock.storage import commits, owned
from oarlock.storage.commits import RUN
from oarlock.storage.fingerprint import folder_fingerprint
from oarlock.storage.location import Location, copy_folder, remove_folder, unique_name
from oarlock.storage.logfile import logging_to
from oarlock.train.rank.state import State

SHOWN = ("model-best", "model-last", "model-previous", "model-current")
CODE = "functions.py"
"""The user's code, beside the models that need it."""
LOG_FILE = "oarlock.log"
_OWN_FOLDERS = ("trainings", "promoted")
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
    """Refuse a folder in which other people's files would be replaced. Returns models' digests."""
    if root.is_local and root.path.is_file():
        raise InputError(f"{root} is a file. Give a folder as the output.")
    pointer, names = commits.latest(root, RUN), root.names()
    with log.phase(f"Checking the models in {root}"):
        present = {name: folder_fingerprint(root / name) for name in SHOWN if name in names}
    known = pointer or {}
    foreign = [
        name
        for name, digest in present.items()
        if digest not in known.get("ours", ()) and name != known.get("replacing")
    ]
    foreign += [name for name in _OWN_FOLDERS if pointer is None and name in names]
    if foreign:
        raise InputError(
            f"{root / foreign[0]} was not written by Oarlock, or has been changed since. "
            "Move it away, or choose another output."
        )
    return present


class RunFolder:
    def __init__(self, writer: commits.Writer, shown: dict[str, str]) -> None:
        self.root = writer.root
        stored = writer.state or {}
        known = (
            Training(**{**t, "state": State(**t["state"])}) for t in stored.get("trainings", [])
        )
        # Deleting a training's folder is how a user frees its space.
        self.trainings = [t for t in known if (self.place_of(t) / "config.cfg").exists()]
        """The current one is last."""
        self.promoted: dict[str, dict[str, Any]] = stored.get("promoted", {})
        """The folder name and digest of the "current", "previous" and "reference" model."""
        self.outcome: dict[str, Any] = stored.get("outcome", {})
        """Of the last evaluation and gate, for a run in which nothing has changed."""
        self.history = history.entries_of(self.root, stored)
        self.on_entry: Callable[[Entry, Location], None] = lambda entry, place: None
        """Adds to a new training's entry, and to its folder."""
        self._writer = writer
        self._shown = shown
        self._replacing: str | None = stored.get("replacing")
        """The shown folder that may be half written, on an object store."""

    @classmethod
    @contextmanager
    def open(cls, root: Location) -> Iterator["RunFolder"]:
        if not (root / commits.STATE).exists():
            check_output(root)  # Before the lease, so that nothing is left in a stranger's folder.
        with commits.writing(root, RUN) as writer, logging_to(root / LOG_FILE):
            folder = cls(writer, check_output(root))
            if "history" not in (writer.state or {}):
                folder._file_old_papers()
            folder.commit()
            if folder.trainings:
                folder.catch_up(folder.trainings[-1])
            folder.promote(folder.promoted)
            yield folder

    def place_of(self, training: Training) -> Location:
        return self.root / "trainings" / training.name

    def promoted_place(self, name: str) -> Location:
        return self.root / "promoted" / name

    def entry_of(self, training: Training) -> Entry | None:
        return next((one for one in reversed(self.history) if one.training == training.name), None)

    def verdicts_on(self, digest: str | None) -> set[str]:
        """Training again on the same data gives the same model."""
        return {entry.verdict for entry in self.history if entry.digest == digest}

    def next_name(self) -> str:
        taken = [int(entry.training or 0) for entry in self.history]
        taken += [int(name) for name in (self.root / "trainings").names() if name.isdecimal()]
        return f"{max(taken, default=0) + 1:04}"

    def make_current(self, training: Training, keep: int) -> None:
        """Of the trainings, the `keep` that were used last stay."""
        entry = self.entry_of(training)
        if not entry or (entry.digest and not training.state.finished):
            before = [{**t.identity, **t.limits} for t in [*self.trainings[-1:], training]]
            changes = (
                ["the number of steps"] if entry else history.differences(before[0], before[-1])
            )
            self.history.append(entry := history.next_entry(self.history, training.name, changes))
            self.on_entry(entry, self.place_of(training))
        self.trainings = [other for other in self.trainings if other is not training] + [training]
        for old in self.trainings[:-keep]:
            log.info(f"Deleting {self.place_of(old)}: --keep is {keep}.")
            remove_folder(self.place_of(old))
        del self.trainings[:-keep]
        self.commit()
        self._show()

    def adopt(self, training: Training, source: Location, keep: int) -> None:
        """Make another folder's training, which lies in `source`, the current one here."""
        same = [own for own in self.trainings if own.state.best == training.state.best]
        if not same:
            same = [replace(training, name=self.next_name())]
            with log.phase("Copying the training", sum(source.files().values()), "bytes") as shown:
                copy_folder(source, self.place_of(same[0]), shown.reach, durable=True)
        self.make_current(same[0], keep)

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
        if training.tag and saved:
            state = State(**(place / f"{max(saved)}.json").read_json())
            known = training.state
            if (state.checkpoint, state.pending) != (known.checkpoint, known.pending):
                training.state = state
                self.commit()
                self._prune(training)
        self._show()

    def promote(self, promoted: dict[str, dict[str, Any]]) -> None:
        """Commit and show these models, whose folders are written, and delete the others."""
        if promoted != self.promoted:
            self.promoted = promoted
            self.commit()
        self._show()
        kept = {model["name"] for model in promoted.values()}
        for name in set((self.root / "promoted").names()) - kept:
            if re.fullmatch(r"[0-9a-f]{16}", name):
                self.promoted_place(name).remove()

    def file_papers(self, training: Training) -> None:
        """Keep the scores and the report at the top with their training and its promoted model."""
        assert training.state.best
        places = [self.place_of(training)]
        for model in self.promoted.values():
            place = self.promoted_place(model["name"])
            if (
                model["digest"] == training.state.best["digest"]
                and not (place / PAPERS[-1]).exists()
            ):
                places.append(place)
        for place in places:
            for name in PAPERS:
                (place / name).write((self.root / name).read())
        self._show_papers("model-current")

    def _file_old_papers(self) -> None:
        for training in self.trainings:
            if (
                (entry := self.entry_of(training))
                and entry.scores
                and (self.root / PAPERS[-1]).exists()
            ):
                self.file_papers(training)
                self._show_papers("model-best")

    def commit(self) -> None:
        for training in self.trainings[-1:]:
            if (entry := self.entry_of(training)) and (best := training.state.best):
                entry.dev_score = best["score"]
                if training.state.finished and not entry.digest:
                    entry.verdict, entry.digest = history.TRAINED, best["digest"]
        ours = {*self._shown.values(), *(digest for _, digest in self._to_show().values())}
        self._writer.commit(
            {
                "trainings": list(map(asdict, self.trainings)),
                "promoted": self.promoted,
                "outcome": self.outcome,
                "history": list(map(asdict, self.history)),
                "ours": sorted(ours),
                "replacing": self._replacing,
            }
        )

    def check_lease(self) -> None:
        self._writer.check()

    def _to_show(self) -> dict[str, tuple[Location, str]]:
        """The source and the digest of each folder."""
        wanted = {}
        for training in self.trainings[-1:]:
            for role in ("best", "last"):
                if model := getattr(training.state, role):
                    source = self.place_of(training) / model["name"]
                    wanted[f"model-{role}"] = source, model["digest"]
        for role in ("previous", "current"):
            if model := self.promoted.get(role):
                source = self.promoted_place(model["name"]) / "model"
                wanted[f"model-{role}"] = source, model["digest"]
        return wanted

    def _show(self) -> None:
        for name, (source, digest) in self._to_show().items():
            if self._shown.get(name) == digest:
                continue
            if not source.exists():
                raise InputError(f"{source} has been deleted. Delete {source.parent} too.")
            self._writer.check()
            self._show_papers(name, is_there=False)
            with log.phase(f"Copying {name}", sum(source.files().values()), "bytes") as shown:
                swap = self._swap if self.root.is_local else self._overwrite
                swap(source, name, shown)
            self._shown[name] = digest
            self._show_papers(name)

    def _show_papers(self, model: str, is_there: bool = True) -> None:
        """Those at the top go before their model does, and come after it."""
        if model == "model-best" and self.outcome:
            entry = self.entry_of(last := self.trainings[-1])
            place, suffix = self.place_of(last) if entry and entry.scored_on else None, ""
        elif model == "model-current" and self.promoted:
            place, suffix = self.promoted_place(self.promoted["current"]["name"]), "-current"
        else:
            return
        for name in PAPERS:
            source = place / name if place and is_there else None
            owned.mirror(source, self.root / name.replace(".", f"{suffix}."))

    def _swap(self, source: Location, name: str, shown: log.Phase) -> None:
        swap = self.root / commits.STATE / "swap"
        swap.remove()
        copy_folder(source, swap / "new", shown.reach)
        self._writer.check()
        if (self.root / name).exists():
            (self.root / name).move(swap / "old")
        (swap / "new").move(self.root / name)
        swap.remove()

    def _overwrite(self, source: Location, name: str, shown: log.Phase) -> None:
        """An object store has no rename. The folder does not load until it is whole again."""
        self._replacing = name
        self.commit()
        remove_folder(self.root / name)
        copy_folder(source, self.root / name, shown.reach)
        self._replacing = None

    def _prune(self, training: Training) -> None:
        """Delete what the committed state no longer needs, but not what is being written."""
        state, place = training.state, self.place_of(training)
        needed = {f"{state.checkpoint}.json", f"{state.checkpoint}.npz"}
        needed |= {f"{due['checkpoint']}.npz" for due in state.pending}
        needed |= {model["name"] for model in (state.best, state.last) if model}
        writing = state.checkpoint is not None and training.tag in state.checkpoint
        oldest = min([state.step - 1, *(due["step"] for due in state.pending)])
        for name in set(place.names()) - needed:
            if match := _WRITTEN.fullmatch(name):
                newer = match[1] is None or (match[2] == training.tag and int(match[1]) >= oldest)
                if not (writing and newer) or state.finished:
                    (place / name).remove()
