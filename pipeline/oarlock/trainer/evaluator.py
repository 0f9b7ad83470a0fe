"""The dev set, prepared once and divided between the ranks."""

import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import srsly
from spacy.language import Language
from spacy.training import Example
from spacy.training.loop import create_before_to_disk_callback, update_meta
from thinc.api import set_dropout_rate

from oarlock.accel.alignment import AlignedExample
from oarlock.collective.interface import Collective, CollectiveError
from oarlock.errors import InputError
from oarlock.evaluate.scoring import Scoring
from oarlock.evaluate.tally import Tally
from oarlock.model.config import blamed_on, parse_config
from oarlock.model.predictor import batches_by_tokens, predict_batch
from oarlock.runtime.rank import Activity
from oarlock.storage.fingerprint import folder_fingerprint
from oarlock.storage.location import Location, copy_folder
from oarlock.trainer import checkpoints
from oarlock.trainer.batches import seed_arrays, seed_python
from oarlock.trainer.examples import ReaderExamples
from oarlock.trainer.setup import Course, Setup, reader_of, set_up
from oarlock.trainer.state import Assignment

BLOCK_TOKENS = 50_000
"""Documents are sorted into batches this many tokens at a time, so that no rank holds them all."""


class DevSet:
    """Batches do not depend on the number of ranks, so neither do the scores."""

    def __init__(
        self, nlp: Language, examples: Iterable[Example], group: Collective, unscored: Iterable[str]
    ) -> None:
        self._nlp = nlp
        self._group = group
        self._batches: list[list[tuple[int, AlignedExample]]] = []
        self._loads = [0] * group.size
        block: list[tuple[int, Example]] = []
        tokens, all_parsed, any_parsed = 0, True, False
        for position, example in enumerate(examples):
            block.append((position, example))
            tokens += len(example)
            all_parsed &= example.y.has_annotation("DEP", require_complete=True)
            any_parsed |= example.y.has_annotation("DEP")
            if tokens > BLOCK_TOKENS:
                self._deal(block)
                block, tokens = [], 0
        self._deal(block)
        if not any(self._loads):
            raise InputError("The dev corpus gives no examples. Check its path and max_length.")
        self._scoring = Scoring(nlp, all_parsed or not any_parsed, unscored)

    def _deal(self, block: list[tuple[int, Example]]) -> None:
        for indices in batches_by_tokens([len(example) for _, example in block]):
            batch = [block[index] for index in indices]
            lightest = self._loads.index(min(self._loads))
            self._loads[lightest] += sum(len(example) for _, example in batch)
            if lightest == self._group.rank:
                self._batches.append([(at, AlignedExample(eg.x, eg.y)) for at, eg in batch])

    def scores(self, activity: Activity) -> dict[str, Any]:
        """The same on every rank."""
        total = Tally()
        with activity.doing("predicting the dev set", len(self._batches), "batches"):
            for batch in self._batches:
                total.add(self._tally(batch))
                activity.tick()
        with activity.doing("scoring the dev set"):
            tallies, data = self._group.gather(total.to_bytes()), b""
            if tallies:
                for other in tallies[1:]:
                    total.add(Tally.from_bytes(other))
                data = srsly.msgpack_dumps(self._scoring.scores(total))
            return srsly.msgpack_loads(self._group.broadcast(data))

    def _tally(self, batch: list[tuple[int, AlignedExample]]) -> Tally:
        positions, examples = zip(*batch, strict=True)
        began = time.perf_counter()
        docs = predict_batch(self._nlp, [example.x.copy() for example in examples])
        seconds = time.perf_counter() - began
        scored = [example.predicted_as(doc) for example, doc in zip(examples, docs, strict=True)]
        return self._scoring.tally(scored, positions, seconds)


def weighted_score(scores: Mapping[str, Any], weights: Mapping[str, float | None]) -> float:
    total = 0.0
    for name, weight in weights.items():
        if weight is not None and scores.get(name) is not None:
            if not isinstance(scores[name], int | float):
                raise InputError(
                    f"{name} is not a number. Set training.score_weights.{name} to null."
                )
            total += weight * scores[name]
    return total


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


class Evaluators:
    """As rank 0 sees them, over a link to their leader. Results come in the order asked."""

    def __init__(self, link: Collective) -> None:
        self._link = link
        self._thread = ThreadPoolExecutor(1)
        self._asked: deque[Future[dict[str, Any]]] = deque()

    def ask(self, due: dict[str, Any], written: Future[None]) -> None:
        self._asked.append(self._thread.submit(self._exchange, srsly.msgpack_dumps(due), written))

    @property
    def has_result(self) -> bool:
        return bool(self._asked) and self._asked[0].done()

    def take(self) -> dict[str, Any]:
        return self._asked.popleft().result()

    def _exchange(self, request: bytes, written: Future[None]) -> dict[str, Any]:
        written.result()
        try:
            self._link.broadcast(request)
            return srsly.msgpack_loads(self._link.gather(b"")[1])
        except CollectiveError:
            raise CollectiveError("Rank 0 lost its connection to the evaluators.") from None


def serve(work: Assignment, team: Collective, link: Collective | None, activity: Activity) -> None:
    """Evaluate what rank 0 asks for, until it goes. Only the team's leader has the `link`."""
    setup = set_up(work, team, activity, trains=False)
    dev = dev_set(work, setup.replica.nlp, team, activity)
    judge, course = Judge(work, setup, activity, link is not None), Course(setup, work.seed)
    # An update leaves this in the layers, and they are saved with it.
    for pipe in setup.replica.pipes.values():
        set_dropout_rate(pipe.model, setup.settings["dropout"])
    with activity.doing("waiting for a checkpoint", manner="waits"):
        while request := team.broadcast(_request(link) if link else b""):
            due = srsly.msgpack_loads(request)
            activity.step = due["step"]
            if setup.settings["before_update"]:
                course.wind_to(due["step"] + 1, activity)
            with activity.doing("reading the checkpoint"):
                file = work.folder / f"{due['checkpoint']}.npz"
                checkpoints.restore(setup.replica, file, to_train=False)
            result = judge.evaluate(dev, due)
            if link:
                # If rank 0 has stopped, its checkpoint lists this one as pending.
                with suppress(CollectiveError):
                    link.gather(srsly.msgpack_dumps(result))


def _request(link: Collective) -> bytes:
    try:
        return link.broadcast(b"")
    except CollectiveError:
        return b""  # If rank 0 has not ended in good order, the driver hears it from there.


def dev_set(work: Assignment, nlp: Language, group: Collective, activity: Activity) -> DevSet:
    with activity.doing("preparing the dev set"), blamed_on("The config"):
        seed_python(work.seed, "dev")
        seed_arrays(work.seed, 0, 0)
        reader = ReaderExamples(reader_of(parse_config(work.config), "dev", work), activity.tick)
        return DevSet(nlp, reader.scan(nlp), group, work.unscored)
