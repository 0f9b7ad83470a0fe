"""One run of a job: its checks, its cluster and folder, and its three stages."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from itertools import chain
from typing import Any

from thinc.api import Config

from oarlock import log, spec
from oarlock.corpus.manifest import Corpus
from oarlock.errors import GateFailed, InputError
from oarlock.evaluate.evaluation import Evaluation
from oarlock.evaluate.report import Report, write_report
from oarlock.evaluate.report.charts import history_of
from oarlock.evaluate.stage import announce, metrics_of, score, write_json
from oarlock.formats.detect import check_options
from oarlock.model.code import LOADING, Code
from oarlock.model.config import parse_config
from oarlock.model.generate import components_for, fine_tuning, generate_config, with_vectors
from oarlock.model.loading import ModelSpec, TokenizerSpec
from oarlock.model.recipe import ROLES, Recipe, leaves, load_recipe, with_files
from oarlock.preprocess.derived import Filling, derive, hold_out
from oarlock.preprocess.stage import Reading, as_corpus, check_inputs
from oarlock.results import RunResult
from oarlock.run.gate import check_names, run_gate
from oarlock.runtime.cluster import Cluster
from oarlock.storage import owned
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location
from oarlock.train.folder import RunFolder, check_output
from oarlock.train.stage import run_training

OUTPUTS = METRICS, REPORT = "metrics.json", "report.html"

Stage = Callable[[], dict[str, Any]]
"""Its name and its docstring describe it to whoever wraps it."""


class Run:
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
        check_output(self._root)
        for name in [*OUTPUTS, *["config.cfg"] * (job.config is None)]:
            owned.check_replaceable(self._root / name)
        with LOADING:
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
            with RunFolder.open(self._root) as self._folder:
                self._last_training = [training.name for training in self._folder.trainings[-1:]]
                self._cluster.start()
                yield

    def execute(self, wrap: Callable[[Stage], Stage] = lambda stage: stage) -> RunResult:
        """Do the stages, each as `wrap` has wrapped it."""

        def attempt() -> RunResult:
            data, trained = wrap(self.preprocess)(), wrap(self.train)()
            scored = {} if self.job.dry_run else wrap(self.evaluate)()
            return RunResult(output=str(self._root), data=data, **trained, **scored)

        result = self._cluster.retrying(attempt, self.job.retries)
        if result.gate and not result.gate["passed"]:
            first = next(check["text"] for check in result.gate["checks"] if not check["passed"])
            raise GateFailed(f"The model was not promoted. {first}", result)
        return result

    def preprocess(self) -> dict[str, Any]:
        """Turn the annotation files into Parquet corpora."""
        folder, inputs = self._root / "corpus", self.job.data.inputs()
        for role, given in inputs.items():
            name = "all" if role == "train" and "dev" not in inputs else role
            self._corpora[role] = as_corpus(given, folder / name, self._reading, self._cluster)
        self._as_read = {role: self._corpora[role] for role in inputs}
        if "dev" not in inputs:
            hold_out(self._corpora["train"], folder / "train", folder / "dev", self._cluster)
            self._corpora.update({role: Corpus.open(folder / role) for role in ("train", "dev")})
            self._as_read["train and dev"] = self._as_read.pop("train")
        facts = ("docs", "tokens", "repaired", "rejected")
        return {
            role: {fact: corpus.manifest.get(fact, 0) for fact in facts}
            for role, corpus in self._corpora.items()
        }

    def train(self) -> dict[str, Any]:
        """Train on the workers, from the last checkpoint if there is one."""
        with LOADING:
            recipe, corpora = self._recipe or self._generated(), dict(self._corpora)
        if self.job.gate:
            check_names(self.job.gate, recipe, corpora)
        if self._unscored:
            corpora["train"] = self._filled("train", alone=False)
        if self.job.data.dev is None and "train" not in recipe.roles_read_by_oarlock:
            recipe = replace(recipe, own=replace(recipe.own, held_out=corpora["dev"]))
        # A retry resumes the training that --restart has begun.
        begun = [training.name for training in self._folder.trainings[-1:]] != self._last_training
        options = replace(self.job.part(spec.Training), restart=self.job.restart and not begun)
        return asdict(run_training(recipe, corpora, self._folder, options, self._cluster))

    def evaluate(self) -> dict[str, Any]:
        """Score the best model on test, or else on dev; apply the gate; write the report."""
        folder, root = self._folder, self._root
        unchanged = folder.outcome.get("key") == self._key() and set(OUTPUTS) <= set(root.names())
        if unchanged:
            log.info(f"Nothing has changed since the last run. Its scores are in {root / METRICS}.")
        else:
            verdict = self._score()
            folder.outcome = {"key": self._key(), "gate": verdict}
            folder.commit()
        if verdict := folder.outcome["gate"]:
            lines = [
                f"  {'ok  ' if c['passed'] else 'FAIL'} {c['text']}" for c in verdict["checks"]
            ]
            passed = f"The model passed its gate, and is {root / 'model-current'}:"
            log.info("\n".join([passed if verdict["passed"] else "The gate's checks:", *lines]))
        return {"scores": (root / METRICS).read_json(), "gate": verdict, "unchanged": unchanged}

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
        (tokenizer := TokenizerSpec.of(None, lang, self._code)).build()
        return tokenizer

    def _check_overrides(self) -> None:
        overrides, inputs = self.job.overrides or {}, self.job.data.inputs()
        for role in ROLES:
            given = overrides.get(f"paths.{role}")
            if given and [Location.of(str(given)).url] != inputs.get(role):
                raise InputError(f"A run takes its data from --{role}. Leave out paths.{role}.")
        if self._base and self._has_vectors:
            raise InputError("A base model keeps the vectors that it has. Leave out paths.vectors.")

    @property
    def _has_vectors(self) -> bool:
        return any(map((self.job.overrides or {}).get, ("paths.vectors", "initialize.vectors")))

    def _load(self, config: spec.File) -> Recipe:
        # A reader of the user's own gets the files themselves, and the model records them.
        inputs = self.job.data.inputs()
        paths = {role: given[0] for role, given in inputs.items()}
        paths.setdefault("dev", (self._root / "corpus" / "dev").url)
        return with_files(load_recipe(config, self.job, self._code, paths), self.job.data)

    def _generated(self) -> Recipe:
        corpus, file = self._corpora["train"], self._root / "config.cfg"
        is_kept = self._folder.trainings and file.exists() and not self.job.restart
        before = parse_config(file.read().decode()) if is_kept else None
        if self._base is None:
            components = components_for(corpus)
            config = self._config_for(components, before)
            model = config["components"].get("transformer", {}).get("model")
            shared = f", on the transformer {model['name']}" if model else ""
            log.info(f"Wrote {file} for {', '.join(components)}{shared}.")
        else:
            plan = fine_tuning(self._base, corpus)
            config, self._unscored = plan.config, plan.absent_labels
            if self.job.data.lang not in (None, lang := config["nlp"]["lang"]):
                raise InputError(f"{self._base} is for {lang!r}. Leave out the language.")
            fresh = f" ({', '.join(plan.fresh)} from scratch)" if plan.fresh else ""
            trained = ", ".join(plan.trained)
            log.info(f"Wrote {file}, which trains {trained}{fresh} and freezes the rest.")
            if before and before["training"]["batcher"].get("discard_oversize"):
                config["training"]["batcher"] = before["training"]["batcher"]
        with owned.replacing(file) as stream:
            stream.write(config.to_str().encode())
        return replace(self._load(file.url), unscored=self._unscored)

    def _config_for(self, components: list[str], before: Config | None) -> Config:
        """`before` is the folder's generated config, whose recipe it keeps."""
        job = self.job
        generate = partial(
            generate_config, job.data.lang or "en", components, self._corpora["train"]
        )
        if self._has_vectors:
            return with_vectors(generate(), job.data.lang or "en", components)
        if before and "factory" in before["components"].get("transformer", ()):
            return generate(transformer=True)
        small = generate()
        if not job.asks_for_gpus:
            return small
        if not find_spec("spacy_transformers"):
            remedy = "Install Oarlock's extra `transformers`"
        elif before:
            remedy = "This folder keeps its recipe. Use --restart"
        else:
            large = generate(transformer=True)
            only_small = dict(leaves(small)).keys() - dict(leaves(large)).keys()
            if not (named := only_small & set(job.overrides or ())):
                return large
            remedy = f"Leave out the override of {min(named)}"
        log.info(f"This model is small for a GPU. {remedy} to train a transformer.")
        return small

    def _filled(self, role: str, alone: bool) -> Corpus:
        """A set with the entities that the base finds of the labels that the data lacks."""
        assert self._base
        output = self._root / "corpus" / f"{role}-{'base' if alone else 'filled'}"
        self._cluster.check_visible(self._base.locations, self._cluster.has_gpus)
        filling = Filling(self._base, self._unscored, alone)
        name = f"Finding the base model's other labels in the {role} data"
        return derive(self._corpora[role], filling, output, self._cluster, name)

    def _key(self) -> str:
        """Of all that the scores and the verdict depend on."""
        best, gate = self._folder.trainings[-1].state.best, self.job.gate
        data = [(one.fingerprint, one.manifest["inputs"]) for one in self._as_read.values()]
        rules = gate and (asdict(gate), self._folder.promoted)
        return fingerprint(best, data, self._unscored, rules, version("oarlock"))

    def _score(self) -> dict[str, Any] | None:
        """Write the scores and the report. Returns the gate's verdict, if there is a gate."""
        root, cluster = self._root, self._cluster
        role = "test" if "test" in self._corpora else "dev"
        model, test = self._model((root / "model-best").url), self._corpora[role]
        found = score(model, test, cluster, self._unscored, mistakes="sampled")
        announce(found)
        metrics = metrics_of(found)
        if self._unscored:
            metrics["retained"] = self._retained(model, role)
        write_json(metrics, root / METRICS)

        def score_without(model: Location, skipped: frozenset[int]) -> Evaluation:
            # An earlier model may have no transformer for --precision to apply to.
            if not (scored := self._model(model.url)).has_transformer:
                scored = replace(scored, options=replace(scored.options, precision="fp32"))
            return score(scored, test, cluster, self._unscored, skipped)

        verdict = None
        if gate := self.job.gate:
            decided = run_gate(
                gate, self._folder, self._corpora["train"], test, found, score_without
            )
            verdict = {"passed": decided.passed, "checks": list(map(asdict, decided.checks))}
        title, history = self.job.name or root.name, history_of(root / "model-best")
        report = Report(title, found, self._as_read, role, history, cluster.timeline, verdict)
        write_report(report, root / REPORT)
        return verdict

    def _retained(self, model: ModelSpec, role: str) -> dict[str, Any]:
        taught = tuple(self._corpora["train"].manifest["labels"].get("ents", ()))
        kept = score(model, self._filled(role, alone=True), self._cluster, taught).scores
        if kept["ents_f"] is not None:
            log.info(f"Agreement with the base on its other labels: F {100 * kept['ents_f']:.2f}")
        return {key: value for key, value in kept.items() if key.startswith("ents_")}
