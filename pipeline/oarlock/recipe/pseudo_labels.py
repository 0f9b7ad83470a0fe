"""A base model's entities as labels, so that fine-tuning keeps the labels that the data lacks."""

from dataclasses import dataclass

import pyarrow as pa

from oarlock.corpus.manifest import Corpus
from oarlock.corpus.schema import SCHEMA, entities
from oarlock.model.loading import ModelSpec
from oarlock.predict.predictor import Predictor
from oarlock.preprocess.derived import derive
from oarlock.recipe.source import RecipeSource
from oarlock.runtime.cluster import Cluster
from oarlock.storage.fingerprint import fingerprint

Tags = list[str | None]


def with_pseudo_labels(
    train: Corpus, labels: tuple[str, ...], source: RecipeSource, cluster: Cluster
) -> Corpus:
    """Return the training data with the base's entities of these labels, if there are any."""
    return _labelled(train, "train", labels, source, cluster, alone=False) if labels else train


def only_pseudo_labels(
    corpus: Corpus, role: str, labels: tuple[str, ...], source: RecipeSource, cluster: Cluster
) -> Corpus:
    """Return a corpus with nothing but the base's entities of these labels."""
    return _labelled(corpus, role, labels, source, cluster, alone=True)


def _labelled(
    corpus: Corpus,
    role: str,
    labels: tuple[str, ...],
    source: RecipeSource,
    cluster: Cluster,
    alone: bool,
) -> Corpus:
    assert source.base
    cluster.check_visible(source.base.locations, cluster.has_gpus)
    output = source.layout.corpus(f"{role}-base" if alone else f"{role}-filled")
    name = f"Finding the base model's other labels in the {role} data"
    return derive(corpus, PseudoLabels(source.base, labels, alone), output, cluster, name)


@dataclass(frozen=True)
class PseudoLabels:
    """A derivation that adds the base's entities of some labels to the gold ones."""

    base: ModelSpec
    labels: tuple[str, ...]
    alone: bool = False
    """Whether to keep only what the base finds, to measure how much of it a new model retains."""
    predicts: bool = True

    @property
    def isolation(self) -> str:
        """The name of the processes that can run the base model."""
        return self.base.isolation

    @property
    def digest(self) -> str:
        """A fingerprint of the base model and of the settings that change the pseudo-labels."""
        precision = ["bf16"] if self.base.options.precision == "bf16" else []
        return fingerprint(self.base.digest, self.labels, self.alone, *precision)

    def prepare(self) -> None:
        """Load the base model, and log how it predicts."""
        Predictor.of(self.base).announce()

    def apply(self, table: pa.Table) -> pa.Table:
        """Return the table with the pseudo-labels in its `ents` column."""
        from spacy.tokens import Doc

        from oarlock.corpus.docs import to_row

        predictor = Predictor.of(self.base)
        nlp = predictor.nlp
        rows = table.select(["words", "spaces", "ents"]).to_pylist()
        docs = [Doc(nlp.vocab, words=row["words"], spaces=row["spaces"]) for row in rows]
        for index, doc in enumerate(predictor.predict(docs)):
            # A pipeline that merges tokens gives tags that no longer line up.
            if rows[index]["ents"] and len(doc) == len(rows[index]["words"]):
                doc.user_data.clear()
                rows[index]["ents"] = self._merged(rows[index]["ents"], to_row(doc).get("ents", []))
        tags = pa.array([row["ents"] for row in rows], SCHEMA.field("ents").type)
        return table.set_column(SCHEMA.get_field_index("ents"), "ents", tags)

    def _merged(self, gold: Tags, predicted: Tags) -> Tags:
        """Return the gold tags with each predicted entity that lies where they are all "O"."""
        merged = list(gold)
        if self.alone:
            # The tokens of gold entities are left without annotation.
            merged = [tag if tag == "O" else None for tag in gold]
        for start, end, label in entities(predicted):
            if label in self.labels and gold[start:end].count("O") == end - start:
                merged[start:end] = predicted[start:end]
        return merged
