"""Builds an engine: `python -m ... GRAPH ENGINE`, and for an encoder three counts of rows.

It is a process of its own, because TensorRT's builder never gives its memory back, and can abort.
Lines on standard output start with PROGRESS or FAILURE.
"""

import sys
from pathlib import Path
from typing import Any

from edgespec.backends.base import KV_BLOCK_TOKENS
from edgespec.backends.tensorrt import tensors
from edgespec.backends.tensorrt.library import create, import_tensorrt, take_error, tensorrt_logger
from edgespec.tree import MAX_CHUNK_ROWS

PROGRESS, FAILURE = "progress: ", "failure: "


class _RefusedError(Exception):
    """Its argument is TensorRT's reason."""


def _build(graph: Path, encoder_rows: list[int]) -> bytes:
    import edgespec.backends.tensorrt.plugins  # noqa: F401

    trt, logger = import_tensorrt(), tensorrt_logger()
    builder = create(trt.Builder)
    if builder is None:
        raise _RefusedError(take_error())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(graph)):
        raise _RefusedError(parser.get_error(0).desc() if parser.num_errors else take_error())

    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        if encoder_rows:
            profile.set_shape(tensor.name, *((1, rows, tensor.shape[2]) for rows in encoder_rows))
        elif tensor.name == tensors.ROWS:
            profile.set_shape(tensor.name, (1,), (1,), (MAX_CHUNK_ROWS,))
        elif tuple(tensor.shape) == (-1,):
            least = (KV_BLOCK_TOKENS,)
            profile.set_shape(tensor.name, least, least, (tensors.MOST_CAPACITY,))
    config = builder.create_builder_config()
    config.add_optimization_profile(profile)
    if encoder_rows:
        # It would round the operands of float32 products to 10 bits.
        config.clear_flag(trt.BuilderFlag.TF32)
    # Operators share their scratch memory, so they must run one after another.
    config.max_aux_streams = 0
    # The configuration does not keep it alive.
    monitor = _progress_monitor(trt)
    config.progress_monitor = monitor
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise _RefusedError(take_error())
    return bytes(engine)


def _progress_monitor(trt: Any) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.steps: dict[str, int] = {}

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            self.steps[phase] = steps

        def step_complete(self, phase: str, step: int) -> bool:
            print(f"{PROGRESS}{phase}, step {step + 1} of {self.steps.get(phase)}", flush=True)
            return True

        def phase_finish(self, phase: str) -> None:
            self.steps.pop(phase, None)

    return Monitor()


def main(graph: str, output: str, *encoder_rows: str) -> int:
    try:
        Path(output).write_bytes(_build(Path(graph), [*map(int, encoder_rows)]))
    except Exception as error:
        # Any other call that fails has logged its reason too.
        logged = "" if isinstance(error, _RefusedError) else f" ({take_error()})"
        print(FAILURE + " ".join(f"{error}{logged}".split()), flush=True)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
