"""Random documents whose gold tokens, white space and annotation are as awkward as real ones."""

import random

from spacy.tokens import Doc

RUNS = [
    *["Ada", "sails", "to", "Oslo", "the", "and", "Riga", "of"] * 4,
    *(
        "don't",
        "Can't",
        "(Oslo)",
        "e.g.",
        "well-known",
        "5km",
        "Dr.",
        "$3.50",
        "Øre,",
        "İz",
        "gonna",
    ),
    *("EE.", "UU.", "...", "https://a.org/b", "日本語", "'s", "a.m.", "x", "DET"),
]
ODD_RUNS = [":)", "x:)", "(:)", "No.1:(", "a\u00a0b"]
SPACES = ["\n", " ", "\n\n", "\t"]


def make(count, seed, vocab, longest=14):
    draw = random.Random(seed)
    return [_document(draw, vocab, longest) for _ in range(count)]


def _document(draw, vocab, longest):
    words, spaces = [], []
    is_odd = draw.random() < 0.2
    for _ in range(draw.randint(1, longest)):
        run = draw.choice(RUNS + (ODD_RUNS if is_odd else []))
        cut = draw.randrange(len(run)) if draw.random() < 0.25 else 0
        words += filter(None, [run[:cut], run[cut:]])
        spaces += [False] * (len(words) - len(spaces) - 1) + [draw.random() < 0.93]
        if is_odd and draw.random() < 0.15:
            words.append(draw.choice(SPACES[:: 1 if spaces[-1] else 2]))
            spaces.append(False)
    missing = draw.choice([0] * 6 + [0.3, 1])
    ents, before = [], "O"
    for word in words:
        choices = ["O"] if word.isspace() else ["O", "O", "O", "B-A", "B-B"]
        choices += [f"I-{before[2:]}"] * 2 if before not in ("O", "") and not word.isspace() else []
        ents.append(before := "" if draw.random() < missing else draw.choice(choices))
    tags = ["" if draw.random() < missing else draw.choice("NNV") for _ in words]
    known = None if not is_odd and draw.random() < 0.2 else spaces
    return Doc(vocab, words, known, ents=[tag or None for tag in ents], tags=tags)
