"""What a draft head adds to a model's memory, on any backend, by its shapes."""

from edgespec.backends.base import cache_slots
from edgespec.backends.builder import Footprint
from edgespec.backends.cpu.build import cache_bytes_per_token
from edgespec.bundle.graph import Graph
from edgespec.bundle.head_bundle import HeadBundle
from edgespec.bundle.manifest import WEIGHTS_FILE
from edgespec.tree import FIRST_GIVEN_ROW, MAX_CHUNK_ROWS, MAX_TREE_ROWS

NO_HEAD = Footprint(0, 0, 0)

# The widest value, and about as much again for all others.
_ROW_BUFFERS = 2


def head_footprint(head: HeadBundle, target: Graph, context: int) -> Footprint:
    design, hidden = head.manifest.design, head.manifest.target.hidden_size
    floats, token_bytes = FIRST_GIVEN_ROW * (len(design.taps) * hidden + design.spare_width), 0
    for name, program in design.programs.items():
        graph = head.graph(name, target)
        widest = max(op.output_width for op in graph.operators[:-1])
        floats += _ROW_BUFFERS * MAX_CHUNK_ROWS * widest + MAX_TREE_ROWS * graph.vocab_size
        token_bytes += 0 if program.cache_of else cache_bytes_per_token(graph)
    weights = head.manifest.files[WEIGHTS_FILE].bytes
    return Footprint(weights, cache_slots(context) * token_bytes, 4 * floats)
