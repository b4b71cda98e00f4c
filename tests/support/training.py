"""A target that follows a rule, and a clock that makes a training the same on every machine."""

import contextlib
import itertools
from unittest import mock

import torch

from edgespec.training import data_set, run, speed, writer
from edgespec_export.training import loop
from edgespec_export.training.optimiser import Optimiser
from tests.support import checkpoints

LAYERS = 8


def ruled_model():
    """Each token has one successor. The layers only disturb the stream a little."""
    model = checkpoints.random_model(num_hidden_layers=LAYERS, intermediate_size=160)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight *= 0.002
            layer.mlp.down_proj.weight *= 0.002
        model.model.norm.weight.fill_(1)
        embedding = model.model.embed_tokens.weight
        model.lm_head.weight.copy_(2 * embedding[torch.randperm(len(embedding))])
        model.lm_head.weight[model.config.eos_token_id] = 0
    return model


@contextlib.contextmanager
def ticking():
    """A second passes with each attempt to write, and with each step of training."""
    now = 0

    def ticked(function):
        def call(*arguments):
            nonlocal now
            now += 1
            return function(*arguments)

        return call

    with contextlib.ExitStack() as stack:
        for module in (writer, data_set, loop, run):
            stack.enter_context(mock.patch.object(module, "monotonic", side_effect=lambda: now))
        stack.enter_context(mock.patch.object(speed, "monotonic", itertools.count().__next__))
        for owner, name in (writer.Writer, "_written"), (Optimiser, "step"):
            stack.enter_context(mock.patch.object(owner, name, ticked(getattr(owner, name))))
        yield
