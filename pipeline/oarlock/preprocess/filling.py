"""Entities that a base model finds, added to data that does not annotate their labels."""

from dataclasses import dataclass

import pyarrow as pa

from oarlock.corpus.schema import SCHEMA, entities
from oarlock.pipelines.batches import predict
from oarlock.pipelines.loaded import pipeline
from oarlock.pipelines.models import ModelSpec
from oarlock.storage.fingerprint import fingerprint

Tags = list[str | None]


@dataclass(frozen=True)
class Filling:
    base: ModelSpec
    labels: tuple[str, ...]
    alone: bool = False
    """Keep only what the base finds, to measure how much of it a new model retains."""

    @property
    def isolation(self) -> str:
        return self.base.code.digest

    @property
    def digest(self) -> str:
        return fingerprint(self.base.digest, self.labels, self.alone)

    def prepare(self) -> None:
        pipeline(self.base)

    def apply(self, table: pa.Table) -> pa.Table:
        from spacy.tokens import Doc

        from oarlock.corpus.docs import to_row

        nlp = pipeline(self.base)
        rows = table.select(["words", "spaces", "ents"]).to_pylist()
        docs = [Doc(nlp.vocab, words=row["words"], spaces=row["spaces"]) for row in rows]
        for index, doc in predict(nlp, docs):
            # A pipeline that merges tokens gives tags that no longer line up.
            if rows[index]["ents"] and len(doc) == len(rows[index]["words"]):
                doc.user_data.clear()
                rows[index]["ents"] = self._merged(rows[index]["ents"], to_row(doc).get("ents", []))
        tags = pa.array([row["ents"] for row in rows], SCHEMA.field("ents").type)
        return table.set_column(SCHEMA.get_field_index("ents"), "ents", tags)

    def _merged(self, gold: Tags, found: Tags) -> Tags:
        merged = [tag if tag == "O" or not self.alone else None for tag in gold]
        for start, end, label in entities(found):
            if label in self.labels and gold[start:end].count("O") == end - start:
                merged[start:end] = found[start:end]
        return merged
