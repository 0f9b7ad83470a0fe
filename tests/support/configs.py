"""spaCy's generated configs, shrunk so that a training takes a second."""

from functools import cache
from string import ascii_letters

from spacy.cli.init_config import init_config
from spacy.util import set_dot_to_object

LISTENER = {"@architectures": "spacy.Tok2VecListener.v1", "width": 16, "upstream": "*"}


@cache
def _generated(*pipeline):
    # The special cases of English would be a third of the time of such a training.
    return init_config(lang="xx", pipeline=list(pipeline))


def tiny(pipeline, *changes):
    config = _generated(*pipeline).copy()
    components = config["components"]
    if "tok2vec" in components:
        components["tok2vec"]["model"]["encode"].update(width=16, depth=1)
        embed = components["tok2vec"]["model"]["embed"]
        embed["rows"] = [100] * len(embed["rows"])
    for component in components.values():
        for size in {"hidden_width", "length"} & set(component.get("model", ())):
            component["model"][size] = 16 if size == "hidden_width" else 512
    config["training"].update(max_steps=40, eval_frequency=10, patience=0)
    config["training"]["optimizer"]["learn_rate"] = 0.01
    config["training"]["batcher"]["size"].update(start=60, stop=60)
    for change in changes:
        for name, value in change.items():
            set_dot_to_object(config, name, value)
    return config


def transformer(name, *more):
    transformer = {
        "factory": "transformer",
        "model": {
            "@architectures": "spacy-transformers.TransformerModel.v3",
            "name": name,
        },
    }
    listener = {
        "@architectures": "spacy-transformers.TransformerListener.v1",
        "pooling": {"@layers": "reduce_mean.v1"},
    }
    changes = {
        "nlp.pipeline": ["transformer", "ner"],
        "components.transformer": transformer,
        "components.ner.model.tok2vec": listener,
        "components.ner.model.use_upper": False,
        "training.optimizer.learn_rate": 1e-4,
        "training.eval_frequency": 20,
        "corpora.dev.limit": 10,
    }
    config = tiny(["ner"], changes, *more)
    del config["components"]["tok2vec"]
    return config


def save_tiny_encoder(folder):
    """A BERT with random weights and no dropout, whose wordpieces are mostly letters."""
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    pieces = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "to",
        "past",
        "Oslo",
        "Ada",
        "##ed",
        ".",
    ]
    pieces += [start + letter for start in ("", "##") for letter in ascii_letters]
    vocab = {piece: number for number, piece in enumerate(pieces)}
    BertTokenizer(vocab, do_lower_case=False, model_max_length=512).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    quiet = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    torch.manual_seed(0)
    config = BertConfig(vocab_size=len(vocab), num_attention_heads=2, **sizes, **quiet)
    BertModel(config).save_pretrained(folder)
    return str(folder)
