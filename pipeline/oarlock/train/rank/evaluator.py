"""Dev scores and saving the model, on the ranks or on spare workers while the ranks go on."""

import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import srsly
from spacy.pipeline import EntityRecognizer
from spacy.training import Example
from spacy.training.loop import create_before_to_disk_callback, update_meta
from thinc.api import set_dropout_rate

from oarlock.accel.shared.alignment import AlignedExample
from oarlock.accel.transformer.saving import left_out
from oarlock.collective.connections import CollectiveError
from oarlock.collective.interface import Collective
from oarlock.corpus.docs import to_doc
from oarlock.corpus.manifest import to_rows
from oarlock.corpus.reader import examples_of
from oarlock.corpus.schema import ANNOTATIONS
from oarlock.corpus.views import CorpusView
from oarlock.errors import InputError
from oarlock.evaluate import calibration
from oarlock.evaluate.categories import GoldCategories
from oarlock.evaluate.counts import Tally
from oarlock.evaluate.entities import Block, EntityCounter
from oarlock.evaluate.scoring import Scoring
from oarlock.model.config import blamed_on, parse_config
from oarlock.predict.confidence import DocScores
from oarlock.recipe.recipe import reads_documents_as_they_are
from oarlock.registry.layout import model_name
from oarlock.registry.state import SavedModel
from oarlock.runtime.rank import Activity
from oarlock.storage.fingerprint import folder_fingerprint
from oarlock.storage.location import Location, copy_folder
from oarlock.threads import every
from oarlock.train.rank import checkpoints
from oarlock.train.rank.assignment import Assignment
from oarlock.train.rank.data import seed_python
from oarlock.train.rank.examples import ReaderExamples
from oarlock.train.rank.setup import reader_of, set_up
from oarlock.train.rank.step import Replica

BLOCK_TOKENS = 50_000
"""Documents are sorted into batches this many tokens at a time, so that no rank holds them all."""
LOW_RECALL = 0.8
"""An NER whose recall is under this share of its precision may gain by finding more entities."""
RECALL_SHIFTS = (1.0, 2.0, 3.0, 4.0)
"""What is then taken from the score of its move `O`, for as long as the dev score rises."""
Params = dict[tuple[int, str], Any] | None
"""Weights that stand in for the model's own, under their layer's id and their name."""


