"""Custom code for `--code` that makes things go wrong at a chosen rank and step."""

import glob
import os
import signal
import time
from functools import partial
from pathlib import Path

import numpy
import spacy
from spacy.language import Language
from spacy.pipeline import Tagger
from spacy.tokenizer import Tokenizer


@spacy.registry.callbacks("fault")
def fault(kind: str, rank: int, step: int, marker: str):
    """The fault happens once: it leaves the marker file, and does nothing while that exists."""

    def before_update(nlp, info):
        if (int(os.environ["OARLOCK_RANK"]), info["step"]) != (rank, step) or Path(marker).exists():
            return
        # The last evaluation's checkpoint is written in the background, and tests count on it.
        saved = f"checkpoint-{step // 10 * 10 + 1:08}-*.json"
        while not glob.glob(f"{Path(marker).parent}/**/{saved}", recursive=True):
            time.sleep(0.05)
        Path(marker).write_text(str(os.getpid()))
        bias = nlp.get_pipe("ner").model.get_ref("upper").get_param("b")
        if kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif kind == "stop":
            os.kill(os.getpid(), signal.SIGSTOP)
        elif kind == "hang":
            hang_in_custom_code()
        elif kind in ("wait", "wait, then hang in a save"):
            while Path(marker).read_text() != "go on":
                time.sleep(0.05)
            if kind != "wait":
                numpy.savez = partial(hang_in_a_save, Path(marker))
        elif kind == "nan":
            bias[:] = numpy.nan
        elif kind == "drift":
            bias += 0.5
        elif kind == "raise":
            raise ValueError("a bug in the callback")

    return before_update


def hang_in_a_save(marker, stream, **arrays):
    stream.write(b"PK half a checkpoint")
    stream.flush()
    marker.write_text("saving")
    time.sleep(600)


def hang_in_custom_code():
    time.sleep(600)


@spacy.registry.callbacks("pause")
def pause(seconds: float):
    return lambda nlp, info: time.sleep(seconds)


@Language.factory("slow", default_config={"seconds": 0.0, "hold": ""})
def slow(nlp, name, seconds: float, hold: str):
    """Pauses on each document. While the file `hold` exists, it writes its process id and waits."""

    def pause(doc):
        time.sleep(seconds)
        while hold and Path(hold).exists():
            Path(hold + ".pid").write_text(str(os.getpid()))
            time.sleep(0.05)
        return doc

    return pause


class MeanTagger(Tagger):
    def get_loss(self, examples, scores):
        loss, gradients = super().get_loss(examples, scores)
        return loss, [gradient / len(examples) for gradient in gradients]


class SumTagger(Tagger):
    pass


@Language.factory("custom_tagger", default_config={"mean": False})
def custom_tagger(nlp, name, model, mean: bool):
    return (MeanTagger if mean else SumTagger)(nlp.vocab, model, name)


class CountingTagger(Tagger):
    """Counts its training documents in a file and in its model, and ignores `exclude`."""

    docs = 0

    def update(self, examples, **options):
        self.docs += len(examples)
        self.model.attrs["docs"] += len(examples)
        return super().update(examples, **options)

    def to_disk(self, path, exclude=()):
        super().to_disk(path)
        (path / "docs").write_text(str(self.docs))

    def from_disk(self, path, exclude=()):
        self.docs = int((path / "docs").read_text())
        return super().from_disk(path)


@Language.factory("counting_tagger")
def counting_tagger(nlp, name, model):
    model.attrs["docs"] = 0
    return CountingTagger(nlp.vocab, model, name)


@spacy.registry.tokenizers("fragile")
def fragile(log: str = ""):
    """Splits at spaces. Dies on the word POISON, and notes each text that it is given."""

    def create(nlp):
        split = Tokenizer(nlp.vocab)

        def tokenize(text):
            if "POISON" in text:
                os.kill(os.getpid(), signal.SIGKILL)
            if log:
                with open(log, "a") as file:
                    file.write(text + "\n")
                while "WAIT" in text and not Path(log + ".go").exists():
                    time.sleep(0.05)
            return split(text)

        return tokenize

    return create
