"""Draft heads' programs with random weights, beside a random target."""

from pathlib import Path

import numpy as np

from edgespec.bundle.graph import Taps
from edgespec.bundle.ops import Embed, Head, Input, Norm, Tap
from edgespec.bundle.program import TARGET_STREAM, TARGET_TABLE, Program
from edgespec.bundle.tensors import Matrix, WeightFile
from edgespec.selftest.random_layers import add_shared_attention, kv_caches
from edgespec.selftest.random_model import RandomModel

# The two cancel, and no row's own mean square counts beside this epsilon.
_GAIN_OF_NO_NORM, _EPSILON_OF_NO_NORM = 2.0**15, 2.0**30


class RandomProgram(RandomModel):
    """Grows from nothing, or from the target's first layers."""

    def __init__(self, folder: Path, target: RandomModel, target_layers: int = 0) -> None:
        folder.mkdir()
        super().__init__(folder, target.bits, target.group_size, target.hidden, vocab_size=1)
        self.vocab_size, self._target, self._layers = target.vocab_size, target, target_layers
        self.weights = WeightFile(self.writer.path, lender=target.weights.path)
        self.operators = [Norm(TARGET_STREAM, "x0", self.hidden)] if target_layers else []

    def add_targets_embed(self) -> "RandomProgram":
        self.operators.append(Embed(f"x{len(self.operators)}", TARGET_TABLE))
        return self

    def add_input(self, column: int, width: int, otherwise: str | None = None) -> "RandomProgram":
        self.operators.append(Input(f"x{len(self.operators)}", width, column, otherwise))
        return self

    def add_tap(self, column: int, scale: float = 1.0) -> "RandomProgram":
        self.operators.append(Tap(self.newest, column, scale))
        return self

    def finish(self, head: Matrix | None = None, soft_cap: float = 0.0) -> "RandomProgram":
        """By default with the target's table, and as heads do it without a final norm."""
        gain = self.tensor(np.full(self.hidden, _GAIN_OF_NO_NORM, np.float32))
        table = head or TARGET_TABLE
        self.operators.append(Head(self.newest, table, gain, _EPSILON_OF_NO_NORM, soft_cap))
        return self.finish_without_head()

    def finish_without_head(self) -> "RandomProgram":
        self.graph = Program(tuple(self.operators), self._layers).graph(self._target.graph)
        return self


def like_eagle(folder: Path, target: RandomModel, taps: Taps) -> RandomProgram:
    """It reads the taps and the spare columns, which are `hidden` wide, and writes the latter."""
    program, hidden = RandomProgram(folder, target), target.hidden
    spare = taps.width - hidden
    embedded = program.add_targets_embed().newest
    own_state = program.add_input(spare, hidden, otherwise=embedded).newest
    program.add_input(0, spare).add_linear(hidden, expands=False, residual=own_state)
    program.add_norm(scale=0.5, residual=embedded).add_attention(4, 2, 16, qk_norm=False)
    return program.add_tap(spare, scale=0.75).finish()


def like_assistant(folder: Path, target: RandomModel, heads: int, window: int) -> RandomProgram:
    """As Gemma 4's: it has no keys and values, and reads those of the target's last cache."""
    program = RandomProgram(folder, target).add_targets_embed()
    # The borrowed table has no width yet.
    program.operators.append(Norm(program.newest, program.next_name, target.hidden))
    stream, caches = program.newest, kv_caches(target)
    program.add_linear(heads * caches[-1].head_dim, expands=True)
    add_shared_attention(program, caches, len(caches) - 1, window=window, past_only=True)
    program.add_linear(target.hidden, expands=False, residual=stream)
    return program.finish()


def like_kangaroo(folder: Path, target: RandomModel) -> RandomProgram:
    """The target's first layer, on the target's cache, and an adapter without attention."""
    program = RandomProgram(folder, target, target_layers=1)
    program.add_mlp(48)
    return program.finish()