class DevSet:
    """This rank's batches of the dev set.

    Batches do not depend on the number of ranks, so neither do the scores.
    """

    def __init__(
        self, work: Assignment, replica: Replica, collective: Collective, activity: Activity
    ) -> None:
        self._predictor = replica.predictor
        self._collective = collective
        self._batches: list[list[tuple[int, Example]]] = []
        self._blocks: list[Block] = []
        self._loads = [0] * collective.size
        self._categories = set[str]()
        with activity.doing("preparing the dev set"), blamed_on("The config"):
            seed_python(work.seed, "dev")
            replica.device.seed(work.seed, 0, 0)
            config, dev = parse_config(work.config), work.corpora.get("dev")
            annotated = dev.manifest["annotated"] if dev else ANNOTATIONS
            self._scoring = Scoring(replica.nlp, True, work.unscored, annotated)
            self._counter = EntityCounter.of(self._predictor, self._scoring)
            if dev and self._counter and reads_documents_as_they_are(config, "dev"):
                view = CorpusView.of(dev, config.get("oarlock", {}))
                self._read_arrays(view, self._counter, replica.device.batch_tokens, activity)
                return
            reader = reader_of(config, "dev", work)
            fully_parsed = self._read(ReaderExamples(reader, activity.tick).scan(replica.nlp))
            are_complete = bool(dev and GoldCategories.of(dev.manifest).are_complete)
            gold = GoldCategories(tuple(self._categories), are_complete)
            self._scoring = Scoring(replica.nlp, fully_parsed, work.unscored, annotated, gold)

    def _read_arrays(
        self, view: CorpusView, counter: EntityCounter, batch_tokens: int, activity: Activity
    ) -> None:
        """Keep this rank's blocks of plain documents, and their others as batches of Examples."""
        corpus, nlp, group = view.corpus, self._predictor.nlp, self._collective
        size = 2 * batch_tokens * corpus.docs // (corpus.tokens * (view.sentences + 1)) + 1
        for table in islice(view.tables(size), group.rank, None, group.size):
            self._blocks.append(block := counter.prepared(table))
            others = (
                to_doc(nlp.vocab, row) for row in to_rows(table.filter(~block.tokens.is_plain))
            )
            pair = self._predictor.example
            if batch := [(0, pair(eg.x, eg.y)) for eg in examples_of(nlp, others)]:
                self._batches.append(batch)
            activity.tick()

    def _read(self, examples: Iterable[Example]) -> bool:
        """Keep this rank's batches, and say whether all gold tokens have heads, or none has."""
        block: list[tuple[int, Example]] = []
        tokens = 0
        all_parsed = True
        any_parsed = False
        for position, example in enumerate(examples):
            block.append((position, example))
            tokens += len(example)
            all_parsed &= example.y.has_annotation("DEP", require_complete=True)
            any_parsed |= example.y.has_annotation("DEP")
            self._categories.update(label for label, value in example.y.cats.items() if value)
            if tokens > BLOCK_TOKENS:
                self._deal(block)
                block = []
                tokens = 0
        self._deal(block)
        if not any(self._loads):
            raise InputError("The dev corpus gives no examples. Check its path and max_length.")
        return all_parsed or not any_parsed

    def _deal(self, block: list[tuple[int, Example]]) -> None:
        for indices in self._predictor.batches([len(example) for _, example in block]):
            batch = [block[index] for index in indices]
            lightest = self._loads.index(min(self._loads))
            self._loads[lightest] += sum(len(example) for _, example in batch)
            if lightest == self._collective.rank:
                pair = self._predictor.example
                self._batches.append([(at, pair(eg.x, eg.y)) for at, eg in batch])

    def scores(self, activity: Activity) -> tuple[dict[str, Any], dict[str, Any]]:
        """Predict the dev set, and return its scores and the calibration, alike on every rank."""
        total = Tally()
        predicting = activity.doing(
            "predicting the dev set", len(self._batches) + len(self._blocks), "batches"
        )
        with predicting, self._predictor.fixed_weights():
            for block in self._blocks:
                assert self._counter
                total.add(self._counter.tally(block, with_confidence=True))
                activity.tick()
            for batch in self._batches:
                total.add(self._tally(batch))
                activity.tick()
        with activity.doing("scoring the dev set"):
            tallies = self._collective.gather(total.to_bytes())
            data = b""
            if tallies:
                for other in tallies[1:]:
                    total.add(Tally.from_bytes(other))
                fitted = calibration.fit(total.confidence, self._predictor.confidence.kinds)
                data = srsly.msgpack_dumps([self._scoring.scores(total), fitted])
            return srsly.msgpack_loads(self._collective.broadcast(data))

    def _tally(self, batch: list[tuple[int, Example]]) -> Tally:
        positions, examples = zip(*batch, strict=True)
        began = time.perf_counter()
        doc_scores = [DocScores() for _ in examples] if self._predictor.confidence.kinds else []
        docs = self._predictor.predict_batch([example.x.copy() for example in examples], doc_scores)
        seconds = time.perf_counter() - began
        scored = [
            eg.predicted_as(doc) if isinstance(eg, AlignedExample) else Example(doc, eg.y)
            for eg, doc in zip(examples, docs, strict=True)
        ]
        return self._scoring.tally(scored, positions, seconds, doc_scores=doc_scores)


