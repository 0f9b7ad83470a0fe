"""One run of a job: its checks, its resources, and its three stages. Prefect is not used here."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from oarlock import progress
from oarlock.corpus.manifest import Corpus
from oarlock.errors import InputError
from oarlock.formats.record import ReadOptions
from oarlock.model.code import Code
from oarlock.model.generate import components_for, fine_tuning, generate_config
from oarlock.model.loading import ModelSpec, TokenizerSpec
from oarlock.model.recipe import Recipe, load_recipe
from oarlock.preprocess.convert import Converter
from oarlock.preprocess.derived import Filling, derive, hold_out
from oarlock.preprocess.edits import Edits
from oarlock.preprocess.stage import Reading, as_corpus, glance
from oarlock.runtime.workers import Gpus
from oarlock.storage import owned
from oarlock.storage.location import Location
from oarlock.train.driver import Options
from oarlock.train.folder import RunFolder, check_output
from oarlock.train.stage import run_training
from oarlock_flows.clusters import pool_for
from oarlock_flows.job import Job
from oarlock_flows.outcome import OUTPUTS, Outcome, check_gate

if TYPE_CHECKING:
    from distributed import Client


class Session:
    def __init__(self, job: Job, restart: bool = False, dry_run: bool = False) -> None:
        """Checks all that can be checked in a second or two, and changes nothing."""
        self.job = job
        self.options = Options(
            job.ranks,
            restart,
            dry_run,
            job.max_time,
            job.checkpoint_every,
            job.stall_timeout,
            job.keep,
        )
        self._gpus = Gpus.of(job.gpus, job.gpu_id).unless(dry_run)
        self._root = Location.of(job.output)
        self._code = Code.read(job.code)
        self._base = ModelSpec.of(job.base, self._code) if job.base else None
        self._corpora: dict[str, Corpus] = {}
        self._unscored: tuple[str, ...] = ()
        check_output(self._root)
        for name in [*OUTPUTS, *["config.cfg"] * (job.config is None)]:
            owned.check_replaceable(self._root / name)
        self._recipe = self._load(job.config) if job.config else None
        self._reading = self._how_to_read()
        for inputs in job.data.inputs().values():
            glance(inputs, self._reading)

    @contextmanager
    def opened(self, client: "Client | None" = None) -> Iterator[None]:
        """Hold the cluster and the output folder. `client` is of a SLURM allocation."""
        self._client = client
        with ExitStack() as self._cluster:
            self.connect(again=False)
            with RunFolder.open(self._root) as self._folder:
                self._last_training = [training.name for training in self._folder.trainings[-1:]]
                self._pool.start()
                yield

    def connect(self, again: bool) -> None:
        self._cluster.close()
        pool = pool_for(self.job.cluster, self._gpus, self._root, again, self._client)
        self._pool = self._cluster.enter_context(pool)

    def preprocess(self) -> dict[str, Any]:
        folder = self._root / "corpus"
        inputs = self.job.data.inputs()
        for role, given in inputs.items():
            name = "all" if role == "train" and "dev" not in inputs else role
            self._corpora[role] = as_corpus(given, folder / name, self._reading, self._pool)
        self._read = dict(self._corpora)
        if "dev" not in inputs:
            hold_out(self._corpora["train"], folder / "train", folder / "dev", self._pool)
            self._corpora.update({role: Corpus.open(folder / role) for role in ("train", "dev")})
            self._read["train and dev"] = self._read.pop("train")
        facts = ("docs", "tokens", "repaired", "rejected")
        return {
            role: {fact: corpus.manifest.get(fact, 0) for fact in facts}
            for role, corpus in self._corpora.items()
        }

    def train(self) -> dict[str, Any]:
        recipe, corpora = self._recipe or self._generated(), dict(self._corpora)
        if self.job.gate:
            check_gate(self.job.gate, recipe, corpora)
        if self._base and self._unscored:
            corpora["train"] = self._filled("train", alone=False)
        # A retry resumes the training that --restart has begun.
        begun = [training.name for training in self._folder.trainings[-1:]] != self._last_training
        options = replace(self.options, restart=self.options.restart and not begun)
        result = run_training(recipe, corpora, self._folder, options, self._pool)
        return asdict(result)

    def evaluate(self) -> dict[str, Any]:
        filled = partial(self._filled, alone=True)
        return Outcome(
            self.job,
            self._folder,
            self._pool,
            self._code,
            self._corpora,
            self._read,
            self._unscored,
            filled,
        ).settle()

    def _how_to_read(self) -> Reading:
        data = self.job.data
        tokenizer = (
            self._recipe.tokenizer
            if self._recipe
            else TokenizerSpec.of(None, data.lang, self._code)
        )
        if data.lang not in (None, tokenizer.lang):
            raise InputError(
                f"{self.job.config} is for {tokenizer.lang!r}. Leave out the language."
            )
        if not (self._recipe or self._base):
            tokenizer.build()
        options = ReadOptions(
            data.format,
            data.encoding,
            data.delimiter,
            data.text_column,
            tuple(data.label_columns),
            tuple(data.label_names),
        )
        edits = Edits(data.rename, tuple(data.drop_labels), data.drop_unlabelled, data.max_tokens)
        return Reading(Converter(self._base or tokenizer, edits), options, data.dedupe, data.strict)

    def _load(self, config: str) -> Recipe:
        # A reader of the user's own gets the files themselves, and the model records them.
        paths = {role: given[0] for role, given in self.job.data.inputs().items()}
        paths.setdefault("dev", (self._root / "corpus" / "dev").url)
        return load_recipe(config, self.job.overrides, self._code, paths, self.job.batch_scale)

    def _generated(self) -> Recipe:
        corpus, file = self._corpora["train"], self._root / "config.cfg"
        if self._base is None:
            components = components_for(corpus)
            config = generate_config(self.job.data.lang or "en", components, corpus)
            progress.say(f"Wrote {file} for {', '.join(components)}.")
        else:
            plan = fine_tuning(self._base, corpus)
            config, self._unscored = plan.config, plan.absent_labels
            fresh = f" ({', '.join(plan.fresh)} from scratch)" if plan.fresh else ""
            progress.say(
                f"Wrote {file}, which trains {', '.join(plan.trained)}{fresh} and freezes the rest."
            )
        with owned.replacing(file) as stream:
            stream.write(config.to_str().encode())
        return replace(self._load(file.url), unscored=self._unscored)

    def _filled(self, role: str, alone: bool) -> Corpus:
        assert self._base
        output = self._root / "corpus" / f"{role}-{'base' if alone else 'filled'}"
        self._pool.check_visible(self._base.locations)
        filling = Filling(self._base, self._unscored, alone)
        name = f"Finding the base's other {len(self._unscored)} label(s) in the {role} data"
        return derive(self._corpora[role], filling, output, self._pool, name)
