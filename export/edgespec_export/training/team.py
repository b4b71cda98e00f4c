"""The processes that train together: one, or those of `accelerate launch`."""

import ctypes
import datetime
import gc
from collections.abc import Sequence
from typing import TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, reduce, send_to_device

from edgespec.device.host import release_free_memory

T = TypeVar("T")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Team:
    def __init__(self, patience_s: float, threads: int) -> None:
        """The others may have to wait for `patience_s` while one makes the data."""
        timeout = datetime.timedelta(seconds=patience_s)
        self._state = PartialState(cpu=not torch.cuda.is_available(), timeout=timeout)
        torch.set_num_threads(threads)
        _keep_freed_memory()
        self.device: torch.device = self._state.device
        self.size: int = self._state.num_processes
        self.rank: int = self._state.process_index
        self.leads: bool = self._state.is_main_process
        self.is_first_on_machine: bool = self._state.is_local_main_process
        self.on_gpu = self.device.type == "cuda"
        #: Of the products. Where bfloat16 is emulated, it is far slower than float32.
        self.dtype = torch.bfloat16 if self._has_bfloat16() else torch.float32

    def _has_bfloat16(self) -> bool:
        if self.on_gpu:
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
        return bool(torch.cpu._is_avx512_bf16_supported())

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)

    def free_gpu_bytes(self) -> int:
        return int(torch.cuda.mem_get_info(self.device)[0])

    def wait(self) -> None:
        self._state.wait_for_everyone()

    def leaders(self, value: T) -> T:
        """The leader's value, for everyone. Tensors would otherwise land on the leader's GPU."""
        shared: T = broadcast_object_list([send_to_device(value, "cpu")])[0]
        return shared

    def average_gradients(self, parameters: Sequence[torch.Tensor]) -> None:
        if self.size > 1:
            means = reduce([parameter.grad for parameter in parameters], "mean")
            for parameter, mean in zip(parameters, means, strict=True):
                parameter.grad = mean

    def disband(self) -> None:
        self._state.destroy_process_group()
        # The bundle runs next, and a Jetson has one memory for both.
        gc.collect()
        torch.cuda.empty_cache()
        release_free_memory()


def _keep_freed_memory() -> None:
    """glibc would return each large tensor to the kernel, and fault the next one in again."""
    for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
        ctypes.CDLL(None).mallopt(setting, 1 << 30)
