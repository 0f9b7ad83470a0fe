"""Writes the example corpus: invented harbour log entries, labelled by their templates.

It is hard on purpose. Vessels are named after people and ports, the dev and test sets use names
that training never shows, some entries are typed in lower case, and some templates fit any label.
"""

import random
from pathlib import Path

ONSETS = "b br d f g h k kr l m n p r s sk st t tr v".split()  # noqa: SIM905
RHYMES = "al an ar el en er ik in is ol on or um und".split()  # noqa: SIM905
CARGO = "timber salt herring grain coal slate wool rope barley ice".split()  # noqa: SIM905
TEMPLATES = [
    "{VESSEL} arrived from {PORT} with {cargo} .",
    "{VESSEL} sailed for {PORT} at {hour} , {PERSON} in command .",
    "{PERSON} reports that {VESSEL} lost an anchor off {PORT} .",
    "Pilot {PERSON} boarded {VESSEL} at {hour} .",
    "{cargo} from {PORT} was signed for by {PERSON} .",
    "Berth {number} is held for {VESSEL} until {hour} .",
    "Fog closed {PORT} and {PORT} for {number} hours .",
    "{PERSON} and {PERSON} paid dues on {number} tons of {cargo} .",
    "No word from {any} since {hour} .",
    "{any} is waiting for {cargo} .",
    "Sent a message to {any} about {any} .",
    "Wind rose at {hour} and loading of {cargo} stopped .",
]
SIZES = {"train": 700, "dev": 150, "test": 150}


def word(draw: random.Random) -> str:
    return "".join(draw.choice(ONSETS) + draw.choice(RHYMES) for _ in range(2)).capitalize()


def name(label: str, draw: random.Random) -> list[str]:
    if label == "PERSON":
        return [word(draw), word(draw) + draw.choice(["", "sen", "son"])][draw.random() < 0.3 :]
    if label == "PORT":
        return [word(draw) + draw.choice(["", "", "vik", "haven", "mouth"])]
    if draw.random() < 0.4:
        return name(draw.choice(["PERSON", "PORT"]), draw)
    return [word(draw), draw.choice(["Star", "Trader", "II", "Belle"])]


def entry(draw: random.Random) -> list[tuple[str, str]]:
    plain = {
        "{cargo}": lambda: draw.choice(CARGO),
        "{hour}": lambda: f"{draw.randrange(24):02}:{draw.randrange(0, 60, 5):02}",
        "{number}": lambda: str(draw.randint(2, 40)),
    }
    tokens = []
    for slot in draw.choice(TEMPLATES).split():
        if slot in plain or not slot.startswith("{"):
            tokens.append((plain[slot]() if slot in plain else slot, "O"))
            continue
        label = draw.choice(["VESSEL", "PORT", "PERSON"]) if slot == "{any}" else slot[1:-1]
        tokens += [
            (part, f"{'I' if i else 'B'}-{label}") for i, part in enumerate(name(label, draw))
        ]
    return [(text.lower(), tag) for text, tag in tokens] if draw.random() < 0.2 else tokens


def main() -> None:
    draw, seen = random.Random(1), set()
    for split, size in SIZES.items():
        entries: list[str] = []
        while len(entries) < size:
            lines = "".join(f"{text}\t{tag}\n" for text, tag in entry(draw))
            if lines not in seen:
                seen.add(lines)
                entries.append(lines)
        file = Path(__file__).with_name(f"{split}.conll")
        file.write_text("\n".join(entries), encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
