"""What is measured: real sizes, or those that the emulator gets through in seconds."""

from dataclasses import dataclass, replace

from edgespec.selftest.random_layers import DeltaShape
from edgespec.selftest.random_model import ExpertShape
from edgespec.selftest.shapes import SHAPES, Shape
from edgespec.tree import MAX_CHUNK_ROWS, MAX_TREE_ROWS


@dataclass(frozen=True)
class Sizes:
    #: The targets are for the first.
    dense: dict[str, Shape]
    sparse: dict[str, Shape]
    #: With recurrent state, windows or shared caches. They have a stage of their own.
    families: dict[str, Shape]
    #: The targets are for the last.
    contexts: tuple[int, ...]
    #: Of the steps that are timed.
    rows: tuple[int, ...]
    prompt_rows: int
    #: Of each set of timings that take turns.
    timing_s: float
    #: Of the steps whose bits must be equal.
    equal_rows: tuple[int, ...]
    replays: int
    #: Of the self-test's checks. None stands for all.
    most_checks: int | None
    read_bytes: int
    #: The graphs whose settings are tuned, and the settings. None stands for all.
    tuned: tuple[tuple[int, str], ...] | None

    @property
    def main(self) -> str:
        return next(iter(self.dense))

    @property
    def shapes(self) -> dict[str, Shape]:
        return self.dense | self.sparse | self.families

    @property
    def capacity(self) -> int:
        return self.contexts[-1] + max(self.prompt_rows, MAX_TREE_ROWS)


def _named(*names: str) -> dict[str, Shape]:
    return {name: SHAPES[name] for name in names}


REAL = Sizes(
    dense=_named("qwen3-8b", "qwen3-1.7b"),
    sparse=_named("granite-1b", "deco-1.2b"),
    families=_named("qwen3.5-0.8b", "gemma4-e2b", "qwen3.5-4b", "gemma3-1b", "lfm2-1.2b"),
    contexts=(256, 2048),
    rows=(1, 4, 8, 16, 32, 64),
    prompt_rows=MAX_CHUNK_ROWS,
    timing_s=0.5,
    equal_rows=tuple(range(1, MAX_CHUNK_ROWS + 1)),
    replays=1000,
    most_checks=None,
    read_bytes=1 << 30,
    tuned=None,
)

_SMALLEST = Shape(hidden=128, inner=128, layers=1, heads=2, kv_heads=1, head_dim=64, vocab_size=128)
REHEARSAL = Sizes(
    dense={"smallest": _SMALLEST},
    sparse={"smallest-sparse": replace(_SMALLEST, experts=ExpertShape(4, 40, top_k=2))},
    families={
        "smallest-recurrent": replace(_SMALLEST, pattern="D", delta=DeltaShape(1, 1, 16, 16))
    },
    contexts=(8,),
    rows=(1, 16, 64),
    prompt_rows=MAX_TREE_ROWS + 1,
    timing_s=0,
    equal_rows=(1, 9, MAX_TREE_ROWS + 1),
    replays=3,
    most_checks=2,
    read_bytes=1 << 20,
    tuned=((1, "attention_blocks"), (8, "overlaps")),
)