def weighted_score(scores: Mapping[str, Any], weights: Mapping[str, float | None]) -> float:
    """Return the sum of the scores, weighted by the config's `training.score_weights`."""
    total = 0.0
    for name, weight in weights.items():
        if weight is not None and scores.get(name) is not None:
            if not isinstance(scores[name], int | float):
                raise InputError(
                    f"{name} is not a number. Set training.score_weights.{name} to null."
                )
            total += weight * scores[name]
    return total


@dataclass(frozen=True)
class Scored:
    """How some weights do on the dev set."""

    params: Params
    score: float
    scores: dict[str, Any]
    calibration: dict[str, Any]


def _lacks_recall(scores: Mapping[str, Any]) -> bool:
    return scores.get("ents_r", 1) < LOW_RECALL * scores.get("ents_p", 0)


class Evaluator:
    """Scores the dev set and saves the model. Ranks and spare workers do that alike."""

    def __init__(
        self,
        work: Assignment,
        replica: Replica,
        activity: Activity,
        leads: bool,
        saver: checkpoints.Saver | None = None,
    ) -> None:
        """Only the evaluator that `leads` writes. A `saver` writes a transformer for it."""
        self._saver = saver if replica.saved_later else None
        self._work = work
        self._replica = replica
        self._settings = replica.settings
        self._activity = activity
        self._leads = leads
        self._bytes: int | None = None

    def evaluate(self, dev: DevSet, due: dict[str, Any]) -> dict[str, Any]:
        """Score and save the model, and return the result for `TrainingState.record`.

        `due` is an entry of `TrainingState.pending`, whose weights the replica holds.
        """
        nlp = self._replica.nlp
        found = self._scored(dev, self._replica.optimizer.averages)
        if nlp.config.get("oarlock", {}).get("balance_recall") and _lacks_recall(found.scores):
            for shift in RECALL_SHIFTS:
                bolder = self._scored(dev, self._with_rarer_outs(shift))
                if bolder.score <= found.score:
                    break
                found = bolder
        score, scores = found.score, found.scores
        with nlp.select_pipes(disable=self._settings["frozen_components"]):
            update_meta(self._settings, nlp, {"other_scores": scores, "losses": due["losses"]})
        performance = nlp.meta["performance"]
        model = self.save(due["step"], performance, found)
        return {"scores": scores, "score": score, "performance": performance, "model": model}

    def _scored(self, dev: DevSet, params: Params) -> Scored:
        with self._replica.nlp.use_params(params):
            scores, fitted = dev.scores(self._activity)
        scores = {name: value for name, value in scores.items() if value is not None}
        weights = self._settings["score_weights"]
        return Scored(params, weighted_score(scores, weights), scores, fitted)

    def _with_rarer_outs(self, shift: float) -> Params:
        """Return the weights to save, with a lower bias for each NER's move out of entities."""
        params = dict(self._replica.optimizer.averages or {})
        for ner in self._replica.parsers.values():
            if isinstance(ner, EntityRecognizer) and ner.model.attrs["has_upper"]:
                upper = ner.model.get_ref("upper")
                moves = list(map(ner.moves.get_class_name, range(ner.moves.n_moves)))
                bias = params.get((upper.id, "b"), upper.get_param("b")).copy()
                bias[moves.index("O")] -= shift
                params[upper.id, "b"] = bias
        return params

    def save(
        self, step: int, performance: dict[str, Any], found: Scored | None = None
    ) -> SavedModel:
        """Save the model if this process leads, and return its description.

        Only a model that has just been scored has a score and a calibration.
        """
        name = model_name(step, self._work.tag)
        nlp = self._replica.nlp
        model = SavedModel(name=name, digest="", step=step, score=found.score if found else None)
        params = found.params if found else self._replica.optimizer.averages
        nlp.meta["performance"] = performance
        nlp.meta["oarlock"] = {"calibration": found.calibration} if found else {}
        if self._work.options.precision != "fp32":
            nlp.meta["oarlock"]["precision"] = self._work.options.precision
        with self._activity.doing("saving the model", self._bytes, "bytes"):
            if self._replica.is_too_large_to_copy:
                self._replica.device.free_memory()  # spaCy makes several copies while it saves.
            if self._leads and self._saver:
                self._saver.check(wait=True)
                self._saver.finish_model(model, self._write(self._work.folder / name, params))
            elif self._leads:
                model["digest"] = self._write(self._work.folder / name, params)()
        return model

    def _write(self, target: Location, params: Params) -> Callable[[], str]:
        """Write what needs the pipeline. Return a function that finishes and gives the digest."""
        with ExitStack() as stack:
            if target.is_local:
                target.parent.path.mkdir(parents=True, exist_ok=True)
                draft = target.parent / f".{target.name}"
            else:
                draft = Location.of(stack.enter_context(TemporaryDirectory(prefix="oarlock-")))
            complete = self._to_disk(draft, params)
            scratch = stack.pop_all()

        def finish() -> str:
            with scratch:
                complete(draft.path)
                self._bytes = sum(draft.files().values())
                digest = folder_fingerprint(draft)
                if target.is_local:
                    draft.move(target)
                elif self._saver:
                    copy_folder(draft, target)
                else:
                    copy_folder(draft, target, self._activity.reach)
            return digest

        return finish

    def _to_disk(self, folder: Location, params: Params) -> Callable[[Path], None]:
        nlp = self._replica.nlp
        for tensor in self._replica.detached:
            tensor.write_back()
        prepare = create_before_to_disk_callback(self._settings["before_to_disk"])
        watching = every(0.5, lambda: self._watch(folder))
        with watching, nlp.use_params(params):
            prepared = prepare(nlp)
            with left_out(self._replica.saved_later if self._saver else []) as put_in:
                prepared.to_disk(folder.path)
        return put_in

    def _watch(self, folder: Location) -> None:
        """Report the folder's size as progress, because spaCy reports none while it saves."""
        with suppress(OSError):
            self._activity.reach(sum(folder.files().values()))


