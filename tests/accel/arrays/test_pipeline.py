"""Training and scoring on arrays, beside spaCy's own, on awkward documents."""

import random

import numpy
import pytest
import spacy
from spacy.tokens import Doc
from spacy.training import Corpus, Example

import oarlock
from oarlock.accel import Target, TrainingParts
from oarlock.accel.arrays.pipeline import ARRAYS
from oarlock.accel.cpu.accelerators import ACCELERATORS
from oarlock.accel.shared import parser, recognizer, transitions
from oarlock.model.device import Cpu
from oarlock.patches import internals
from oarlock.runtime.child import Child
from oarlock.train.rank import arrays
from support import configs, documents, messy
from support.marks import slow
from support.parsers import random_docs, random_parser
from support.stepping_rank import without_hidden_dropout
from support.steps import assert_equals_spacy, config_for, take_steps
from support.training import outcome, state, unsupervised


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, vocab = tmp_path_factory.mktemp("messy"), spacy.blank("en").vocab
    for seed, name in enumerate(["train", "dev"]):
        with unsupervised():
            file = documents.save(messy.make(200, seed, vocab), folder / f"{name}.spacy")
            oarlock.preprocess(file, folder / name)
    return folder


@pytest.mark.parametrize("seed", [*range(8), *map(slow, range(8, 60))])
@pytest.mark.parametrize("factory", ["ner", "parser"])
def test_a_kernel_gives_the_gradient_and_loss_of_spacys_oracle(factory, seed):
    module, annotate = (recognizer, annotated) if factory == "ner" else (parser, parsed)
    found = []
    for in_kernel in (False, True):
        pipe = random_parser(factory, seed, ["A", "B"], use_upper=seed % 4 > 0)
        pipe.cfg["update_with_oracle_cut_size"] = [0, 4, 30][seed % 3]
        pipe.model.attrs["unseen_classes"].update({1, 4})
        parts = TrainingParts({}, {}, None, {factory: pipe}, None, False)
        if in_kernel:
            module.UPDATES.apply(Target(None, parts), factory)
        internals.set_forward(pipe.model, transitions.forward)
        without_hidden_dropout(pipe)
        draw = random.Random(seed)
        examples = [annotate(doc, draw) for doc in random_docs(pipe.vocab, seed) if len(doc)]
        if in_kernel:
            assert all(parts.learners[factory].gold_of(one) is not None for one in examples)
        random.seed(seed)
        update, losses = parts.updates.get(factory, pipe.update), {}
        update(examples, drop=0.0, sgd=None, losses=losses)
        gradients = [node.get_grad(name) for node in pipe.model.walk() for name in node.param_names]
        found.append((losses[factory], pipe.model.attrs["unseen_classes"], gradients))
    assert found[1][:2] == (pytest.approx(found[0][0], rel=1e-5), found[0][1])
    for ours, theirs in zip(found[1][2], found[0][2], strict=True):
        assert numpy.linalg.norm(ours - theirs) <= 1e-5 * numpy.linalg.norm(theirs)


