"""One evaluation: the dev set's scores, and the model on disk. Ranks and evaluators do it alike."""

import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from spacy.training.loop import create_before_to_disk_callback, update_meta

from oarlock.ranks.activity import Activity
from oarlock.storage.fingerprint import folder_fingerprint
from oarlock.storage.folders import copy_folder
from oarlock.storage.location import Location
from oarlock.train.dev import DevSet, weighted_score
from oarlock.train.setup import Setup
from oarlock.train.state import Assignment


class Judge:
    def __init__(self, work: Assignment, setup: Setup, activity: Activity, leads: bool) -> None:
        """Only one that `leads` writes."""
        self._work = work
        self._replica = setup.replica
        self._settings = setup.settings
        self._activity = activity
        self._leads = leads
        self._bytes: int | None = None

    def evaluate(self, dev: DevSet, due: dict[str, Any]) -> dict[str, Any]:
        """`due` is an entry of `State.pending`, whose weights the replica holds."""
        nlp = self._replica.nlp
        with nlp.use_params(self._replica.optimizer.averages):
            scores = dev.scores(self._activity)
        scores = {name: value for name, value in scores.items() if value is not None}
        score = weighted_score(scores, self._settings["score_weights"])
        with nlp.select_pipes(disable=self._settings["frozen_components"]):
            update_meta(self._settings, nlp, {"other_scores": scores, "losses": due["losses"]})
        performance = nlp.meta["performance"]
        model = self.save(due["step"], score, performance)
        return {"scores": scores, "score": score, "performance": performance, "model": model}

    def save(self, step: int, score: float | None, performance: dict[str, Any]) -> dict[str, Any]:
        name = f"model-{step:08}-{self._work.tag}"
        self._replica.nlp.meta["performance"] = performance
        with self._activity.doing("saving the model", self._bytes, "bytes"):
            digest = self._write(self._work.folder / name) if self._leads else ""
        return {"name": name, "digest": digest, "step": step, "score": score}

    def _write(self, target: Location) -> str:
        if target.is_local:
            draft = target.parent / f".{target.name}"
            digest = self._to_disk(draft)
            draft.move(target)
            return digest
        with tempfile.TemporaryDirectory(prefix="oarlock-") as scratch:
            digest = self._to_disk(Location.of(scratch))
            copy_folder(Location.of(scratch), target, self._activity.reach)
        return digest

    def _to_disk(self, folder: Location) -> str:
        nlp = self._replica.nlp
        for bag in self._replica.bags:
            bag.write_back()
        prepare = create_before_to_disk_callback(self._settings["before_to_disk"])
        with self._watched(folder), nlp.use_params(self._replica.optimizer.averages):
            prepare(nlp).to_disk(Path(folder.path))
        self._bytes = sum(folder.files().values())
        return folder_fingerprint(folder)

    @contextmanager
    def _watched(self, folder: Location) -> Iterator[None]:
        """spaCy saves without a word, so the folder's growth stands for its progress."""
        over = threading.Event()

        def watch() -> None:
            while not over.wait(0.5):
                with suppress(OSError):
                    self._activity.reach(sum(folder.files().values()))

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            over.set()
            watcher.join()
