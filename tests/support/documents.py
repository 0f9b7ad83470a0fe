"""Generated documents whose annotation follows from their words, so that it can be learnt."""

import random

import spacy
from spacy.tokens import Doc, DocBin, Span

PEOPLE = [["Ada"], ["Ben", "Holt"], ["Cleo"], ["Dag", "van", "Rijn"], ["Eir"]]
PLACES = [["Oslo"], ["Port", "Ellen"], ["Riga"], ["Cleo"]]
VERBS = {"sails": "sail", "rowed": "row", "drifts": "drift", "steered": "steer"}


def name(words, last, root, role, label):
    arcs = [(last, "flat")] * (len(words) - 1) + [(root, role)]
    return [
        (word, "PROPN", "", word, *arc, f"{'I' if i else 'B'}-{label}")
        for i, (word, arc) in enumerate(zip(words, arcs, strict=True))
    ]


def sentence(draw, offset):
    person, place = draw.choice(PEOPLE), draw.choice(PLACES)
    verb = draw.choice(list(VERBS))
    root = offset + len(person)
    last = root + 1 + len(place)
    tense = "Tense=Pres" if verb.endswith("s") else "Tense=Past"
    tokens = name(person, root - 1, root, "nsubj", "PER")
    tokens.append((verb, "VERB", tense, VERBS[verb], root, "ROOT", "O"))
    tokens.append((draw.choice(["to", "past"]), "ADP", "", "to", last, "case", "O"))
    tokens += name(place, last, root, "obl", "LOC")
    return [*tokens, (".", "PUNCT", "", ".", root, "punct", "O")]


def make(count, seed, vocab=None):
    draw, vocab = random.Random(seed), vocab or spacy.blank("en").vocab
    docs = []
    for _ in range(count):
        tokens = []
        for _ in range(draw.choice([1, 1, 2, 4])):
            tokens += sentence(draw, len(tokens))
        words, pos, morphs, lemmas, heads, deps, ents = map(list, zip(*tokens, strict=True))
        spaces = [after != "." for after in words[1:]] + [False]
        tags = [tag[:3] for tag in pos]
        doc = Doc(
            vocab,
            words,
            spaces,
            tags=tags,
            pos=pos,
            morphs=morphs,
            lemmas=lemmas,
            heads=heads,
            deps=deps,
            ents=ents,
        )
        doc.ents = [Span(doc, e.start, e.end, e.label_, kb_id=f"Q{e.label_}") for e in doc.ents]
        doc.spans["sc"] = list(doc.ents)
        past = "Tense=Past" in morphs
        doc.cats = {"past": float(past), "present": float(not past)}
        docs.append(doc)
    return docs


def bare(doc):
    return Doc(doc.vocab, [t.text for t in doc], [bool(t.whitespace_) for t in doc])


def save(docs, file):
    DocBin(docs=docs, store_user_data=True).to_disk(file)
    return file


def load(file):
    return list(DocBin(store_user_data=True).from_disk(file).get_docs(spacy.blank("en").vocab))


def unseen_file(folder):
    """A test set for a gate, which then holds nothing out of dev."""
    draw, file = random.Random(0), folder / "unseen.jsonl"
    texts = (f"Ada sails {draw.getrandbits(80):x}" for _ in range(10))
    file.write_text("".join(f'{{"text": "{text}", "spans": [[0, 3, "PER"]]}}\n' for text in texts))
    return file
