import json

import pytest
import spacy
from spacy.scorer import PRFScore, Scorer
from spacy.training import Corpus, Example

import oarlock
from oarlock.evaluate.counts import Tally
from oarlock.evaluate.scoring import Scoring
from support import commands, configs, documents
from support.corpora import Read
from support.marks import slow
from support.training import unsupervised

PIPELINE = [
    "tagger",
    "morphologizer",
    "trainable_lemmatizer",
    "senter",
    "parser",
    "ner",
    "spancat",
    "textcat",
]
CUSTOM = """
import spacy

@spacy.registry.scorers("most_entities")
def make():
    return lambda examples, **_: {"most_entities": max(len(eg.x.ents) for eg in examples)}
"""


@pytest.fixture(scope="module")
def model(corpora, tmp_path_factory):
    """Trained so briefly that it makes mistakes of every kind."""
    folder = tmp_path_factory.mktemp("model")
    configs.tiny(PIPELINE, corpora, {"training.max_steps": 6}).to_disk(folder / "config.cfg")
    with unsupervised():
        return oarlock.train(folder / "config.cfg", folder, ranks=1).model_last


def awkward(count):
    """Partly annotated, and partly tokenized otherwise than the model would."""
    docs = documents.make(count, seed=6)
    for doc in docs[1::5]:
        with doc.retokenize() as retokenizer:
            retokenizer.merge(doc[-2:])
    for doc in docs[2::5]:
        doc.set_ents([], missing=[doc[:2]], default="unmodified")
        doc[0].tag_ = doc[1].dep_ = ""
    docs[3::5] = map(documents.bare, docs[3::5])
    return docs


def spacys_scores(nlp, file):
    scores = nlp.evaluate(list(Corpus(file)(nlp)))
    return {key: value for key, value in scores.items() if key != "speed"}


@pytest.mark.parametrize("shards", [1, 2, 7])
@pytest.mark.parametrize("data", ["whole", "awkward", "bare"])
def test_tallies_add_up_to_spacys_scores_on_the_same_predictions(model, data, shards):
    nlp = spacy.load(model)
    docs = awkward(40) if data == "awkward" else documents.make(40, seed=6)
    docs = [documents.bare(doc) if data == "bare" else doc for doc in docs]
    docs = [spacy.tokens.Doc(nlp.vocab).from_bytes(doc.to_bytes()) for doc in docs]
    examples = [Example(nlp(doc.text), doc) for doc in docs]
    scoring, total = Scoring(nlp, fully_parsed=data != "awkward"), Tally()
    for shard in range(shards):
        tally = scoring.tally(examples[shard::shards], range(shard, 40, shards), 1.0)
        total.add(Tally.from_bytes(tally.to_bytes()))
    scores = scoring.scores(total)
    del scores["speed"]
    assert scores == Scorer(nlp).score(examples)
    assert data == "bare" or 0 < scores["dep_las"] < 1


@pytest.mark.parametrize("workers", [slow(1), slow(2), 3])
def test_evaluate_gives_spacys_scores_on_any_number_of_workers(model, client, tmp_path, workers):
    file = documents.save(awkward(900), tmp_path / "test.spacy")
    result = oarlock.evaluate(model, file, tmp_path / "m.json", client=client, workers=workers)
    extra = {"intervals": result.intervals, "counts": result.counts}
    assert json.loads((tmp_path / "m.json").read_text()) == {**result.scores, **extra}
    for key in (
        "ents_f",
        "tag_acc",
        "dep_las",
        "lemma_acc",
        "spans_sc_f",
        "cats_score",
        "cats_macro_auc",
    ):
        assert result.intervals[key][0] <= result.scores[key] <= result.intervals[key][1], key
    for table in ("ents_per_type", "cats_f_per_type"):
        for label, counts in result.counts[table].items():
            assert PRFScore(**counts).to_dict() == result.scores[table][label]
    assert result.scores.pop("speed") > 0
    expected = spacys_scores(spacy.load(model), file)
    # AUC ranks raw scores, whose last bit depends on the batch.
    for key in ("cats_macro_auc", "cats_auc_per_type"):
        assert result.scores.pop(key) == pytest.approx(expected.pop(key), abs=1e-3)
    assert result.scores == expected
    assert {path.name for path in tmp_path.iterdir()} == {"test.spacy", "m.json", ".m.json.oarlock"}


def test_the_command_agrees_with_spacy_benchmark_and_runs_custom_scorers(
    model, annotated, tmp_path
):
    nlp = spacy.load(model)
    nlp.to_disk(tmp_path / "model")
    config = spacy.util.load_config(tmp_path / "model/config.cfg")
    config["components"]["senter"]["scorer"] = {"@scorers": "most_entities"}
    config.to_disk(tmp_path / "model/config.cfg")
    (tmp_path / "code.py").write_text(CUSTOM)
    arguments = [tmp_path / "model", annotated["paths.dev"], "--code", tmp_path / "code.py"]
    ours = json.loads(commands.oarlock("evaluate", *arguments, "--json").stdout)["scores"]
    commands.spacy("benchmark", "accuracy", *arguments, "-o", tmp_path / "theirs.json")
    theirs = json.loads((tmp_path / "theirs.json").read_text())
    numbers = {k: v for k, v in theirs.items() if isinstance(v, float) and k != "speed"}
    assert len(numbers) > 10 and {k: ours[k] for k in numbers} == pytest.approx(numbers, abs=0.001)
    texts = [doc.text for doc in documents.load(annotated["paths.dev"])]
    assert ours["most_entities"] == max(len(doc.ents) for doc in nlp.pipe(texts))
    assert "give --code" in commands.oarlock("evaluate", *arguments[:2], code=2).stderr


def test_annotate_keeps_ids_and_columns_and_gives_the_models_predictions(model, client, tmp_path):
    texts = [doc.text for doc in documents.make(1200, seed=8)]
    rows = "".join(f'00{number},"{text}",old\n' for number, text in enumerate(texts))
    (tmp_path / "texts.csv").write_text("id,text,label\n" + rows)
    made = Read(oarlock.annotate(model, tmp_path / "texts.csv", tmp_path / "out", client=client))
    assert made.column("id") == [f"00{number}" for number in range(1200)]
    assert set(made.column("meta")) == {'{"label":"old"}'}
    docs = list(spacy.load(model).pipe(texts))
    assert made.ents == [[(ent.text, ent.label_) for ent in doc.ents] for doc in docs]
    assert made.column("heads") == [[token.head.i for token in doc] for doc in docs]
    assert made.cats == [pytest.approx(doc.cats, abs=1e-5) for doc in docs]
