"""Encoders that spacy-transformers cannot run as they are published."""

import pytest
import spacy
import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

import oarlock
from oarlock import InputError
from support import configs, documents
from support.corpora import jsonl
from support.training import weights

pytestmark = pytest.mark.usefixtures("in_process")
UNSTATED = int(1e30)
LONG = "Ada sails to " + " ".join(["Llanfairpwllgwyngyll"] * 5)
"""One window of tokens, with more wordpieces than the encoders here have positions."""


def publish(folder, encoder, kind="bert", dtypes=(), longest=UNSTATED, **settings):
    tokenizer = AutoTokenizer.from_pretrained(encoder, model_max_length=longest)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes.update(vocab_size=len(tokenizer), num_attention_heads=2, max_position_embeddings=40)
    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model(kind, **sizes, **settings))
    for dtype in dtypes:
        model.to(dtype)
    model.save_pretrained(folder)
    return str(folder)


def train(name, output, paths, changes=(), **options):
    file = output.with_suffix(".cfg")
    configs.transformer(name, paths, {"training.max_steps": 2}, dict(changes)).to_disk(file)
    return oarlock.train(file, output, ranks=1, **options).model_last


@pytest.fixture
def long_texts(tmp_path):
    file = tmp_path / "long.jsonl"
    file.write_text(jsonl(*({"text": f"{LONG} {n}", "spans": [[0, 3, "PER"]]} for n in range(12))))
    return {"paths.train": str(file), "paths.dev": str(file)}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_trains_as_its_float32_copy_does(encoder, corpora, tmp_path, dtype):
    half = publish(tmp_path / "half", encoder, dtypes=[dtype], longest=40)
    full = publish(tmp_path / "full", encoder, dtypes=[dtype, torch.float32], longest=40)
    models = [train(name, tmp_path / f"out{n}", corpora) for n, name in enumerate((half, full))]
    assert weights(models[0])["ner"] == weights(models[1])["ner"]
    found, expected = (spacy.load(model)("Ada sails")._.trf_data.tensors[0] for model in models)
    assert found.dtype == "float32"
    assert (found == expected).all()


def test_a_frozen_encoder_is_mended_too(encoder, tmp_path):
    name = publish(tmp_path / "encoder", encoder, dtypes=[torch.bfloat16])
    records = [{"text": f"{word} {n} {LONG}", "label": word} for word in "ab" for n in range(20)]
    (tmp_path / "a.jsonl").write_text(jsonl(*records))
    result = oarlock.run(train=tmp_path / "a.jsonl", output=tmp_path / "out", encoder=name)
    assert result.last_step == 0
    assert spacy.load(result.model_best)(LONG).cats.keys() == {"a", "b"}


def test_a_config_that_asks_for_half_precision_is_refused(encoder, corpora, tmp_path):
    asked = {"components.transformer.model.transformer_config": {"dtype": "bfloat16"}}
    with pytest.raises(InputError, match=r"transformer_config\.dtype.*--precision bf16"):
        train(encoder, tmp_path / "out", corpora, asked)


@pytest.mark.parametrize(
    ("kind", "published", "options", "expected"),
    [
        ("bert", {}, {}, 40),
        ("bert", {}, {"no_accel": True}, 40),
        ("bert", {"longest": 512}, {}, 40),
        ("bert", {"longest": 30}, {}, 30),
        ("roberta", {}, {}, 38),
        ("mpnet", {}, {}, 38),
        ("gpt2", {}, {}, 40),
        ("deberta-v2", {"relative_attention": True, "position_biased_input": False}, {}, UNSTATED),
    ],
)
def test_a_long_span_is_cut_to_the_encoders_positions_also_in_plain_spacy(
    encoder, long_texts, tmp_path, kind, published, options, expected
):
    name = publish(tmp_path / "encoder", encoder, kind, **published)
    nlp = spacy.load(train(name, tmp_path / "out", long_texts, **options))
    whole = len(AutoTokenizer.from_pretrained(name)(LONG).input_ids)
    assert whole > 40
    assert nlp(LONG)._.trf_data.wordpieces.input_ids.shape == (1, min(expected, whole))
    assert nlp.config["initialize"]["before_init"] is None


def test_a_saved_model_without_a_limit_is_scored_and_fine_tuned(encoder, long_texts, tmp_path):
    nlp = spacy.util.load_model_from_config(
        configs.transformer(publish(tmp_path / "encoder", encoder)), auto_fill=True
    )
    gold = documents.make(1, 0, nlp.vocab)[0][:5].as_doc()
    nlp.initialize(lambda: [spacy.training.Example(documents.bare(gold), gold)])
    nlp.to_disk(tmp_path / "base")
    file = long_texts["paths.train"]
    assert oarlock.evaluate(tmp_path / "base", file).scores["token_acc"] == 1
    result = oarlock.run(
        train=file,
        dev=documents.save(documents.make(3, 5), tmp_path / "dev.spacy"),
        base=tmp_path / "base",
        output=tmp_path / "out",
        overrides={"training.max_steps": 1},
        ranks=1,
    )
    assert spacy.load(result.model_best)(LONG)._.trf_data.wordpieces.input_ids.shape == (1, 40)
