"""The packages that spaCy's own tokenizers and lemmatizers import, and spaCy does not install."""

from collections.abc import Mapping
from typing import Any

_OF_TOKENIZERS = {
    "spacy.ja.JapaneseTokenizer": ["sudachipy", "sudachidict_core"],
    "spacy.ko.KoreanTokenizer": ["natto-py"],
    "spacy.th.ThaiTokenizer": ["pythainlp"],
}
_OF_SEGMENTERS = {"jieba": ["jieba"], "pkuseg": ["spacy-pkuseg"]}


def tokenizer_packages(block: Mapping[str, Any]) -> list[str]:
    """Return the packages that the tokenizer of an `[nlp.tokenizer]` block needs."""
    name = block.get("@tokenizers", "")
    if name == "spacy.zh.ChineseTokenizer":
        return _OF_SEGMENTERS.get(block.get("segmenter", ""), [])
    if name == "spacy.vi.VietnameseTokenizer":
        return ["pyvi"] if block.get("use_pyvi", True) else []
    return _OF_TOKENIZERS.get(name, [])


def language_packages(config: Mapping[str, Any]) -> list[str]:
    """Return the packages that an interpolated config's tokenizer and lemmatizers need."""
    packages = list(tokenizer_packages(config["nlp"]["tokenizer"]))
    for block in config["components"].values():
        mode = str(block.get("mode")).removesuffix("_lookup")
        if block.get("factory") == "lemmatizer" and mode in ("pymorphy2", "pymorphy3"):
            packages.append(mode)
            if config["nlp"]["lang"] == "uk":
                packages.append(f"{mode}-dicts-uk")
    return packages
