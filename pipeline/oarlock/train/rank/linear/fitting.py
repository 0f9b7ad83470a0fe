"""A solver's training: reading the texts, fitting the classifier, and saving it with its scores."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from itertools import chain, islice
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy
import orjson
from spacy.attrs import LOWER
from spacy.language import Language
from spacy.pipeline.textcat import textcat_score
from spacy.pipeline.textcat_multilabel import textcat_multilabel_score
from spacy.tokens import Doc
from spacy.training import Example
from spacy.training.loop import create_before_to_disk_callback, update_meta

from oarlock import log
from oarlock.accel import Target
from oarlock.collective.interface import Collective
from oarlock.corpus.docs import unannotated_doc
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.marks import teachers_doubts
from oarlock.errors import InputError
from oarlock.evaluate import calibration
from oarlock.evaluate.categories import CategoryScoring, GoldCategories
from oarlock.model.config import blamed_on, parse_config, training_settings
from oarlock.model.device import Device
from oarlock.predict.confidence import Confidence, DocScores
from oarlock.predict.predictor import Predictor
from oarlock.preprocess.splits import FEW_DEV_DOCS, stratified_folds
from oarlock.recipe.recipe import BAG, reads_documents_as_they_are
from oarlock.registry.layout import checkpoint_name, model_name
from oarlock.registry.texts import store_cross_validated
from oarlock.runtime.rank import Activity, Rank
from oarlock.storage.fingerprint import folder_fingerprint
from oarlock.storage.location import Location, copy_folder
from oarlock.threads import every
from oarlock.train.rank.assignment import Assignment
from oarlock.train.rank.evaluator import weighted_score
from oarlock.train.rank.setup import initialised, reader_of

if TYPE_CHECKING:
    from oarlock.train.rank.linear.layers import Layers

BLOCK_DOCS = 2000
FOLDS = 5
TEACHER_WEIGHT = 0.5
"""What a label of which a teacher is sure counts for, beside one that a person has given."""


class _Stopped(Exception):
    """A rank was asked to stop. Nothing is saved, because there is little to save."""


@dataclass
class _Set:
    labels: numpy.ndarray
    """A row for each document: 1, 0, or NaN where a category is not annotated."""
    features: Any
    unknown: list[list[str]]
    """For each document, the labels that apply to it and that the model does not have."""

    def only(self, rows: numpy.ndarray) -> "_Set":
        """Return the labels of some of the documents."""
        return _Set(self.labels[rows], None, [self.unknown[row] for row in rows])


def train(work: Assignment, collective: Collective, rank: Rank, device: str) -> dict[str, Any]:
    """Make the features on all ranks, and fit and save the classifier on rank 0.

    The result is empty, because no steps are taken whose pace could be reported.
    """
    activity = rank.activity
    config = parse_config(work.config)
    config["training"]["seed"] = work.seed
    name = config["nlp"]["pipeline"][-1]
    with activity.doing("initialising the pipeline", manner="loads"), blamed_on("The config"):
        readers = {role: reader_of(config, role, work) for role in ("train", "dev")}
        first = None
        started = config.copy()
        if corpus := work.corpora.get("train"):  # spaCy would read it all, to find the labels.
            first = 10
            settings = started["initialize"]["components"].setdefault(name, {})
            settings.setdefault("labels", list(corpus.manifest["labels"]["cats"]))
        nlp = initialised(
            started, lambda nlp: islice(readers["train"](nlp), first), Device.current(), work.code
        )
        nlp.config["initialize"]["components"] = config["initialize"]["components"]
    rank.send(
        {"kind": "ready", "devices": {device: collective.size}, "collective": collective.name}
    )
    if work.options.dry_run:
        return {}
    make = _lower_case_words if len(nlp.pipeline) == 1 else _Embeddings(nlp, work, collective)
    if work.cross_validates:
        del readers["dev"]
    try:
        sets = {}
        for role, read in readers.items():
            total = work.corpora[role].docs if role in work.corpora else None
            with activity.doing(f"reading the {role} texts", total, "documents"):
                sets[role] = _read(_labelled(nlp, work, role, read), nlp, make, rank, collective)
    except _Stopped:
        return {}
    if collective.rank == 0:
        with (
            activity.doing("fitting the classifier", unit="fits"),
            _alive_while_computing(activity),
        ):
            rows, predicted = _fit(nlp, sets, work, activity)
            role = "train" if work.cross_validates else "dev"
            scores = _dev_scores(nlp, predicted, sets[role].only(rows), work.corpora.get(role))
        if work.cross_validates and len(rows) == len(sets["train"].labels):
            store_cross_validated(work.folder, predicted)
        with activity.doing("saving the model"):
            _save(nlp, scores, work)
        rank.send({"kind": "saved"})
    return {}


def _alive_while_computing(activity: Activity) -> AbstractContextManager[object]:
    """A solver says nothing within a fit, so the time that it computes shows that it is alive."""
    seconds = int(time.process_time())

    def look() -> None:
        nonlocal seconds
        if int(time.process_time()) > seconds:
            seconds = int(time.process_time())
            activity.ticks += 1

    return every(1, look)


def _labelled(nlp: Language, work: Assignment, role: str, read: Any) -> Iterator[tuple[Doc, Any]]:
    """Yield each Doc to predict on, and its categories. Most corpora need no gold Doc for that."""
    corpus = work.corpora.get(role)
    is_plain = reads_documents_as_they_are(nlp.config, role)
    if corpus is None or not is_plain or corpus.manifest.get("source_texts"):
        yield from ((example.x, example.y.cats) for example in read(nlp))
        return
    for row in corpus.gold_rows(["words", "spaces", "cats"], 0, corpus.docs):
        yield unannotated_doc(nlp, row), row.get("cats", {})


def _read(examples: Any, nlp: Language, make: Any, rank: Rank, collective: Collective) -> _Set:
    names = nlp.pipeline[-1][1].labels  # type: ignore[attr-defined]
    stream = iter(examples)
    labels, blocks, unknown = [], [], []
    while block := list(islice(stream, BLOCK_DOCS)):
        if any(collective.allgather(b"stop" if rank.is_asked_to_stop() else b"")):
            raise _Stopped
        values = [[cats.get(name, numpy.nan) for name in names] for _, cats in block]
        labels.append(numpy.array(values, "float32"))
        unknown += [[name for name in cats.keys() - names if cats[name]] for _, cats in block]
        blocks.append(make([doc for doc, _ in block], rank))
    if not labels:
        raise InputError("The training or the dev data gives no examples. Check its max_length.")
    return _Set(numpy.concatenate(labels), blocks, unknown)


def _lower_case_words(docs: list[Doc], rank: Rank) -> list[numpy.ndarray]:
    rank.activity.reach(rank.activity.done + len(docs))
    return [doc.to_array(LOWER) for doc in docs]


class _Embeddings:
    """The mean vector of each text, as features.

    Each rank embeds its share of batches that do not depend on the number of ranks.
    """

    def __init__(self, nlp: Language, work: Assignment, collective: Collective) -> None:
        self._predictor = Predictor(Target(nlp), Device.current())
        self._predictor.accelerate(work.options, allgather=collective.allgather)
        self._collective = collective
        head = nlp.pipeline[-1][1].model.get_ref("output_layer")  # type: ignore[attr-defined]
        self._width = head.get_dim("nI")

    def __call__(self, docs: list[Doc], rank: Rank) -> numpy.ndarray:
        vectors = numpy.zeros((len(docs), self._width), "float32")
        batches = self._predictor.batches(list(map(len, docs)))
        size = self._collective.size
        before = rank.activity.done
        done = 0
        for batch in batches[self._collective.rank :: size]:
            vectors[batch] = self._predictor.mean_vectors([docs[at].copy() for at in batch])
            done += len(batch)
            rank.activity.reach(before + min(done * size, len(docs)))
        parts = self._collective.gather(vectors.tobytes()) or ()
        others = (numpy.frombuffer(part, "float32").reshape(vectors.shape) for part in parts[1:])
        return sum(others, vectors)


def _fit(nlp: Language, sets: dict[str, _Set], work: Assignment, activity: Activity) -> Any:
    """Put in the weights that learn all the training texts, with the settings that do best.

    Returns the numbers of the dev texts and their probabilities. Without a dev set, those are of
    the training texts that were held out, each by a classifier that has not learnt it.
    """
    from oarlock.train.rank.linear.solvers import Solver

    labels = numpy.concatenate([one.labels for one in sets.values()])
    train, dev = numpy.split(numpy.arange(len(labels)), [len(sets["train"].labels)])
    corpus = work.corpora.get("train") if reads_documents_as_they_are(nlp.config, "train") else None
    row_weights, is_gold = numpy.ones(len(labels)), numpy.ones(len(train), bool)
    if corpus and (doubts := teachers_doubts(corpus)) is not None:
        is_gold = numpy.isnan(doubts)
        row_weights[train[~is_gold]] = TEACHER_WEIGHT * (1 - doubts[~is_gold])
    solver = Solver(
        nlp.config["oarlock"]["solver"],
        _layers_of(nlp, [block for one in sets.values() for block in one.features], work.seed),
        labels,
        row_weights,
        not nlp.pipeline[-1][1].model.attrs["multi_label"],  # type: ignore[attr-defined]
        work.seed,
        lambda: activity.reach(activity.done + 1),
    )
    solver.check(train)
    splits = [(train, dev)]
    has_few_rows = len(dev) < FEW_DEV_DOCS and len(train) < 10 * FEW_DEV_DOCS
    if corpus and work.cross_validates and work.corpora["dev"].docs >= FEW_DEV_DOCS:
        is_dev = numpy.isin(corpus.text_hashes(), work.corpora["dev"].text_hashes())
        splits = [(train[~is_dev], train[is_dev])]
    elif corpus and (work.cross_validates or has_few_rows):
        folds = stratified_folds(corpus, FOLDS)
        held_out = [train[is_gold & (folds == number)] for number in range(FOLDS)]
        folded = [(numpy.setdiff1d(train, rows), rows) for rows in held_out if len(rows)]
        splits = folded if len(folded) > 1 else splits
    activity.total = len(splits) * (len(solver.choices) + 1) + 1
    best = solver.choose(splits)
    how = f"{len(splits)}-fold cross-validation" if len(splits) > 1 else "the dev set"
    log.info(f"  Chosen by {how}: {best.settings}.")
    validated = numpy.concatenate([rows for _, rows in splits])
    slope, offset = solver.calibration(best.margins, validated)
    has_learnt_all = len(splits[-1][0]) == len(train)
    stored = best.last_fit if has_learnt_all else solver.fit(train, best.settings)
    stored.put_in(slope, offset)
    margins = stored.margins(dev) if len(dev) else best.margins[validated.argsort()]
    rows = dev - len(train) if len(dev) else numpy.sort(validated)
    return rows, solver.probabilities(margins * slope + offset)


def _layers_of(nlp: Language, blocks: list[Any], seed: int) -> "Layers":
    from oarlock.train.rank.linear.features import Counts
    from oarlock.train.rank.linear.layers import Bag, Cosine, Head

    name, pipe = nlp.pipeline[-1]
    model, settings = pipe.model, nlp.config["components"][name]["model"]  # type: ignore[attr-defined]
    if len(nlp.pipeline) > 1:
        return Head(model, numpy.concatenate(blocks))
    is_bag = settings["@architectures"] == BAG
    counts = Counts(list(chain(*blocks)), nlp.vocab.strings, has_pairs=is_bag)
    return Bag(model, counts, settings) if is_bag else Cosine(model, counts, seed)


def _dev_scores(
    nlp: Language, predicted: numpy.ndarray, dev: _Set, corpus: Corpus | None
) -> dict[str, Any]:
    """Note the calibration in the model's meta, and return the scores of these predictions."""
    _, pipe = nlp.pipeline[-1]
    examples = list(_examples(nlp, predicted, dev.labels))
    for example, labels in zip(examples, dev.unknown, strict=True):
        example.y.cats.update(dict.fromkeys(labels, 1.0))
    confidence = Confidence(nlp, False)
    doc_scores = [DocScores() for _ in examples]
    for example, scored in zip(examples, doc_scores, strict=True):
        confidence.finish(example.x, scored)
    counted = calibration.count(examples, (scored.marks for scored in doc_scores))
    nlp.meta["oarlock"] = {"calibration": calibration.fit(counted, confidence.kinds)}
    if getattr(pipe, "scorer", None) not in (textcat_score, textcat_multilabel_score):
        return pipe.score(examples)  # type: ignore[attr-defined]
    unknown = set(chain.from_iterable(dev.unknown))
    gold = GoldCategories.of(corpus.manifest) if corpus else GoldCategories(tuple(unknown))
    scoring = CategoryScoring(nlp, pipe, gold)
    # A label that the model lacks is known not to apply wherever the others are annotated.
    for example in examples:
        if example.y.cats:
            example.y.cats = dict.fromkeys(unknown, 0.0) | example.y.cats
    return scoring.scores([scoring.block_of(examples)])


