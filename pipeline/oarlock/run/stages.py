"""One run of a job: its checks, its cluster and folder, and its three stages."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib.metadata import version
from importlib.util import find_spec
from itertools import chain
from typing import Any

from thinc.api import Config

from oarlock import log, spec
from oarlock.corpus.manifest import Corpus
from oarlock.errors import GateFailed, InputError
from oarlock.evaluate.evaluation import Evaluation
from oarlock.evaluate.stage import announce, metrics_of, score, write_json
from oarlock.formats.detect import check_options
from oarlock.formats.record import ReadOptions
from oarlock.model.code import LOADING, Code
from oarlock.model.config import blamed_on, parse_config
from oarlock.model.loading import ModelSpec, TokenizerSpec
from oarlock.patches.internals import init_config
from oarlock.preprocess.derived import PseudoLabels, derive, hold_out
from oarlock.preprocess.language import language_of
from oarlock.preprocess.stage import Reading, as_corpus, check_inputs
from oarlock.recipe.choices import RecipeOptions, choose, still_fits
from oarlock.recipe.generate import fine_tuning
from oarlock.recipe.recipe import ROLES, Recipe, leaves, load_recipe, with_files
from oarlock.recipe.vectors import language_of_vectors, loadable
from oarlock.registry import changes, history, outcome
from oarlock.registry.folder import RunFolder, check_output
from oarlock.registry.gate import check_names, run_gate
from oarlock.registry.history import METRICS, PAPERS, REPORT, Entry
from oarlock.report.charts import history_of
from oarlock.report.pages import Report, write_report
from oarlock.results import RunResult, TrainResult
from oarlock.runtime.cluster import Cluster
from oarlock.storage import commits, owned
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location
from oarlock.train.stage import run_training

WEAK = 0.7
"""A dev score under which a linear classifier may be missing what a network would learn."""
_SHARED = ("tok2vec", "transformer")
_OF_MODEL = re.compile(r"components\.|oarlock\.")

Stage = Callable[[], dict[str, Any]]
"""Its name and its docstring describe it to whoever wraps it."""


class Run:
    _result: type[RunResult] = RunResult

    def __init__(self, job: spec.Job) -> None:
        """Checks all that can be checked in a second or two, and changes nothing."""
        self.job = job
        self._cluster = Cluster.of(job)
        self._root = Location.of(job.output)
        self._code = Code.read(job.code)
        self._base = self._model(job.base) if job.base else None
        self._corpora: dict[str, Corpus] = {}
        self._as_read: dict[str, Corpus] = {}
        """The corpora as they came from the files, with their problems."""
        self._unscored: tuple[str, ...] = ()
        self._is_chosen = False
        """The recipe has been generated just now."""
        self._tuning: Any = None
        """What the report is to say of a search."""
        self.name = job.name or self._root.name
        self.flow_run: Callable[[], str | None] = lambda: None
        """Gives the id of the Prefect flow run that this is part of."""
        self._last_sets: changes.Sets | None = None
        check_output(self._root)
        for name in [*PAPERS, *["config.cfg"] * (job.config is None)]:
            owned.check_replaceable(self._root / name)
        if job.encoder and not find_spec("spacy_transformers"):
            raise InputError("--encoder needs Oarlock's extra `transformers`. Install it.")
        with LOADING:
            self._before = self._kept_config()
            self._recipe = self._load(job.config) if job.config else None
            self._reading = Reading.of(job.data, self._tokenizer(), job.no_accel)
        for inputs in job.data.inputs().values():
            check_inputs(inputs, self._reading)
        check_options(list(chain(*job.data.inputs().values())), self._reading.options)
        self._check_overrides()

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Hold the cluster and the output folder, and keep the log there."""
        with self._cluster:
            self._cluster.connect()
            with self.holding():
                yield

    @contextmanager
    def holding(self) -> Iterator[None]:
        """As `opened`, where the cluster is another's to close."""
        with RunFolder.open(self._root) as self._folder:
            self._last_training = [training.name for training in self._folder.trainings[-1:]]
            self._cluster.start()
            yield

    def execute(self, wrap: Callable[[Stage], Stage] = lambda stage: stage) -> RunResult:
        """Do the stages, each as `wrap` has wrapped it."""

        def attempt() -> RunResult:
            data, trained = wrap(self.preprocess)(), wrap(self.train)()
            scored = {} if self.job.dry_run else wrap(self.evaluate)()
            return self._result(output=str(self._root), data=data, **trained, **scored)

        result = self._cluster.retrying(attempt, self.job.retries)
        if result.gate and not result.gate["passed"] and not self._is_held:
            raise GateFailed(result.message, result)
        if result.message:
            log.info(result.message)
        return result

    def preprocess(self) -> dict[str, Any]:
        """Turn the annotation files into Parquet corpora."""
        folder, inputs = self._root / "corpus", self.job.data.inputs()
        if self._last_sets is None:
            self._last_sets = changes.last_sets(self._folder)
        for role, given in inputs.items():
            name = "all" if role == "train" and "dev" not in inputs else role
            self._corpora[role] = as_corpus(given, folder / name, self._reading, self._cluster)
        self._as_read = {role: self._corpora[role] for role in inputs}
        self._sets = changes.sets_of(inputs, self._as_read, self._last_sets)
        self._changes = changes.compare(self._last_sets, self._sets, self._as_read)
        self._changes.announce()
        self._folder.on_entry = self._on_entry
        if "dev" not in inputs:
            hold_out(self._corpora["train"], folder / "train", folder / "dev", self._cluster)
            self._corpora.update({role: Corpus.open(folder / role) for role in ("train", "dev")})
            self._as_read["train and dev"] = self._as_read.pop("train")
        facts = ("docs", "tokens", "repaired", "rejected")
        return {
            role: {fact: corpus.manifest.get(fact, 0) for fact in facts}
            for role, corpus in self._corpora.items()
        }

    def _on_entry(self, entry: Entry, place: Location) -> None:
        entry.changes += self._changes.files + self._changes.warnings
        changes.write(place, self._sets, self._changes)

    def train(self) -> dict[str, Any]:
        """Train on the workers, from the last checkpoint if there is one."""
        with LOADING:
            recipe = self._recipe or self._generated()
        result = self._trained(recipe)
        is_weak = result.best_score is not None and result.best_score < WEAK
        is_free = not self.job.encoder and not any(map(_OF_MODEL.match, self.job.overrides or ()))
        if self._is_chosen and recipe.solver and is_weak and is_free:
            result = self._with_network(recipe, result)
        return asdict(result)

    def _trained(self, recipe: Recipe) -> TrainResult:
        recipe, corpora = self._with_data(recipe)
        # A retry resumes the training that --restart has begun.
        begun = [training.name for training in self._folder.trainings[-1:]] != self._last_training
        options = replace(
            self.job.part(spec.TrainingOptions), restart=self.job.restart and not begun
        )
        return run_training(recipe, corpora, self._folder, options, self._cluster)

    def _with_data(self, recipe: Recipe) -> tuple[Recipe, dict[str, Corpus]]:
        corpora = dict(self._corpora)
        if self.job.gate:
            check_names(self.job.gate, recipe, corpora)
        if self._unscored:
            corpora["train"] = self._filled("train", alone=False)
        if self.job.data.dev is None and "train" not in recipe.roles_read_by_oarlock:
            recipe = replace(recipe, own=replace(recipe.own, held_out=corpora["dev"]))
        return recipe, corpora

    def _with_network(self, linear: Recipe, result: TrainResult) -> TrainResult:
        log.info(f"The linear model's dev score is under {WEAK}, so a network is tried too.")
        config = parse_config((self._root / "config.cfg").read().decode())
        with LOADING:
            network = self._generated(network=True)
        if ((other := self._trained(network)).best_score or 0) > (result.best_score or 0):
            log.info("The network does better on the dev set, and is kept.")
            return other
        log.info("The network does no better on the dev set, so the linear model is kept.")
        with LOADING:
            self._written(config)
        return replace(self._trained(linear), reused=False)

    def evaluate(self) -> dict[str, Any]:
        """Score the best model on test, or else on dev; apply the gate; write the report."""
        folder, root, entry = self._folder, self._root, self._entry
        last, word = folder.outcome, outcome.UNCHANGED
        keys = self._keys(last.get("before_rollback", folder.promoted))
        is_settled = any(last.get(name) == key for name, key in keys.items())
        if unchanged := last.get("key") == keys["key"] and set(PAPERS) <= set(root.names()):
            log.info(f"Nothing has changed since the last run. Its scores are in {root / METRICS}.")
            folder.outcome = last | keys
        elif is_settled:
            self._score(last)
            folder.outcome = last | keys
        else:
            folder.outcome = {"key": None}  # From now on, the papers at the top are a run's.
            folder.commit()
            before, verdict = folder.promoted, self._score()
            word = outcome.settle(folder, entry, verdict, folder.promoted != before)
            folder.outcome = {**self._keys(folder.promoted), "gate": verdict}
        folder.commit()
        if (verdict := folder.outcome["gate"]) and not self._is_held:
            lines = [
                f"  {'ok  ' if c['passed'] else 'FAIL'} {c['text']}" for c in verdict["checks"]
            ]
            passed = f"The model passed its gate, and is {root / 'model-current'}:"
            log.info("\n".join([passed if verdict["passed"] else "The gate's checks:", *lines]))
        return {
            "scores": (root / METRICS).read_json(),
            "gate": verdict,
            "unchanged": unchanged,
            "outcome": word,
            "message": outcome.message_of(word, entry, verdict, self._is_held),
            "version": entry.version,
        }

    @property
    def _entry(self) -> Entry:
        entry = self._folder.entry_of(self._folder.trainings[-1])
        assert entry
        return entry

    @property
    def _is_held(self) -> bool:
        """Whether a rollback is later than the verdict on this model."""
        is_out = self._entry.verdict == history.ROLLED_BACK
        return bool(self.job.gate) and (is_out or "before_rollback" in self._folder.outcome)

    def _model(self, name: spec.File) -> ModelSpec:
        return ModelSpec.of(name, self.job, self._code)

    def _tokenizer(self) -> TokenizerSpec | ModelSpec:
        lang = self.job.data.lang
        if self._recipe:
            if lang not in (None, (own := self._recipe.tokenizer).lang):
                raise InputError(f"{self.job.config} is for {own.lang!r}. Leave out the language.")
            return own
        if self._base:
            return self._base
        kept = self._before and self._before["nlp"]["lang"]
        options = self.job.data.part(ReadOptions)
        with log.phase("Finding the language"):
            lang = lang or language_of_vectors(self.job.vectors or self._overridden_vectors)
            self._lang = lang or kept or language_of(self.job.data.inputs()["train"], options)
        tokenizer = TokenizerSpec.of(None, self._lang, self._code)
        if changes := {
            k: v for k, v in (self.job.overrides or {}).items() if k.startswith("nlp.tokenizer.")
        }:
            blank = init_config(lang=self._lang, pipeline=["senter"]).to_str()
            with blamed_on("The generated config"):
                tokenizer = TokenizerSpec.from_config(parse_config(blank, changes), self._code)
        tokenizer.build()
        return tokenizer

    def _kept_config(self) -> Config | None:
        """The one that an earlier run has generated in this folder, and trained."""
        file = self._root / "config.cfg"
        if self.job.config or self.job.restart or not file.exists():
            return None
        has_trained = (commits.latest(self._root, commits.RUN) or {}).get("trainings")
        return parse_config(file.read().decode()) if has_trained else None

    def _check_overrides(self) -> None:
        overrides, inputs = self.job.overrides or {}, self.job.data.inputs()
        for role in ROLES:
            given = overrides.get(f"paths.{role}")
            if given and [Location.of(str(given)).url] != inputs.get(role):
                raise InputError(f"A run takes its data from --{role}. Leave out paths.{role}.")
        if self._overridden_vectors and (self._base or self.job.encoder or self.job.vectors):
            raise InputError("paths.vectors does not go with --base, --encoder or --vectors.")

    @property
    def _overridden_vectors(self) -> str | None:
        given = map((self.job.overrides or {}).get, ("paths.vectors", "initialize.vectors"))
        return next(map(str, filter(None, given)), None)

    def _load(self, config: spec.File, options: spec.TrainingOptions | None = None) -> Recipe:
        # A reader of the user's own gets the files themselves, and the model records them.
        inputs = self.job.data.inputs()
        paths = {role: given[0] for role, given in inputs.items()}
        paths.setdefault("dev", (self._root / "corpus" / "dev").url)
        return with_files(
            load_recipe(config, options or self.job, self._code, paths), self.job.data
        )

    def _generated(self, network: bool = False) -> Recipe:
        corpus, file = self._corpora["train"], self._root / "config.cfg"
        if self._base:
            config = self._fine_tuning(self._base)
        elif self._before and still_fits(self._before, corpus, self._wishes()) and not network:
            config = self._before
            is_small = "transformer" not in config["components"]
            remedy = (
                "Use --restart to train a transformer"
                if self.job.asks_for_gpus and is_small
                else "--restart chooses anew"
            )
            log.info(f"This folder keeps its recipe, {file}. {remedy}.")
        else:
            config, reasons = self._chosen(replace(self._wishes(), network=network))
            self._is_chosen = True
            model = config["components"].get("transformer", {}).get("model")
            shared = f", on the transformer {model['name']}" if model else ""
            trained = [name for name in config["nlp"]["pipeline"] if name not in _SHARED]
            log.info("\n  ".join([f"Wrote {file} for {', '.join(trained)}{shared}.", *reasons]))
        return self._written(config)

    def _written(self, config: Config) -> Recipe:
        with owned.replacing(file := self._root / "config.cfg") as stream:
            stream.write(config.to_str().encode())
        return replace(self._load(file.url), unscored=self._unscored)

    def _fine_tuning(self, base: ModelSpec) -> Config:
        plan = fine_tuning(base, self._corpora["train"])
        config, self._unscored = plan.config, plan.absent_labels
        if self.job.data.lang not in (None, lang := config["nlp"]["lang"]):
            raise InputError(f"{base} is for {lang!r}. Leave out the language.")
        fresh = f" ({', '.join(plan.fresh)} from scratch)" if plan.fresh else ""
        trained, file = ", ".join(plan.trained), self._root / "config.cfg"
        log.info(f"Wrote {file}, which trains {trained}{fresh} and freezes the rest.")
        if self._before and self._before["training"]["batcher"].get("discard_oversize"):
            config["training"]["batcher"] = self._before["training"]["batcher"]
        return config

    def _wishes(self) -> RecipeOptions:
        job = self.job
        by_gradient = job.asks_for_gradients or job.asks_for_gpus
        return RecipeOptions(
            self._lang,
            job.encoder,
            job.vectors or self._overridden_vectors,
            by_gradient=by_gradient,
        )

    def _chosen(self, wishes: RecipeOptions) -> tuple[Config, list[str]]:
        corpus = self._corpora["train"]
        small, reasons = choose(corpus, wishes)
        if wishes.vectors and not self._overridden_vectors:
            small["paths"]["vectors"] = loadable(
                wishes.vectors, wishes.lang, self._root / "vectors"
            )
        if not self.job.asks_for_gpus or wishes.encoder or wishes.vectors or wishes.network:
            return small, reasons
        if find_spec("spacy_transformers"):
            large = choose(corpus, replace(wishes, transformer=True))
            only_small = dict(leaves(small)).keys() - dict(leaves(large[0])).keys()
            if not (named := only_small & set(self.job.overrides or ())):
                return large
            remedy = f"Leave out the override of {min(named)}"
        else:
            remedy = "Install Oarlock's extra `transformers`"
        return small, [*reasons, f"This model is small for a GPU. {remedy} to train a transformer."]

    def _filled(self, role: str, alone: bool) -> Corpus:
        """A set with the entities that the base finds of the labels that the data lacks."""
        assert self._base
        output = self._root / "corpus" / f"{role}-{'base' if alone else 'filled'}"
        self._cluster.check_visible(self._base.locations, self._cluster.has_gpus)
        filling = PseudoLabels(self._base, self._unscored, alone)
        name = f"Finding the base model's other labels in the {role} data"
        return derive(self._corpora[role], filling, output, self._cluster, name)

    def _keys(self, promoted: dict[str, Any]) -> dict[str, str]:
        """Of all that the papers depend on, and of the part that the verdict does."""
        best, gate = self._folder.trainings[-1].state.best, self.job.gate
        data = [(one.fingerprint, one.manifest["inputs"]) for one in self._as_read.values()]
        rules = gate and (asdict(gate), promoted)
        more = [self._tuning] if self._tuning else []
        return {
            "key": fingerprint(best, data, self._unscored, rules, version("oarlock"), *more),
            "content": fingerprint(best, [content for content, _ in data], self._unscored, rules),
        }

    def _score(self, settled: dict[str, Any] | None = None) -> dict[str, Any] | None:
        """Write the scores and the report. Returns the gate's verdict, unless that is `settled`."""
        root, cluster, folder, entry = self._root, self._cluster, self._folder, self._entry
        role = "test" if "test" in self._corpora else "dev"
        model, test = self._model((root / "model-best").url), self._corpora[role]
        train = self._corpora["train"]
        found = score(model, test, cluster, self._unscored, mistakes="sampled", trained_on=train)
        announce(found)
        metrics = metrics_of(found) | {
            name: found.about[name] for name in ("confidence", "novelty")
        }
        if self._unscored:
            metrics["retained"] = self._retained(model, role)
        write_json(metrics, root / METRICS)
        entry.scores, entry.scored_on = history.headlines(metrics), role
        entry.flow_run = entry.flow_run or self.flow_run()
        outcome.stamp_best(folder, entry, self.name, metrics)

        def score_without(model: Location, skipped: frozenset[int]) -> Evaluation:
            # An earlier model may have no transformer for --precision to apply to.
            if not (scored := self._model(model.url)).has_transformer:
                scored = replace(scored, options=replace(scored.options, precision="fp32"))
            return score(scored, test, cluster, self._unscored, skipped)

        verdict = settled["gate"] if settled else None
        if (gate := self.job.gate) and not settled:
            verdict = run_gate(gate, folder, train, test, found, score_without).as_dict()
        place = folder.place_of(folder.trainings[-1])
        changed = changes.read(place)[1] or self._changes
        changes.write(place, self._sets, changed)
        curves = history_of(root / "model-best")
        report = Report(
            self.name,
            found,
            self._as_read,
            role,
            curves,
            cluster.timeline,
            verdict,
            self._tuning,
            changed,
        )
        write_report(report, root / REPORT)
        folder.file_papers(folder.trainings[-1])
        return verdict

    def _retained(self, model: ModelSpec, role: str) -> dict[str, Any]:
        taught = tuple(self._corpora["train"].manifest["labels"].get("ents", ()))
        kept = score(model, self._filled(role, alone=True), self._cluster, taught).scores
        if kept["ents_f"] is not None:
            log.info(f"Agreement with the base on its other labels: F {100 * kept['ents_f']:.2f}")
        return {key: value for key, value in kept.items() if key.startswith("ents_")}
