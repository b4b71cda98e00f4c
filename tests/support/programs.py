"""A small random target for draft heads' programs."""

import numpy as np

from edgespec.bundle.graph import Taps
from edgespec.tree import STATE_ROWS
from tests.support.graphs import RandomModel

HIDDEN = 45
#: Of the embedding, between the two layers, and before the Head.
TAPS = Taps((0, 1, 2), HIDDEN, scale=1.5, spare_width=HIDDEN)


def target_model(folder, bits):
    model = RandomModel(folder, bits, 64 if bits == 4 else 32, HIDDEN)
    model.add_attention(qk_norm=True).add_mlp(50).add_attention(5, 1, 16).add_mlp(50)
    return model.finish(model.table)


def random_states():
    return np.random.default_rng(0).standard_normal((STATE_ROWS, TAPS.width), np.float32)
