"""What one step asks of the stand-in for a GPU, under spaCy's loop and under Oarlock's."""

from itertools import islice

from cupy._array import counts
from cupy._torch import Counting
from spacy.training import Corpus
from spacy.training.initialize import init_nlp
from spacy.training.loop import train_while_improving

from oarlock.collective.connections import Connections
from oarlock.model.config import parse_config, training_settings
from oarlock.model.device import Device
from oarlock.runtime.rank import Rank
from oarlock.train.rank.loop import Trainer
from oarlock.train.rank.setup import set_up

STEPS = 3
"""The last is counted. The first ones allocate and bind."""


def counted(steps):
    for _ in islice(steps, STEPS - 1):
        pass
    counts.clear()
    with Counting():
        next(steps)
    return dict(counts)


def main(parent):
    work, device = parent.receive(), Device.current()
    device.activate()
    alone = device.collective(Connections.alone())
    replica = set_up(work, alone, (rank := Rank()).activity)
    batches = list(islice(replica.batches, STEPS))
    trainer = Trainer(work, replica, None, alone, rank, None)
    ours = counted(trainer._step(*planned) for planned in batches)

    nlp = init_nlp(parse_config(work.config), use_gpu=0)
    settings = training_settings(nlp)
    examples = list(Corpus(nlp.config["paths"]["train"])(nlp))
    loop = train_while_improving(
        nlp,
        settings["optimizer"],
        [(0, [examples[stub.index] for stub in batch]) for _, batch in batches],
        lambda: (0, {}),
        **{name: settings[name] for name in ("dropout", "accumulate_gradient", "before_update")},
        eval_frequency=100,
        patience=0,
        max_steps=0,
        exclude=[],
        annotating_components=[],
    )
    parent.send((counted(loop), ours))