def ask_evaluators(link: Collective, due: dict[str, Any], written: Future[None]) -> dict[str, Any]:
    """Have a checkpoint evaluated once it is written, and return the result. Rank 0 calls this."""
    written.result()
    try:
        link.broadcast(srsly.msgpack_dumps(due))
        return srsly.msgpack_loads(link.gather(b"")[1])
    except CollectiveError:
        raise CollectiveError("Rank 0 lost its connection to the evaluators.") from None


def serve(
    work: Assignment, collective: Collective, link: Collective | None, activity: Activity
) -> None:
    """Evaluate what rank 0 asks for, until it goes. Only the first evaluator has the `link`."""
    replica = set_up(work, collective, activity, trains=False)
    dev = DevSet(work, replica, collective, activity)
    evaluator = Evaluator(work, replica, activity, leads=link is not None)
    # An update leaves this in the layers, and they are saved with it.
    for pipe in replica.pipes.values():
        set_dropout_rate(pipe.model, replica.settings["dropout"])
    with activity.doing("waiting for a checkpoint", manner="waits"):
        while request := collective.broadcast(_request(link) if link else b""):
            due = srsly.msgpack_loads(request)
            activity.step = due["step"]
            if replica.settings["before_update"]:
                replica.skip_to(due["step"] + 1, activity)
            with activity.doing("reading the checkpoint"):
                checkpoints.restore(
                    replica, work.folder / f"{due['checkpoint']}.npz", to_train=False
                )
            result = evaluator.evaluate(dev, due)
            if link:
                # If rank 0 has stopped, its checkpoint lists this one as pending.
                with suppress(CollectiveError):
                    link.gather(srsly.msgpack_dumps(result))


def _request(link: Collective) -> bytes:
    try:
        return link.broadcast(b"")
    except CollectiveError:
        return b""  # If rank 0 has not ended in good order, the client hears it from there.
