"""The common base of CUDA and Ascend. Ray shows each worker one device, so its index is always 0."""

import contextlib
import copy
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from mm_rl.errors import InputError, SelfCheckError
from mm_rl.platform.base import Platform
from mm_rl.platform.memory import visible_devices

# Allocators release memory in blocks of up to 20 MiB, so less than this proves nothing.
_LEAST_MEASURABLE = 64 * 2**20


class Accelerator(Platform):
    engine_sleeps = True
    pins_host_memory = True
    device_type: str
    device_mask: str
    """The variable that lists the devices which a process may see."""
    vllm_arguments: Mapping[str, Any]
    """The engine's arguments that are particular to this platform."""

    @property
    def runtime(self) -> Any:
        """`torch.cuda` or `torch.npu`, which have the same functions."""
        return getattr(torch, self.device_type)

    def device_count(self) -> int:
        return int(self.runtime.device_count())

    def device_index(self) -> int:
        return next(iter(visible_devices(self.name)), 0)

    def device_memory(self) -> tuple[int, int]:
        free, total = self.runtime.mem_get_info()
        return int(free), int(total)

    def prepare_device(self) -> None:
        # With more, every rank of the node would take the same first one.
        if (count := self.device_count()) != 1:
            raise InputError(
                f"A worker must see exactly one device, but sees {count} with "
                f"{self.device_mask}={os.environ.get(self.device_mask, '(unset)')}. Run `mm-rl doctor` on its node."
            )
        self.device = torch.device(self.device_type, 0)
        self.runtime.set_device(self.device)

    def engine_arguments(
        self, *, memory_share: float, full_cache_bytes: int, ranks_on_node: int, weight_bytes: int = 0
    ) -> dict[str, Any]:
        """Caps the KV cache: vLLM visits every block at each reset, and a small model would get millions."""
        arguments = copy.deepcopy(dict(self.vllm_arguments))
        arguments.update(gpu_memory_utilization=memory_share, enable_sleep_mode=True)
        # Large enough that the check of the engine's sleep can measure it.
        cache = max(full_cache_bytes, 4 * _LEAST_MEASURABLE)
        # Given a size, vLLM no longer measures its activations. The other half of the share is left to them.
        if weight_bytes + cache <= memory_share * self.device_memory()[1] / 2:
            arguments["kv_cache_memory_bytes"] = cache
        return arguments

    def release_memory(self) -> None:
        self.runtime.synchronize()
        self.runtime.empty_cache()

    @contextlib.contextmanager
    def freeing(self, expected_bytes: int, what: str) -> Iterator[None]:
        self.release_memory()
        # The driver's count, since torch's own goes on counting the memory of a sleeping engine.
        before = self.runtime.mem_get_info()[0]
        yield
        freed = self.runtime.mem_get_info()[0] - before
        if expected_bytes >= _LEAST_MEASURABLE and freed < expected_bytes / 2:
            raise SelfCheckError(
                f"{what} freed {freed / 2**20:,.0f} MiB of the device's memory, not {expected_bytes / 2**20:,.0f}. "
                "Check that no other process uses the device, and run `mm-rl doctor`."
            )

    def take_peak_memory(self) -> int:
        peak = self.runtime.max_memory_allocated()
        self.runtime.reset_peak_memory_stats()
        return int(peak)
