"""The checkpoint in transformers: the independent answer, and the source of calibration."""

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
import transformers

from edgespec.bundle.tensors import Floats
from edgespec.errors import ExportError, first_line
from edgespec_export.blueprint import CalibrationPoint
from edgespec_export.lazy_model import Loader, feed_from
from edgespec_export.sensitivity import Sensitivity, measure_sensitivity
from edgespec_export.sources.base import WeightSource


class OriginalModel:
    """Computes in float32, but reads one module's weights at a time."""

    def __init__(self, load: Loader, config: Any, source: WeightSource) -> None:
        try:
            self._model = load(config)
            feed_from(source, self._model)
        except MemoryError:
            raise
        except Exception as error:  # transformers raises no common type
            raise ExportError(
                f"transformers cannot load the model to check the result ({first_line(error)}); "
                "download or save the checkpoint again."
            ) from error

    def logits(self, tokens: Sequence[int]) -> Floats:
        with torch.no_grad():
            output = self._model(torch.tensor([tokens]), use_cache=False)
        logits: Floats = output.logits[0].numpy()
        return logits

    def sensitivities(
        self, modules: Collection[str], chunks: Sequence[Sequence[int]]
    ) -> dict[str, Sensitivity]:
        return measure_sensitivity(self._model, modules, chunks)

    def input_squares(
        self, tokens: Sequence[int], points: Iterable[CalibrationPoint]
    ) -> dict[CalibrationPoint, torch.Tensor]:
        """The mean square of each channel."""
        squares, modules = {}, dict(self._model.named_modules())

        def record(point: CalibrationPoint, _: object, inputs: Any, output: Any) -> None:
            values = output if point.is_output else inputs[0]
            # The first position, which attention uses as a sink, would drown all others.
            squares[point] = values.flatten(0, -2)[1:].square().mean(0)

        with contextlib.ExitStack() as hooks, torch.no_grad():
            for point in points:
                hook = functools.partial(record, point)
                hooks.enter_context(modules[point.module].register_forward_hook(hook))
            self._model.base_model(torch.tensor([tokens]), use_cache=False)
        return squares


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its bars and advice would bury ours."""
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
