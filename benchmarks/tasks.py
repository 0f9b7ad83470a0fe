"""The corpora that are trained on, each with a config of spaCy's and as `.spacy` files."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from measuring import OARLOCK, SPACY, measure, prepared

ROLES = ("train", "dev", "test")


@dataclass(frozen=True)
class Task:
    folder: str
    files: tuple[str, str | None, str]
    lang: str
    pipeline: str
    scores: tuple[str, ...]
    optimize: str = "efficiency"

    def inputs(self, data: Path) -> list[object]:
        """As options of `oarlock run`."""
        named = [(role, name) for role, name in zip(ROLES, self.files, strict=True) if name]
        return [word for role, name in named for word in (f"--{role}", data / self.folder / name)]

    def prepare(self, data: Path, work: Path) -> Path:
        """A folder with `config.cfg`, and each role as a `.spacy` file and under `corpus`."""
        return prepared(
            work / f"{self.folder}-{self.pipeline}-{self.optimize}", partial(self._convert, data)
        )

    def _convert(self, data: Path, ready: Path) -> None:
        config = ready / "config.cfg"
        chosen = "-l", self.lang, "-p", self.pipeline, "-o", self.optimize
        measure(*SPACY, "init", "config", *chosen, config)
        config.write_text(config.read_text().replace("en_core_web_lg", "en_core_web_md"))
        measure(*OARLOCK, "run", *self.inputs(data), "-o", ready, "--config", config, "--dry-run")
        for role in ROLES:
            measure(*OARLOCK, "export", ready / "corpus" / role, "-o", ready / f"{role}.spacy")

    def accuracy(self, model: Path, ready: Path) -> str:
        """On the test set, by spaCy's own command."""
        file = model.parent / "scores.json"
        measure(*SPACY, "benchmark", "accuracy", model, ready / "test.spacy", "-o", file)
        scores = json.loads(file.read_text())
        return ", ".join(f"{key} {100 * scores[key]:.2f}" for key in self.scores)


_AFRIKAANS = tuple(f"af_afribooms-ud-{role}.conllu" for role in ROLES)
_BC5CDR = ("train.tsv", "devel.tsv", "test.tsv")
_DANISH = tuple(f"da_ddt-ud-{role}.iob2" for role in ROLES)
_WNUT = ("wnut17train.conll", "emerging.dev.conll", "emerging.test.annotated")
_ALL = "tagger,morphologizer,trainable_lemmatizer,parser"
TASKS = {
    "bc5cdr": Task("bc5cdr", _BC5CDR, "en", "ner", ("ents_f",)),
    "accuracy": Task("bc5cdr", _BC5CDR, "en", "ner", ("ents_f",), "accuracy"),
    "danish": Task("uner_danish_ddt", _DANISH, "da", "ner", ("ents_f",)),
    "wnut17": Task("wnut17", _WNUT, "en", "ner", ("ents_f",)),
    "banking77": Task(
        "banking77", ("train.csv", None, "test.csv"), "en", "textcat", ("cats_score",)
    ),
    "afrikaans": Task(
        "ud_afrikaans_afribooms", _AFRIKAANS, "af", "tagger,parser", ("tag_acc", "dep_las")
    ),
    "afrikaans_all": Task(
        "ud_afrikaans_afribooms",
        _AFRIKAANS,
        "af",
        _ALL,
        ("tag_acc", "morph_acc", "lemma_acc", "dep_las"),
    ),
}
