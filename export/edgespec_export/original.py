"""The checkpoint in transformers: the independent answer, and the source of calibration."""

import collections
import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from edgespec.bundle.tensors import Floats
from edgespec.errors import ExportError, first_line
from edgespec_export.blueprint import CalibrationPoint

#: From a checkpoint's folder, config and tensors to a model with transformers' interface.
Loader = Callable[[Path, Any, Mapping[str, torch.Tensor]], Any]


def load_with_transformers(folder: Path, config: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    stored_types = {tensor.dtype for tensor in tensors.values()}
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        dtype=stored_types.pop() if len(stored_types) == 1 else torch.float32,
        attn_implementation="sdpa",
        experts_implementation="eager",
        generation_config=transformers.GenerationConfig(),
        local_files_only=True,
        trust_remote_code=False,
        weights_only=True,
    )


class OriginalModel:
    """Computes in float32, but widens one module at a time, which halves the memory needed."""

    def __init__(
        self, load: Loader, folder: Path, config: Any, tensors: Mapping[str, torch.Tensor]
    ) -> None:
        try:
            self._model = load(folder, config, tensors)
        except MemoryError:
            raise
        except Exception as error:  # transformers raises no common type
            raise ExportError(
                f"transformers cannot load {folder} to check the result ({first_line(error)}); "
                "download or save the checkpoint again."
            ) from error
        for module in self._model.modules():
            widen_while_running(module)

    def logits(self, tokens: Sequence[int]) -> Floats:
        with torch.no_grad():
            output = self._model(torch.tensor([tokens]), use_cache=False)
        logits: Floats = output.logits[0].numpy()
        return logits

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
            self._model(torch.tensor([tokens]), use_cache=False, logits_to_keep=1)
        return squares


def widening_bytes(tensors: Mapping[str, torch.Tensor]) -> int:
    """Of the largest module as float32. All of a layer's experts are one."""
    sizes: collections.Counter[str] = collections.Counter()
    for name, tensor in tensors.items():
        sizes[re.sub(r"\.(experts|input_linear|output_linear)\..*", "", name)] += tensor.numel()
    return 4 * max(sizes.values())


def widen_while_running(module: Any) -> None:
    stored = [(parameter, parameter.data) for parameter in module.parameters(recurse=False)]

    def widen(*_: object) -> None:
        for parameter, data in stored:
            parameter.data = data.float()

    def restore(*_: object) -> None:
        for parameter, data in stored:
            parameter.data = data

    module.register_forward_pre_hook(widen)
    module.register_forward_hook(restore)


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
