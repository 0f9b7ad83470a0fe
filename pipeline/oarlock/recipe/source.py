"""Where a job's recipe comes from: the user's config, a base model, or the data itself."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec

from thinc.api import Config

from oarlock import log, spec
from oarlock.corpus.manifest import Corpus
from oarlock.errors import InputError
from oarlock.formats.record import ReadOptions
from oarlock.model.code import LOADING, Code
from oarlock.model.config import blamed_on, leaves, parse_config
from oarlock.model.loading import ModelSpec, TokenizerSpec
from oarlock.patches.internals import init_config
from oarlock.patches.special_cases import without_special_cases
from oarlock.preprocess.language import language_of
from oarlock.recipe.choices import RecipeOptions, choose, names_a_bag
from oarlock.recipe.generate import FineTuning, fine_tuning
from oarlock.recipe.recipe import ROLES, Recipe, load_recipe, with_files
from oarlock.recipe.vectors import language_of_vectors, loadable
from oarlock.registry.layout import FolderLayout
from oarlock.storage.location import Location


@dataclass(frozen=True)
class StartingPoint:
    """The options that name what a recipe is built on. With none, the data alone decides."""

    config: spec.File | None = None
    base: spec.File | None = None
    encoder: str | None = None
    vectors: str | None = None


@dataclass(frozen=True)
class RecipeSource:
    """The maker of recipes for one set of data and options, for `run`, `tune` or `audit`."""

    start: StartingPoint
    data: spec.Data
    options: spec.TrainingOptions
    layout: FolderLayout
    code: Code
    base: ModelSpec | None
    given: Recipe | None
    """The recipe of the user's own config."""
    tokenizer: TokenizerSpec | ModelSpec

    @classmethod
    def of(
        cls,
        start: StartingPoint,
        data: spec.Data,
        options: spec.TrainingOptions,
        layout: FolderLayout,
        kept_lang: str | None = None,
    ) -> "RecipeSource":
        """Check the options and settle the tokenizer. `kept_lang` is that of an earlier run."""
        code = Code.read(options.code)
        base = ModelSpec.of(start.base, options, code) if start.base else None
        if start.encoder and not find_spec("spacy_transformers"):
            raise InputError("--encoder needs Oarlock's extra `transformers`. Install it.")
        source = cls(start, data, options, layout, code, base, None, base or TokenizerSpec())
        source._check_overrides()
        with LOADING:
            if start.config:
                given = source.load(start.config)
                lang = given.tokenizer.lang
                if data.lang not in (None, lang):
                    raise InputError(f"{start.config} is for {lang!r}. Leave out the language.")
                if data.unlabelled is not None and len(given.roles_read_by_oarlock) < 2:
                    raise InputError(
                        "The config's own reader cannot read a teacher's labels. Use "
                        "spacy.Corpus.v1 with --unlabelled."
                    )
                return replace(source, given=given, tokenizer=given.tokenizer)
            if base:
                return source
            return replace(source, tokenizer=source._tokenizer(kept_lang))

    @property
    def is_generated(self) -> bool:
        """Whether the recipe is chosen for the data, with neither a config nor a base."""
        return not (self.given or self.base)

    def load(self, config: spec.File, options: spec.TrainingOptions | None = None) -> Recipe:
        """Load a config file, with the job's overrides or else those of `options`."""
        # A reader of the user's own gets the files themselves, and the model records them.
        paths = {role: given[0] for role, given in self.data.inputs().items()}
        paths.setdefault("dev", self.layout.corpus("dev").url)
        return with_files(load_recipe(config, options or self.options, self.code, paths), self.data)

    def recipe_options(self) -> RecipeOptions:
        """Return what the options ask of a generated config."""
        assert isinstance(self.tokenizer, TokenizerSpec)
        return RecipeOptions(
            self.tokenizer.lang,
            self.start.encoder,
            self.start.vectors or self._overridden_vectors,
            by_gradient=self.options.asks_for_gradients or self._is_for_gpus,
            bag=names_a_bag(self.options.overrides or ()),
            is_student=self.data.unlabelled is not None,
        )

    def generate(self, train: Corpus, asked: RecipeOptions) -> tuple[Config, list[str]]:
        """Return the config that fits the data, and a sentence for each choice in it."""
        small, reasons = choose(train, asked)
        if asked.vectors and not self._overridden_vectors:
            small["paths"]["vectors"] = loadable(asked.vectors, asked.lang, self.layout.vectors)
        if not self._is_for_gpus or asked.encoder or asked.vectors or asked.network:
            return small, reasons
        if find_spec("spacy_transformers"):
            large, large_reasons = choose(train, replace(asked, transformer=True))
            only_small = dict(leaves(small)).keys() - dict(leaves(large)).keys()
            overridden = only_small & set(self.options.overrides or ())
            if not overridden:
                return large, large_reasons
            remedy = f"Leave out the override of {min(overridden)}"
        else:
            remedy = "Install Oarlock's extra `transformers`"
        return small, [*reasons, f"This model is small for a GPU. {remedy} to train a transformer."]

    def fine_tuning(self, train: Corpus) -> FineTuning:
        """Return the config that fine-tunes the base on the data, and say what it trains."""
        assert self.base
        plan = fine_tuning(self.base, train)
        lang = plan.config["nlp"]["lang"]
        if self.data.lang not in (None, lang):
            raise InputError(f"{self.base} is for {lang!r}. Leave out the language.")
        fresh = f" ({', '.join(plan.fresh)} from scratch)" if plan.fresh else ""
        trained = ", ".join(plan.trained)
        log.info(f"Wrote {self.layout.config}, which trains {trained}{fresh} and freezes the rest.")
        return plan

    def holding_out(self, recipe: Recipe, corpora: Mapping[str, Corpus]) -> Recipe:
        """Keep the other sets' texts from the user's own readers, which read the whole files."""
        split = "train" if self.data.dev is None else "dev"
        held = [corpora["dev"]] if self.data.dev is None else []
        if "test" in corpora and self.layout.is_held_out_for_gate(corpora["test"].root):
            held.append(corpora["test"])
        own = recipe.own
        if held and split not in recipe.roles_read_by_oarlock:
            own = replace(own, held_out={split: held})
        if "train" not in recipe.roles_read_by_oarlock:
            others = [corpora[role] for role in corpora if role != "train"]
            has_copies = "without_copies" in corpora["train"].manifest
            own = replace(own, not_to_copy=others, has_copies=has_copies)
        return replace(recipe, own=own)

    @property
    def _is_for_gpus(self) -> bool:
        """Whether to generate a config for GPUs. A student stays small, whatever it trains on."""
        return self.options.asks_for_gpus and self.data.unlabelled is None

    @property
    def _overridden_vectors(self) -> str | None:
        overrides = self.options.overrides or {}
        given = overrides.get("paths.vectors") or overrides.get("initialize.vectors")
        return str(given) if given else None

    def _check_overrides(self) -> None:
        """Refuse overrides that contradict the run's own data or starting point."""
        overrides = self.options.overrides or {}
        inputs = self.data.inputs()
        for role in ROLES:
            given = overrides.get(f"paths.{role}")
            if given and [Location.of(str(given)).url] != inputs.get(role):
                raise InputError(f"A run takes its data from --{role}. Leave out paths.{role}.")
        if self._overridden_vectors and (self.base or self.start.encoder or self.start.vectors):
            raise InputError("paths.vectors does not go with --base, --encoder or --vectors.")

    def _tokenizer(self, kept_lang: str | None) -> TokenizerSpec:
        """Settle the language and the tokenizer of a generated config, and check that it builds."""
        with log.phase("Finding the language"):
            lang = (
                self.data.lang
                or language_of_vectors(self.start.vectors or self._overridden_vectors)
                or kept_lang
                or language_of(self.data.inputs()["train"], self.data.part(ReadOptions))
            )
        tokenizer = TokenizerSpec.of(None, lang, self.code)
        overrides = self.options.overrides or {}
        changes = {
            name: value for name, value in overrides.items() if name.startswith("nlp.tokenizer.")
        }
        if changes:
            blank = init_config(lang=lang, pipeline=["senter"]).to_str()
            with blamed_on("The generated config"):
                tokenizer = TokenizerSpec.from_config(parse_config(blank, changes), self.code)
        with without_special_cases(tokenizer.is_standard):
            tokenizer.build()
        return tokenizer
