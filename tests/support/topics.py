"""Texts that are unlike each other, with labels that follow from a few of their words."""

import random
from string import ascii_lowercase

from support.corpora import jsonl

LABELS = "ABCD"
_draw = random.Random(0)
_WORDS = ["".join(_draw.choices(ascii_lowercase, k=5)) for _ in range(300)]
FILLERS = _WORDS[:200]
CUES = {label: _WORDS[200 + 12 * at :][:12] for at, label in enumerate(LABELS)}


def records(task, count, seed):
    """`task` is "ents", "spans", "class" or "labels"."""
    draw, made = random.Random(seed), []
    for _ in range(count):
        labels = draw.sample(LABELS, 1 if task == "class" else draw.choice([1, 2]))
        words = [(word, None) for word in draw.sample(FILLERS, 6)]
        for label in labels:
            words.insert(draw.randrange(len(words)), (draw.choice(CUES[label]), label))
        record = {"text": " ".join(word for word, _ in words)}
        if task in ("class", "labels"):
            record["label"] = labels
        else:
            record["spans"] = [
                [6 * at, 6 * at + 5, one] for at, (_, one) in enumerate(words) if one
            ]
        made.append(record)
    return made


def relabelled(given, names):
    """A label whose new name is None is dropped, and a record with it if it has no other."""
    changed = []
    for record in given:
        if "spans" in record:
            spans = [[*span[:2], names.get(span[2], span[2])] for span in record["spans"]]
            changed.append({**record, "spans": [span for span in spans if span[2]]})
        elif labels := list(filter(None, (names.get(one, one) for one in record["label"]))):
            changed.append({**record, "label": labels})
    return changed


def joined(given):
    """One record of all these. It has the classes of the first."""
    whole = {**given[0], "text": " ".join(record["text"] for record in given)}
    if "spans" in whole:
        whole["spans"], shift = [], 0
        for record in given:
            whole["spans"] += [[a + shift, b + shift, label] for a, b, label in record["spans"]]
            shift += len(record["text"]) + 1
    return whole


def save(given, file):
    file.write_text(jsonl(*given))
    return file