def _examples(nlp: Language, predicted: numpy.ndarray, gold: numpy.ndarray) -> Iterator[Example]:
    names = nlp.pipeline[-1][1].labels  # type: ignore[attr-defined]
    for rows in zip(predicted.tolist(), gold.tolist(), strict=True):
        docs = Doc(nlp.vocab), Doc(nlp.vocab)
        for doc, row in zip(docs, rows, strict=True):
            # Only NaN, which stands for a category that is not annotated, differs from itself.
            doc.cats = {
                name: value for name, value in zip(names, row, strict=True) if value == value
            }
        yield Example(*docs)


def _save(nlp: Language, dev_scores: dict[str, Any], work: Assignment) -> None:
    """Save the model and its scores, as a training of one step that has ended."""
    settings = training_settings(nlp)
    state = work.state
    plain = orjson.loads(orjson.dumps(dev_scores, option=orjson.OPT_SERIALIZE_NUMPY))
    scores = {name: value for name, value in plain.items() if value is not None}
    score = weighted_score(scores, settings["score_weights"])
    update_meta(
        settings, nlp, {"other_scores": scores, "losses": dict.fromkeys(nlp.pipe_names, 0.0)}
    )
    name = model_name(0, work.tag)
    with TemporaryDirectory(prefix="oarlock-") as scratch:
        create_before_to_disk_callback(settings["before_to_disk"])(nlp).to_disk(scratch)
        digest = folder_fingerprint(Location.of(scratch))
        copy_folder(Location.of(scratch), work.folder / name, durable=True)
    state.evaluations = []
    state.pending = [{"step": 0, "epoch": 0, "losses": {}, "seconds": 0, "words": 0}]
    model = {"name": name, "digest": digest, "step": 0, "score": score}
    state.record(
        {"score": score, "scores": scores, "performance": nlp.meta["performance"], "model": model}
    )
    state.step = 1
    state.finished = True
    state.checkpoint = checkpoint_name(1, work.tag, is_final=True)
    (work.folder / f"{state.checkpoint}.json").write_json(asdict(state))
