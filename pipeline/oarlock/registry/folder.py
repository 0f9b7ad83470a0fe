"""An output folder that this process holds: its trainings, and the models that its top shows."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace

from oarlock import log
from oarlock.errors import InputError
from oarlock.model.code import Code
from oarlock.registry import migration
from oarlock.registry.changes import Inputs, write_inputs
from oarlock.registry.layout import (
    BEST,
    CODE,
    CONFIG,
    CURRENT,
    LAST,
    MODULES,
    PREVIOUS,
    PROMOTED,
    REPORT,
    REPORTS,
    SAVED_BY_A_RANK,
    SHOWN_MODELS,
    TEACHER,
    TRAININGS,
    FolderLayout,
)
from oarlock.registry.state import (
    FolderState,
    HistoryEntry,
    Promotions,
    Training,
    TrainingState,
    differences,
)
from oarlock.storage import commits, owned
from oarlock.storage.fingerprint import folder_fingerprint
from oarlock.storage.location import Location, copy_folder, remove_folder, unique_name
from oarlock.storage.logfile import logging_to


def check_output(layout: FolderLayout) -> dict[str, str]:
    """Refuse a folder in which other people's files would be replaced.

    Returns the digest of each model at its top.
    """
    root = layout.root
    if root.is_local and root.path.is_file():
        raise InputError(f"{root} is a file. Give a folder as the output.")
    state, names = migration.read_state(layout), root.names()
    with log.phase(f"Checking the models in {root}"):
        present = {name: folder_fingerprint(root / name) for name in SHOWN_MODELS if name in names}
    if state is None:
        foreign = [name for name in (*SHOWN_MODELS, TRAININGS, PROMOTED) if name in names]
    else:
        foreign = [
            name
            for name, digest in present.items()
            if digest not in state.ours and name != state.replacing
        ]
    if foreign:
        raise _not_ours(root / foreign[0])
    return present


def check_teacher(layout: FolderLayout, state: FolderState | None) -> str | None:
    """Refuse a `model-teacher` that is someone else's. Return its digest, if there is one."""
    if not layout.teacher.exists():
        return None
    digest = folder_fingerprint(layout.teacher)
    if state is None or not (digest in state.teachers or state.replacing == TEACHER):
        raise _not_ours(layout.teacher)
    return digest


def _not_ours(model: Location) -> InputError:
    return InputError(
        f"{model} was not written by Oarlock, or has been changed since. "
        "Move it away, or choose another output."
    )


