"""spaCy on the whole batch in one process, with the parser's corrections written independently."""

import numpy
from spacy.pipeline.transition_parser import Parser
from spacy.tokens import Doc
from spacy.training import Corpus
from spacy.training.initialize import init_nlp
from spacy.training.loop import subdivide_batch

from oarlock.model.config import training_settings
from oarlock.model.device import Cpu
from oarlock.patches.tensors import named_tensors, trained_pipes
from oarlock.train.rank.data import seed_python
from support import moves
from support.stepping_rank import without_hidden_dropout


def true_gradient_for_missing_features(lower):
    forward = lower._func

    def corrected(model, tokens, is_train):
        features, backprop = forward(model, tokens, is_train)

        def backward(gradient_and_ids):
            gradient, ids = gradient_and_ids
            result = backprop(gradient_and_ids)
            missing = (ids < 0).astype("float32")
            model.inc_grad("W", -numpy.einsum("bf,bop,i->fopi", missing, gradient, tokens[-1]))
            return result

        return features, backward

    lower._func = corrected


def unseen_below_each_row(parser):
    forward = parser.model._func

    def corrected(model, docs, is_train):
        unseen = sorted(model.attrs["unseen_classes"])
        step_model, finish = forward(model, docs, is_train)
        step = step_model._func

        def scored(inner, states, is_train):
            scores, backprop = step(inner, states, is_train)
            for row in scores:
                row[unseen] = numpy.delete(row, unseen).min() - 1
            return scores, backprop

        step_model._func = scored
        return step_model, finish

    parser.model._func = corrected


TRIES = 100


class Oracle:
    def __init__(self, config):
        Cpu().activate("numpy")
        self.nlp = init_nlp(config.copy())
        self.settings = training_settings(self.nlp)
        self.examples = list(Corpus(config["paths"]["train"])(self.nlp))
        for number, example in enumerate(self.examples):
            example.x.user_data[moves.NUMBER] = number
        self.ranks_scores = {}
        self.pipes = trained_pipes(self.nlp, self.settings["frozen_components"])
        self.parsers = [pipe for pipe in self.pipes.values() if isinstance(pipe, Parser)]
        for parser in self.parsers:
            # spaCy's own method decides which are added, and is shown one at a time for the order.
            for label in sorted({ent.label_ for eg in self.examples for ent in eg.y.ents}):
                parser._ensure_labels_are_added([Doc(self.nlp.vocab, ["x"], ents=[f"B-{label}"])])
            true_gradient_for_missing_features(parser.model.get_ref("lower"))
            unseen_below_each_row(parser)
            without_hidden_dropout(parser)
            moves.follow(parser, self.ranks_scores)
        self.tensors = named_tensors(self.pipes)

    def gradients(self, weights, batch, ranks_scores, step):
        """At the weights, then within their last bits, because rounding decides a tied maximum."""
        self.ranks_scores.clear()
        self.ranks_scores.update(ranks_scores)
        noise = numpy.random.default_rng(step)
        unseen = [set(parser.model.attrs["unseen_classes"]) for parser in self.parsers]
        for size in [0] + [2e-7] * TRIES:
            for name, tensor in self.tensors.items():
                tensor.weights[...] = weights[name] * noise.normal(1, size, weights[name].shape)
            found = self._gradient(batch, step)
            for name, tensor in self.tensors.items():
                tensor.weights[...] = weights[name]
            yield found
            for name in found:
                self.tensors[name].gradient()[...] = 0
            for parser, classes in zip(self.parsers, unseen, strict=True):
                parser.model.attrs["unseen_classes"].update(classes)

    def _gradient(self, batch, step):
        examples = [self.examples[index] for index in batch]
        pieces = subdivide_batch(examples, self.settings["accumulate_gradient"])
        for number, piece in enumerate(pieces):
            if self.parsers:  # The same cut size as the ranks draw.
                seed_python(self.parsers[0].name, 0, step, number)
            self.nlp.update(
                piece,
                drop=0.0,
                sgd=False,
                exclude=self.settings["frozen_components"],
                annotates=self.settings["annotating_components"],
            )
        return {n: t.gradient().copy() for n, t in self.tensors.items() if t.gradient() is not None}

    def weights_after(self, gradient):
        for name, values in gradient.items():
            self.tensors[name].bind_gradient(values.copy())
        for pipe in self.pipes.values():
            pipe.finish_update(self.settings["optimizer"])
        self.settings["optimizer"].step_schedules()
        return {name: tensor.weights.copy() for name, tensor in self.tensors.items()}