def parsed(doc, draw):
    """Any trees, with labels that the parser lacks, with gaps, or on other tokens."""
    words = [token.text if token.is_alpha else "w" for token in doc]
    kind = draw.choice(["whole", "whole", "given starts", "gaps", "other tokens"])
    heads, starts = [], []
    while len(heads) < len(words):
        order = list(range(len(heads), min(len(heads) + draw.randint(1, 12), len(words))))
        starts += [True] + [False] * (len(order) - 1)
        draw.shuffle(order)
        head_of = {token: draw.choice(order[:at] or [token]) for at, token in enumerate(order)}
        heads += [head_of[token] for token in sorted(order)]
    deps = ["ROOT" if head == at else draw.choice("AABC") for at, head in enumerate(heads)]
    if kind == "gaps":
        for at in range(len(words) // 3, len(words) // 2):
            heads[at] = deps[at] = None
    gold = Doc(doc.vocab, words, heads=heads, deps=deps)
    if kind == "other tokens":
        words = "".join(word + draw.choice(["", *" " * 9]) for word in words).split()
    given = [draw.choice([start, None]) for start in starts] if kind == "given starts" else None
    return Example(Doc(doc.vocab, words, sent_starts=given), gold)


def annotated(doc, draw):
    """Entities keep within sentences and start with a word. Long runs of tokens have no tag."""
    tags, is_known = [], True
    for token in doc:
        is_known ^= draw.random() < 0.08
        choices = ["O", "O"] + ["B-A", "B-B"] * (not token.is_space)
        if tags and tags[-1] not in (None, "O") and not token.is_sent_start:
            choices += [f"I-{tags[-1][2:]}"] * 3
        tags.append(draw.choice(choices) if is_known else None)
    return Example(doc, Doc(doc.vocab, [token.text for token in doc], ents=tags))


def test_a_rank_on_arrays_makes_spacys_update(folder):
    config = config_for(["tagger", "ner"], folder, "train", **{"nlp.lang": "en"})
    with Child("support.stepping_rank") as rank:
        (history,) = take_steps([rank], config, folder / "train")
    assert ARRAYS.name in history[0]["accelerated"]
    assert_equals_spacy(history, config)


@pytest.mark.parametrize(
    ("pipeline", "section"), [(["ner"], {}), (["ner"], {"sentences": 3}), (["tagger", "ner"], {})]
)
def test_arrays_and_docs_train_to_the_same_bytes_and_dev_scores(
    in_process, folder, tmp_path, monkeypatch, capsys, pipeline, section
):
    monkeypatch.setattr(arrays, "KEPT_TOKENS", 500)
    paths = {f"paths.{role}": str(folder / role) for role in ("train", "dev")}
    config = configs.tiny(pipeline, paths, {"nlp.lang": "en", "training.max_steps": 70})
    config["oarlock"] = section
    found = []
    others = [one for one in ACCELERATORS if one is not ARRAYS]
    for name, used in (("arrays", ACCELERATORS), ("docs", others)):
        monkeypatch.setattr(Cpu, "accelerators", lambda _, used=used: used)
        oarlock.train(config, tmp_path / name, ranks=2)
        assert (ARRAYS.name in capsys.readouterr().err) == (name == "arrays")
        meta = spacy.util.load_meta(tmp_path / name / "model-last/meta.json")
        scores = [one["score"] for one in state(tmp_path / name)["evaluations"]]
        found.append((outcome(tmp_path / name), scores, meta["oarlock"]["calibration"]))
    assert found[0] == found[1] and max(found[0][1]) > 0


@pytest.mark.parametrize("seed", range(3))
def test_evaluate_gives_spacys_scores_and_the_intervals_of_docs(
    in_process, folder, tmp_path, capsys, seed
):
    spacy.util.fix_random_seed(seed)
    nlp = spacy.util.load_model_from_config(configs.tiny(["ner"], {"nlp.lang": "en"}))
    for label in "ABC":
        nlp.get_pipe("ner").add_label(label)
    nlp.initialize()
    model = nlp.get_pipe("ner").model
    model.attrs["unseen_classes"].clear()
    weights = model.get_ref("upper").get_param("W")
    weights[...] = numpy.random.normal(size=weights.shape)
    weights -= weights.mean(axis=1, keepdims=True)
    nlp.to_disk(tmp_path / "model")
    fast = oarlock.evaluate(tmp_path / "model", folder / "dev")
    said = capsys.readouterr().err
    plain = oarlock.evaluate(tmp_path / "model", folder / "dev", no_accel=True)
    expected = nlp.evaluate(list(Corpus(folder / "dev.spacy")(nlp)))
    assert ARRAYS.name in said and 0 < expected["ents_f"] < 1 and expected["token_acc"] < 1
    assert {**fast.scores, "speed": 0} == {**expected, "speed": 0}
    assert (fast.counts, fast.intervals) == (plain.counts, plain.intervals)
    (ceiling,) = [line for line in said.splitlines() if "can produce only" in line]
    assert ceiling in capsys.readouterr().err
