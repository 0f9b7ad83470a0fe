"""From an assignment to an initialised pipeline and its data, alike on every rank."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from spacy import util
from spacy.language import Language
from spacy.training import Example
from spacy.training.initialize import init_nlp
from thinc.api import Config

from oarlock import log
from oarlock.accel.shared.alignment import ALIGNMENT, AlignedExample
from oarlock.collective.interface import Collective
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.marks import phrase_hash, phrase_hashes
from oarlock.corpus.reader import reader_of_rows
from oarlock.corpus.views import CorpusView
from oarlock.errors import InputError
from oarlock.model.code import Code
from oarlock.model.config import (
    blamed_on,
    has_custom_components,
    is_tokenizer_left_alone,
    parse_config,
    training_settings,
)
from oarlock.model.device import Device
from oarlock.model.encoders import mend_encoders
from oarlock.model.loading import TokenizerSpec
from oarlock.patches.special_cases import reusing_tokenizer
from oarlock.patches.tensors import scalers_of
from oarlock.recipe.custom_readers import CustomReaders
from oarlock.recipe.recipe import corpus_block, needs_only_lengths, with_path
from oarlock.recipe.vectors import require_vectors
from oarlock.runtime.rank import Activity
from oarlock.train.rank import labels
from oarlock.train.rank.assignment import Assignment
from oarlock.train.rank.checks import check_additive, start_alike
from oarlock.train.rank.data import batches
from oarlock.train.rank.examples import Examples, ReaderExamples, StagedRows, TableExamples, staged
from oarlock.train.rank.step import Replica

if TYPE_CHECKING:
    from oarlock.train.rank.spelling import SpellingVectors

_READER = "oarlock.ThisRank.v1"
_BEFORE_INIT = "oarlock.BeforeInit.v1"
_LISTED = "oarlock.Listed.v1"


def set_up(
    work: Assignment, collective: Collective, activity: Activity, trains: bool = True
) -> Replica:
    """Return an initialised replica with its data. All members of the collective call this.

    Unless it `trains`, the pipeline is only there to take the weights of checkpoints.
    """
    config = parse_config(work.config)
    device = Device.current()
    config["training"]["seed"] = work.seed
    accelerators = [] if work.options.no_accel else device.accelerators()
    role = b"\x01" if trains else b"\x00"
    name = hashlib.sha256(work.secret + role).hexdigest()[:24]
    with activity.doing("reading the corpus"), blamed_on("The config"):
        kind = AlignedExample if ALIGNMENT in accelerators else Example
        examples = _train_examples(config, work, name, kind, collective, activity.tick)
    with activity.doing("initialising the pipeline", manner="loads"), blamed_on("The config"):
        started, labelled = _for_labels(config, examples, work)
        spelling = None
        if config.get("oarlock", {}).get("spelling_vectors"):
            from oarlock.train.rank.spelling import SpellingVectors, with_static_vectors

            limit = corpus_block(config, "train").get("limit", 0)
            spelling = SpellingVectors.fit(work.corpora["train"], limit)
            started = with_static_vectors(started)
        nlp = initialised(started, labelled, device, work.code, spelling)
        nlp.config["initialize"]["components"] = config["initialize"]["components"]
        replica = Replica(nlp, examples, work, device, collective, labelled)
    if scalers_of(replica.tensors) and not device.has_mixed_precision:
        if not work.options.dry_run:
            raise InputError("The config has mixed_precision on. Turn it off, or use --gpus.")
    elif trains:
        with activity.doing("comparing the ranks"):
            start_alike(replica, collective)
            if work.shares > 1 and has_custom_components(nlp.config):
                check_additive(replica, work.options.precision == "bf16")
            replica.join(collective)
            device.seed_rank(work.seed, collective.rank, work.state.step)
    if trains:
        with activity.doing("counting the examples"), blamed_on("The config"):
            _count_left_out(replica, work)
            if strength := config.get("oarlock", {}).get("hide_words"):
                held_out = spelling.held_out if spelling else None
                replica.hide_rare_words(_training_texts(replica, work), strength, held_out)
    return replica


def _training_texts(replica: Replica, work: Assignment) -> Iterator[str]:
    if corpus := work.corpora.get("train"):
        return (row["text"] for row in corpus.rows(["text"]))
    return (example.text for example in replica.examples.scan(replica.nlp))


def _for_labels(
    config: Config, examples: Examples, work: Assignment
) -> tuple[Config, Callable[[Language], Iterable[Example]]]:
    """Return a config and a few examples that initialise the pipeline as all examples would."""
    if not (isinstance(examples, TableExamples) and examples.is_one_to_one):
        return config, examples.scan
    is_streamed = config.interpolate()["training"]["max_epochs"] < 0
    if is_streamed or corpus_block(config, "train").get("limit"):
        return config, examples.scan
    tokenizer = config["nlp"].get("tokenizer", {}).get("@tokenizers", "spacy.")
    if not tokenizer.startswith("spacy."):
        return config, examples.scan
    numbers = labels.first_uses(config, work.corpora["train"], examples.rows)
    if numbers is None:
        return config, examples.scan
    numbers = sorted({*range(min(examples.rows.count, labels.SAMPLED)), *numbers})

    def labelled(nlp: Language) -> Iterator[Example]:
        return labels.with_short_sample(examples.some(nlp, numbers))

    return labels.with_moves(config, examples.rows), labelled


def _count_left_out(replica: Replica, work: Assignment) -> None:
    """Warn of examples that the batcher or the reader leaves out.

    They are counted ahead of the training, which may end before an epoch does.
    """
    nlp = replica.nlp
    corpus = work.corpora.get("train")
    epochs = replica.settings["max_epochs"]
    if replica.left_out.is_expected and (corpus or epochs >= 0):
        epoch = partial(copy(replica.examples).epoch, nlp, shuffle=epochs >= 0)
        for _ in batches(epoch, training_settings(nlp)["batcher"], 1, work.seed, replica.left_out):
            pass
    reading = corpus_block(nlp.config, "train")
    if (
        corpus
        and reading.get("max_length")
        and not (reading.get("limit") or reading.get("augmenter"))
    ):
        kept = sum(len(example.y) for example in replica.examples.scan(nlp))
        if kept < corpus.tokens and not nlp.config.get("oarlock", {}).get("real_text"):
            log.warning(
                f"The reader leaves out {corpus.tokens - kept:,} of the {corpus.tokens:,} training "
                "tokens, in sentences or documents that reach its max_length. Set "
                "corpora.train.max_length to 0, or split them with --max-tokens."
            )


def reader_of(
    config: Config, role: str, work: Assignment
) -> Callable[[Language], Iterable[Example]]:
    """Return the reader of a role's examples: its corpus, or else the config's own reader."""
    block = corpus_block(config, role)
    if role not in work.corpora:
        return _own_reader(config, role, work.own)
    rules = {name: block[name] for name in ("gold_preproc", "max_length", "limit") if name in block}
    made = block.get("augmenter")
    augmenter = util.registry.resolve({"made": made})["made"] if made else None
    view = CorpusView.of(work.corpora[role], config.get("oarlock", {}))
    return reader_of_rows(view.rows, augmenter=augmenter, **rules)


def _own_reader(
    config: Config, role: str, own: CustomReaders
) -> Callable[[Language], Iterable[Example]]:
    configs = [with_path(config, role, file) for file in own.files.get(role, ())] or [config]
    readers = [
        util.resolve_dot_names(whole, [whole["training"][f"{role}_corpus"]])[0]
        for whole in map(Config.interpolate, configs)
    ]
    held = _phrases_of(own.held_out.get(role, []))
    left_out = held | _phrases_of(own.not_to_copy if role == "train" else [])

    def read(nlp: Language) -> Iterator[Example]:
        unmet = set(held)
        for example in chain.from_iterable(reader(nlp) for reader in readers):
            if left_out and (text := phrase_hash(example.reference.text)) in left_out:
                unmet.discard(text)
            else:
                yield example
        if unmet:
            raise InputError(
                f"The config's own reader changes or leaves out {len(unmet):,} of the documents "
                "that were held out, so they cannot be kept apart. Give --dev, and for a gate "
                "--test."
            )

    return read


def _phrases_of(corpora: list[Corpus]) -> set[int]:
    return {phrase for corpus in corpora for phrase in phrase_hashes(corpus).tolist()}


def _train_examples(
    config: Config,
    work: Assignment,
    name: str,
    kind: type[Example],
    collective: Collective,
    tick: Callable[[], None],
) -> Examples:
    block = corpus_block(config, "train")
    batcher = config.interpolate()["training"]["batcher"]
    if "train" not in work.corpora or block.get("augmenter") or not needs_only_lengths(batcher):
        return ReaderExamples(reader_of(config, "train", work), tick)
    view = CorpusView.of(work.corpora["train"], config.get("oarlock", {}))
    rows = StagedRows(staged(view, name, collective, tick), view.sentences, block.get("limit", 0))
    # Custom components may change the examples that they are shown, or keep their vocabulary.
    if has_custom_components(config):
        return TableExamples(rows, block, None, tick)
    blank = TokenizerSpec.from_config(config, work.code).build
    return TableExamples(rows, block, blank, tick, kind, collective)


def initialised(
    config: Config,
    scan: Callable[[Language], Iterable[Example]],
    device: Device,
    code: Code,
    spelling: "SpellingVectors | None" = None,
) -> Language:
    """Return the pipeline as spaCy initialises it, but on the examples that `scan` gives.

    Its encoders are mended, and its rulers get their patterns as lists. The model's config keeps
    no trace of all that.
    """

    def examples(nlp: Language) -> Iterable[Example]:
        # A component asks for examples when the vectors are loaded, and before its layers run.
        require_vectors(nlp)
        return scan(nlp)

    def before_init(own: Any) -> Callable[[Language], None]:
        def prepare(nlp: Language) -> None:
            if own:
                own(nlp)
            mend_encoders(nlp)
            if spelling:
                spelling.give_to(nlp)

        return prepare

    util.registry.readers.register(_READER, func=lambda: examples)
    util.registry.callbacks.register(_BEFORE_INIT, func=before_init)
    util.registry.misc.register(_LISTED, func=_listed)
    ours = config.copy()
    ours["corpora"]["oarlock"] = {"@readers": _READER}
    ours["training"].update(train_corpus="corpora.oarlock", dev_corpus="corpora.oarlock")
    given = config.get("initialize", {})
    ours["initialize"] = _start_of(config)
    with reusing_tokenizer(is_tokenizer_left_alone(config, code)):
        nlp = init_nlp(ours, use_gpu=device.gpu_id)
    require_vectors(nlp)
    nlp.config["corpora"] = config["corpora"]
    nlp.config["initialize"].update(
        before_init=given.get("before_init"), components=given.get("components", {})
    )
    for key in ("train_corpus", "dev_corpus"):
        nlp.config["training"][key] = config["training"][key]
    return nlp


def _start_of(config: Config) -> dict[str, Any]:
    """Return the config's `[initialize]`, with Oarlock's functions around some of its own."""
    start = config.copy().get("initialize", {})
    start["before_init"] = {"@callbacks": _BEFORE_INIT, "own": start.get("before_init")}
    start["components"] = config.interpolate().get("initialize", {}).get("components", {})
    for settings in start["components"].values():
        for name, block in settings.items():
            is_read = isinstance(block, dict) and block.get("@readers") == "srsly.read_jsonl.v1"
            if is_read or name == "patterns":
                settings[name] = {"@misc": _LISTED, "value": block}
    return start


def _listed(value: Any) -> Any:
    """Return a generator's items as a list, because spaCy's rulers accept only a sequence."""
    return list(value) if isinstance(value, Iterator) else value
