"""What the rest of the library asks of a device."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mm_rl.platform.attention import Segments, portable_attention
from mm_rl.platform.kernels import Kernels
from mm_rl.platform.variables import clean_environment


class Platform(ABC):
    name: str
    collective_backend: str
    ray_resource: str | None
    """The Ray resource that stands for one device; None where ranks share the cores."""
    engine_sleeps: bool
    sleep_level = 1
    """vLLM's default sleep level. Level 1 copies the engine's weights to the host, and level 2 drops them."""
    pins_host_memory: bool
    device: torch.device
    """The worker's device. On an accelerator, `activate` sets it."""
    engine_dtypes: tuple[str, ...] = ("bfloat16", "float32")
    kernels = Kernels()
    """This platform's fused kernels, and the portable form of the others."""
    fuses_by_default = True
    """Whether a recipe that does not name a fused kernel gets it."""
    default_environment: Mapping[str, str] = {}
    """Variables of a worker that the shell and the recipe may replace."""

    def device_count(self) -> int | None:
        """The devices that this process sees; None where ranks share the cores."""
        return None

    def device_index(self) -> int:
        """The place of a worker's device in its node. Works before `activate`."""
        return 0

    def device_memory(self) -> tuple[int, int] | None:
        """The free and the total bytes of a worker's device, as the driver counts them; None on a CPU."""
        return None

    def environment(self, *, eager: bool, deterministic: bool) -> dict[str, str]:
        """Variables that a worker needs before it starts, whatever the shell and the recipe say."""
        return {}

    def check_head_size(self, size: int) -> None:  # noqa: B027 - most platforms take any
        """Refuse an attention head size that the engine has no kernel for."""

    def activate(self) -> None:
        """Prepare this process. Must run before Megatron is imported."""
        clean_environment()
        self.prepare_device()

    @abstractmethod
    def prepare_device(self) -> None:
        """Select the device, and make Megatron work on it."""

    def configure(self, *, deterministic: bool) -> None:
        """Apply a recipe's settings to this process."""
        torch.use_deterministic_algorithms(deterministic, warn_only=True)

    def prepare_bf16(self) -> None:  # noqa: B027 - most platforms need nothing
        """Prepares this process for an actor that computes in bf16."""

    def building_engine(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the import of vLLM and the building of its engine."""
        return contextlib.nullcontext()

    @abstractmethod
    def engine_arguments(
        self, *, memory_share: float, full_cache_bytes: int, ranks_on_node: int, weight_bytes: int = 0
    ) -> dict[str, Any]:
        """Prepare vLLM and give its device-specific arguments. `full_cache_bytes` is the most it could use."""

    def adapt_engine(self, model_runner: Any) -> None:  # noqa: B027 - most platforms need nothing
        """Patch an engine that has just been built."""

    def waking_engine(self, model_runner: Any) -> contextlib.AbstractContextManager[None]:
        """Surrounds each waking of the engine."""
        return contextlib.nullcontext()

    def attention(self, query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
        return portable_attention(query, key, value, segments)

    @abstractmethod
    def release_memory(self) -> None:
        """Finish pending work, and release the allocator's cached memory."""

    def freeing(self, expected_bytes: int, what: str) -> contextlib.AbstractContextManager[None]:
        """Raises if the block does not free about `expected_bytes` of the device's memory."""
        return contextlib.nullcontext()

    @abstractmethod
    def take_peak_memory(self) -> int:
        """The most bytes in use since the last call."""

    def profiler(self) -> Any:
        """A profiler that has `start`, `stop` and `export_chrome_trace`, and records the host and the device."""
        return torch.profiler.profile()