class OutputFolder:
    """An output folder under this process's lease. A change to `state` lasts once committed."""

    def __init__(self, writer: commits.Writer) -> None:
        self.layout = FolderLayout(writer.root)
        self.state = (
            migration.state_of(self.layout, writer.state) if writer.state else FolderState()
        )
        # Deleting a training's folder is how a user frees its space.
        self.state.trainings = [
            one for one in self.state.trainings if (self.place_of(one) / CONFIG).exists()
        ]
        self._writer = writer
        self._shown = check_output(self.layout)
        self._training_at_opening = self.state.training
        self._staged: dict[str, str] = {}
        self.has_finished_promotion = False
        """Whether opening it has finished a change of the current model that was cut off."""

    @classmethod
    @contextmanager
    def open(cls, layout: FolderLayout) -> Iterator["OutputFolder"]:
        """Take the folder's lease, finish what a crash has left undone, and keep the log there."""
        if not (layout.root / commits.STATE).exists():
            check_output(
                layout
            )  # Before the lease, so that nothing is left in a stranger's folder.
        with commits.writing(layout.root, commits.RUN) as writer, logging_to(layout.log):
            folder = cls(writer)
            if migration.is_outdated(writer.state):
                folder._file_the_reports_at_the_top()
            folder.commit()
            folder.has_finished_promotion = folder._is_behind()
            if folder.state.training:
                folder.catch_up(folder.state.training)
            folder.promote(folder.state.promotions)
            folder._show_reports(CURRENT)
            try:
                yield folder
            finally:
                if folder._staged:
                    folder._swap_folder.remove()

    @property
    def training(self) -> Training:
        """The current training. Ask only once there is one."""
        return self.state.trainings[-1]

    @property
    def entry(self) -> HistoryEntry:
        """The current training's entry in the history."""
        entry = self.state.entry_of(self.training)
        assert entry
        return entry

    @property
    def has_changed_training(self) -> bool:
        """Whether another training has become the current one since the folder was opened."""
        return self.state.training is not self._training_at_opening

    def place_of(self, training: Training) -> Location:
        """Return the folder in which a training's ranks write."""
        return self.layout.training(training.name)

    def next_name(self) -> str:
        """Return a name that no training here has had."""
        taken = [int(entry.training or 0) for entry in self.state.history]
        taken += [int(name) for name in (self.layout.root / TRAININGS).names() if name.isdecimal()]
        return f"{max(taken, default=0) + 1:04}"

    def store_recipe(self, training: Training, config: str, code: Code) -> None:
        """Keep a training's config, and the user's code if there is any, beside its models."""
        (self.place_of(training) / CONFIG).write(config.encode())
        code.store(self.place_of(training) / CODE, self.place_of(training) / MODULES)

    def make_current(self, training: Training, keep: int, inputs: Inputs | None = None) -> None:
        """Show this training's models. Of all trainings, the `keep` that were used last stay."""
        state = self.state
        entry = state.entry_of(training)
        if entry is None:
            self._add_entry(training, self._changes_to(training), inputs)
        elif entry.digest and not training.state.finished:
            self._add_entry(training, ["the number of steps"], inputs)
        elif entry.version is None:
            entry.version = state.next_version
        state.trainings = [other for other in state.trainings if other is not training]
        state.trainings.append(training)
        for old in state.trainings[:-keep]:
            log.info(f"Deleting {self.place_of(old)}: --keep is {keep}.")
            remove_folder(self.place_of(old))
        del state.trainings[:-keep]
        self.commit()
        self._show()

    def release_version(self) -> None:
        """Take back the newest version, if the run that has begun its training has failed."""
        entry = self.state.entry_of(self.training) if self.state.training else None
        newest = f"{int(self.state.next_version.partition('.')[0]) - 1}.0.0"
        if entry and entry.verdict == "unfinished" and entry.version == newest:
            entry.version = None
            self.commit()

    def adopt(self, other: FolderLayout, training: Training, keep: int, inputs: Inputs) -> None:
        """Make a training of another folder the current one here."""
        own = next((one for one in self.state.trainings if one.state.best == training.best), None)
        if own is None:
            own, source = replace(training, name=self.next_name()), other.training(training.name)
            with log.phase("Copying the training", sum(source.files().values()), "bytes") as shown:
                copy_folder(source, self.place_of(own), shown.reach, durable=True)
        self.make_current(own, keep, inputs)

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
            state = TrainingState(**(place / f"{max(saved)}.json").read_json())
            known = training.state
            if (state.checkpoint, state.pending) != (known.checkpoint, known.pending):
                training.state = state
                self.commit()
                self._prune(training)
        self._show()

    def stage(self, promotions: Promotions) -> None:
        """Copy these models to where a rename shows them, so that a full disk stops nothing later.

        Call this before anything that records the promotions. An object store cannot rename.
        """
        for name, (source, digest) in self._promoted_to_show(promotions).items():
            if self.layout.root.is_local and self._shown.get(name) != digest:
                with _copying(name, source) as shown:
                    self._stage(source, name, digest, shown)

    def promote(self, promotions: Promotions) -> None:
        """Commit and show these models, whose folders are written, and delete the others."""
        if promotions != self.state.promotions:
            self.state.promotions = promotions
            self.commit()
        self._show()
        kept = {model.name for model in promotions.models}
        for name in set((self.layout.root / PROMOTED).names()) - kept:
            if re.fullmatch(r"[0-9a-f]{16}", name):
                self.layout.promotion(name).remove()

    def show_teacher(self, source: Location) -> None:
        """Make `model-teacher` a copy of this model."""
        before, digest = check_teacher(self.layout, self.state), folder_fingerprint(source)
        if before == digest:
            return
        self.state.teachers = [one for one in (before, digest) if one]
        self.commit()
        with _copying(TEACHER, source) as shown:
            self._replace(source, TEACHER, digest, shown)
        self.commit()

    def remove_teacher(self) -> None:
        """Delete the copy of a teacher that has not taught the current training."""
        if self.state.teachers:
            with suppress(InputError):  # One that has been changed is the user's.
                if check_teacher(self.layout, self.state):
                    remove_folder(self.layout.teacher)
            self.state.teachers = []
            self.commit()

    def file_reports(self, training: Training) -> None:
        """Keep the scores and the report at the top with their training and its promoted model."""
        places = [self.place_of(training)]
        for model in self.state.promotions.models:
            place = self.layout.promotion(model.name)
            if model.digest == training.best["digest"] and not (place / REPORT).exists():
                places.append(place)
        for place in places:
            for name in REPORTS:
                (place / name).write((self.layout.root / name).read())
        self._show_reports(CURRENT)

    def commit(self) -> None:
        """Store the state, with what the current training has reached noted in the history."""
        state, training = self.state, self.state.training
        if training and training.state.best and (entry := state.entry_of(training)):
            entry.dev_score = training.best["score"]
            if training.state.finished and not entry.digest:
                entry.verdict, entry.digest = "trained", training.best["digest"]
        to_show = (digest for _, digest in self._to_show().values())
        state.ours = sorted({*self._shown.values(), *to_show})
        self._writer.commit(state.stored())

    def check_lease(self) -> None:
        """Raise if another run has taken the folder over."""
        self._writer.check()

    def _changes_to(self, training: Training) -> list[str]:
        before = self.state.training or training
        return differences(before.identity | before.limits, training.identity | training.limits)

    def _add_entry(self, training: Training, changes: list[str], inputs: Inputs | None) -> None:
        entry = self.state.add_entry(training.name, changes)
        if inputs:
            entry.changes += inputs.changes.files + inputs.changes.warnings
            write_inputs(self.place_of(training), inputs)

    def _file_the_reports_at_the_top(self) -> None:
        for training in self.state.trainings:
            entry = self.state.entry_of(training)
            if entry and entry.scores and self.layout.report.exists():
                self.file_reports(training)
                self._show_reports(BEST)

    def _to_show(self) -> dict[str, tuple[Location, str]]:
        """Return the source and the digest of each model that belongs at the top."""
        wanted = {}
        if training := self.state.training:
            for name, saved in ((BEST, training.state.best), (LAST, training.state.last)):
                if saved:
                    wanted[name] = self.place_of(training) / saved["name"], saved["digest"]
        return wanted | self._promoted_to_show(self.state.promotions)

    def _promoted_to_show(self, promotions: Promotions) -> dict[str, tuple[Location, str]]:
        models = {CURRENT: promotions.current, PREVIOUS: promotions.previous}
        return {
            name: (self.layout.promoted_model(model.name), model.digest)
            for name, model in models.items()
            if model
        }

    def _is_behind(self) -> bool:
        """Say whether the top does not show the promoted models that the state names."""
        wanted = self._promoted_to_show(self.state.promotions)
        return any(self._shown.get(name) != digest for name, (_, digest) in wanted.items())

    def _show(self) -> None:
        for name, (source, digest) in self._to_show().items():
            if self._shown.get(name) == digest:
                continue
            with _copying(name, source) as shown:
                self._writer.check()
                # A model's reports go before it does, and come after it.
                self._show_reports(name, is_there=False)
                self._replace(source, name, digest, shown)
            self._shown[name] = digest
            self._show_reports(name)

    def _replace(self, source: Location, name: str, digest: str, shown: log.Phase) -> None:
        if self.layout.root.is_local:
            self._swap(source, name, digest, shown)
        else:
            self._overwrite(source, name, shown)

    def _show_reports(self, model: str, is_there: bool = True) -> None:
        """Put the reports of a model at the top, or remove them if it is not there or has none."""
        layout, current = self.layout, self.state.promotions.current
        if model == BEST and self.state.assessment:
            entry = self.state.entry_of(self.training)
            place = self.place_of(self.training) if entry and entry.scored_on else None
            targets = {name: layout.root / name for name in REPORTS}
        elif model == CURRENT and current:
            place = layout.promotion(current.name)
            targets = {name: layout.report_of_current(name) for name in REPORTS}
        else:
            return
        for name, target in targets.items():
            owned.mirror(place / name if place and is_there else None, target)

    @property
    def _swap_folder(self) -> Location:
        return self.layout.root / commits.STATE / "swap"

    def _stage(self, source: Location, name: str, digest: str, shown: log.Phase) -> None:
        if not self._staged:
            self._swap_folder.remove()
        self._staged[name] = ""  # Half a copy is removed too when the folder is closed.
        (self._swap_folder / name).remove()
        copy_folder(source, self._swap_folder / name, shown.reach)
        self._staged[name] = digest

    def _swap(self, source: Location, name: str, digest: str, shown: log.Phase) -> None:
        target, swap = self.layout.root / name, self._swap_folder
        if self._staged.get(name) != digest:
            self._stage(source, name, digest, shown)
        self._writer.check()
        if target.exists():
            target.move(swap / "old")
        (swap / name).move(target)
        del self._staged[name]
        (swap / "old" if self._staged else swap).remove()

    def _overwrite(self, source: Location, name: str, shown: log.Phase) -> None:
        """Replace a model on an object store, where it does not load until it is whole again."""
        self.state.replacing = name
        self.commit()
        remove_folder(self.layout.root / name)
        copy_folder(source, self.layout.root / name, shown.reach)
        self.state.replacing = None

    def _prune(self, training: Training) -> None:
        """Delete what the committed state no longer needs, but not what is being written."""
        state, place = training.state, self.place_of(training)
        needed = {f"{state.checkpoint}.json", f"{state.checkpoint}.npz"}
        needed |= {f"{due['checkpoint']}.npz" for due in state.pending}
        needed |= {model["name"] for model in (state.best, state.last) if model}
        writing = state.checkpoint is not None and training.tag in state.checkpoint
        oldest = min([state.step - 1, *(due["step"] for due in state.pending)])
        for name in set(place.names()) - needed:
            if match := SAVED_BY_A_RANK.fullmatch(name):
                newer = match[1] is None or (match[2] == training.tag and int(match[1]) >= oldest)
                if not (writing and newer) or state.finished:
                    (place / name).remove()


def _copying(name: str, source: Location) -> AbstractContextManager[log.Phase]:
    if not source.exists():
        raise InputError(f"{source} has been deleted. Delete {source.parent} too.")
    return log.phase(f"Copying {name}", sum(source.files().values()), "bytes")
