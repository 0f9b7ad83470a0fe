"""Records to corpus rows by a model, in place of their own annotation."""

from dataclasses import dataclass
from typing import Any

from oarlock.corpus.schema import Row
from oarlock.formats.record import Record
from oarlock.model.loading import ModelSpec, pipeline
from oarlock.model.predictor import predict
from oarlock.preprocess.convert import text_of


@dataclass(frozen=True)
class Predictor:
    model: ModelSpec

    @property
    def isolation(self) -> str:
        return self.model.code.digest

    @property
    def digest(self) -> str:
        return f"predicted by {self.model.digest}"

    def describe(self) -> dict[str, Any]:
        return {"model": {"name": str(self.model), "digest": self.model.digest}}

    def prepare(self, needs_tokens: bool) -> None:
        pipeline(self.model)

    def convert(self, record: Record) -> list[Row]:
        record.problems.clear()  # They concern annotation that is not used.
        row: Row = {name: record.row[name] for name in ("id", "meta") if name in record.row}
        row["text"] = text_of(record, pipeline(self.model).max_length)
        if "words" in record.row and "spaces" not in record.row:
            row["words"] = record.row["words"]
        return [row]

    def finish(self, rows: list[Row]) -> list[Row]:
        from spacy.tokens import Doc

        from oarlock.corpus.docs import to_row

        nlp = pipeline(self.model)
        docs = [
            Doc(nlp.vocab, words=row["words"]) if "words" in row else nlp.make_doc(row["text"])
            for row in rows
        ]
        for index, doc in predict(nlp, docs):
            # A transformer's activations dwarf the annotation, and are of no use once saved.
            doc.user_data.pop(("._.", "trf_data", None, None), None)  # type: ignore[call-overload]
            rows[index].update(to_row(doc))
        return rows
