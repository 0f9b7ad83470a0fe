"""From an assignment to an initialised pipeline and its data, alike on every rank."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy
from spacy import util
from spacy.language import Language
from spacy.training import Example
from spacy.training.initialize import init_nlp
from thinc.api import Config

from oarlock.collective.interface import Collective
from oarlock.corpus.reader import create_reader
from oarlock.errors import InputError, OarlockError
from oarlock.model.config import blamed_on, parse_config, training_settings
from oarlock.model.device import beside, on_host
from oarlock.model.loading import TokenizerSpec
from oarlock.model.recipe import corpus_block, has_custom_components
from oarlock.model.tensors import scalers_of
from oarlock.runtime.rank import Activity
from oarlock.runtime.workers import has_device
from oarlock.trainer.batches import batches, needs_only_lengths, seed_arrays, seed_python
from oarlock.trainer.checks import check_additive
from oarlock.trainer.examples import Examples, ReaderExamples, TableExamples, staged
from oarlock.trainer.state import Assignment
from oarlock.trainer.step import Replica

STREAM_SAMPLE = 100
"""As in spaCy, initialisation sees this many examples of a corpus that may never end."""
PROBE_TOKENS = 500
_READER = "oarlock.ThisRank.v1"


@dataclass(frozen=True)
class Setup:
    replica: Replica
    settings: dict[str, Any]
    examples: Examples


def set_up(work: Assignment, group: Collective, activity: Activity, trains: bool = True) -> Setup:
    """Unless it `trains`, the pipeline is only there to take the weights of checkpoints."""
    config = parse_config(work.config)
    config["training"]["seed"] = work.seed
    stage = hashlib.sha256(work.secret + bytes([trains])).hexdigest()[:24]
    with activity.doing("reading the corpus"), blamed_on("The config"):
        examples = _train_examples(config, work, stage, group, activity.tick)
    with activity.doing("initialising the pipeline", manner="loads"), blamed_on("The config"):
        nlp = _initialised(config, examples)
        settings = training_settings(nlp)
        endless = settings["max_epochs"] < 0 and "train" not in work.corpora
        labelled = islice(examples.scan(nlp), STREAM_SAMPLE if endless else None)
        replica = Replica(nlp, settings, examples, labelled, group, work.shares, work.seed)
    if scalers_of(replica.tensors) and not has_device():
        if not work.dry_run:
            raise InputError("The config has mixed_precision on. Turn it off, or use --gpus.")
    elif trains:
        with activity.doing("comparing the ranks"):
            _start_alike(replica, group)
            if work.shares > 1 and has_custom_components(nlp.config):
                check_additive(replica, _sample(examples.scan(nlp)))
            replica.prepare_gradients()
    return Setup(replica, settings, examples)


def reader_of(
    config: Config, role: str, work: Assignment
) -> Callable[[Language], Iterable[Example]]:
    block = corpus_block(config, role)
    if role not in work.corpora:
        whole = config.interpolate()
        return util.resolve_dot_names(whole, [whole["training"][f"{role}_corpus"]])[0]
    rules = {name: block[name] for name in ("gold_preproc", "max_length", "limit") if name in block}
    made = block.get("augmenter")
    augmenter = util.registry.resolve({"made": made})["made"] if made else None
    return create_reader(work.corpora[role].root.url, augmenter=augmenter, **rules)


def _train_examples(
    config: Config, work: Assignment, stage: str, group: Collective, tick: Callable[[], None]
) -> Examples:
    block = corpus_block(config, "train")
    batcher = config.interpolate()["training"]["batcher"]
    if "train" not in work.corpora or block.get("augmenter") or not needs_only_lengths(batcher):
        return ReaderExamples(reader_of(config, "train", work), tick)
    table = staged(work.corpora["train"], stage, group, tick)
    # Custom components may hold on to the vocabulary of the examples that they are shown.
    blank = (
        None
        if has_custom_components(config)
        else TokenizerSpec.from_config(config, work.code).build
    )
    return TableExamples(table, block, blank, tick)


def _initialised(config: Config, examples: Examples) -> Language:
    """spaCy's own initialisation on our examples. The model's config keeps no trace of that."""
    util.registry.readers.register(_READER, func=lambda: examples.scan)
    ours = config.copy()
    ours["corpora"]["oarlock"] = {"@readers": _READER}
    ours["training"].update(train_corpus="corpora.oarlock", dev_corpus="corpora.oarlock")
    nlp = init_nlp(ours, use_gpu=0 if has_device() else -1)
    nlp.config["corpora"] = config["corpora"]
    for key in ("train_corpus", "dev_corpus"):
        nlp.config["training"][key] = config["training"][key]
    return nlp


def _start_alike(replica: Replica, group: Collective) -> None:
    """Initialisation is seeded, but its rounding differs between kinds of processor."""
    if group.size == 1:
        return
    shapes = str([(name, tensor.weights.shape) for name, tensor in replica.tensors.items()])
    labels = str([getattr(pipe, "labels", None) for pipe in replica.pipes.values()])
    if len(set(group.allgather(hashlib.sha256((shapes + labels).encode()).digest()))) > 1:
        raise OarlockError(
            "The ranks have built different models from one config. Check that all workers have "
            "the same package versions, and that custom readers and components are repeatable."
        )
    for tensor in replica.tensors.values():
        weights = tensor.weights
        data = group.broadcast(on_host(weights).tobytes() if group.rank == 0 else b"")
        weights[...] = beside(weights, numpy.frombuffer(data, weights.dtype).reshape(weights.shape))


def _sample(examples: Iterable[Example]) -> list[Example]:
    sample: list[Example] = []
    for example in examples:
        sample.append(example)
        if len(sample) >= 4 and sum(map(len, sample)) > PROBE_TOKENS:
            break
    return sample


class Course:
    def __init__(self, setup: Setup, seed: int) -> None:
        self._setup = setup
        self._seed = seed
        self._wound = 0
        epochs, nlp = setup.settings["max_epochs"], setup.replica.nlp
        self._plan = batches(
            lambda: setup.examples.epoch(nlp, shuffle=epochs >= 0),
            setup.settings["batcher"],
            epochs,
            seed,
        )

    def next_batch(self) -> tuple[int, list[Any]] | None:
        """With its epoch. None after the last."""
        return next(self._plan, None)

    def before_update(self, step: int, epoch: int) -> None:
        if callback := self._setup.settings["before_update"]:
            seed_python(self._seed, "before update", step)
            seed_arrays(self._seed, step, 0)
            callback(self._setup.replica.nlp, {"step": step, "epoch": epoch})

    def wind_to(self, step: int, activity: Activity) -> None:
        """Pass over the steps before this one without taking them."""
        with activity.doing("going to the checkpoint's place", step - self._wound, "steps"):
            for epoch, _ in islice(self._plan, step - self._wound):
                # The callback may have switched something on for good at an earlier step.
                self.before_update(self._wound, epoch)
                self._setup.replica.optimizer.step_schedules()
                self._wound += 1
                activity.tick()
