"""Ascend: HCCL, torch_npu's kernels, Megatron through MindSpeed, and vllm-ascend with sleep."""

import contextlib
import importlib
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from mm_rl.errors import InputError
from mm_rl.platform import ascend_kernels
from mm_rl.platform.accelerator import Accelerator
from mm_rl.platform.attention import Segments
from mm_rl.platform.memory import SLEEP_LEVELS
from mm_rl.platform.patches import on_ascend

CUSTOM_OPERATORS = "_cann_ops_custom/vendors/custom_transformer"
"""The folder of vllm-ascend's own operators, inside its package."""
_DETERMINISTIC = {
    "HCCL_DETERMINISTIC": "true",
    "LCCL_DETERMINISTIC": "1",
    "CLOSE_MATMUL_K_SHIFT": "1",
    "ATB_MATMUL_SHUFFLE_K_ENABLE": "0",
    "ATB_LLM_LCOC_ENABLE": "0",
}
# Graph capture refuses the second level of the task queue, and blocking launches.
_CAPTURABLE = {"TASK_QUEUE_ENABLE": "1", "ASCEND_LAUNCH_BLOCKING": "0"}


def _register_engine_operators() -> None:
    """CANN reads this variable once, at the first operator. vllm-ascend sets it only when vLLM loads."""
    # Without importing the package, whose patches must wait for the engine.
    package = importlib.util.find_spec("vllm_ascend")
    for place in (package and package.submodule_search_locations) or ():
        folder = Path(place, CUSTOM_OPERATORS)
        listed = [entry for entry in os.environ.get("ASCEND_CUSTOM_OPP_PATH", "").split(":") if entry]
        if folder.is_dir() and str(folder) not in listed:
            os.environ["ASCEND_CUSTOM_OPP_PATH"] = ":".join([str(folder), *listed])


class AscendPlatform(Accelerator):
    name = "ascend"
    collective_backend = "hccl"
    ray_resource = "NPU"
    device_type = "npu"
    device_mask = "ASCEND_RT_VISIBLE_DEVICES"
    sleep_level = SLEEP_LEVELS[name]
    engine_dtypes = ("bfloat16",)
    kernels = ascend_kernels.FUSED
    fuses_by_default = False
    default_environment = MappingProxyType(
        {
            # Ranks finish generating at very different times.
            "HCCL_CONNECT_TIMEOUT": "1800",
            "HCCL_EXEC_TIMEOUT": "3600",
            "HCCL_HOST_SOCKET_PORT_RANGE": "auto",
            "HCCL_NPU_SOCKET_PORT_RANGE": "auto",
            "CUDA_DEVICE_MAX_CONNECTIONS": "1",
            "VLLM_DISABLE_COMPILE_CACHE": "1",
        }
    )

    @property
    def runtime(self) -> Any:
        try:
            importlib.import_module("torch_npu")
        except (ImportError, OSError) as error:
            raise InputError(f"torch_npu does not load: {error}. Run `mm-rl doctor`.") from None
        return torch.npu  # type: ignore[attr-defined]

    def environment(self, *, eager: bool, deterministic: bool) -> dict[str, str]:
        return {
            "RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "0",
            **({} if eager else _CAPTURABLE),
            **(_DETERMINISTIC if deterministic else {}),
        }

    def prepare_device(self) -> None:
        _register_engine_operators()
        super().prepare_device()
        on_ascend.mindspeed_activation()

    @contextlib.contextmanager
    def building_engine(self) -> Iterator[None]:
        with on_ascend.real_compile(), on_ascend.keep_events():
            yield

    def engine_arguments(
        self, *, memory_share: float, full_cache_bytes: int, ranks_on_node: int, weight_bytes: int = 0
    ) -> dict[str, Any]:
        return {
            **self._engine_memory(memory_share, full_cache_bytes, weight_bytes),
            # The engine would bind the whole process, with its trainer and image loaders, to cores of its choice.
            "additional_config": {"weight_nz_mode": 0, "enable_cpu_binding": False},
        }

    def waking_engine(self, model_runner: Any) -> contextlib.AbstractContextManager[None]:
        return on_ascend.keep_expert_layout(model_runner.get_model())

    def attention(self, query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
        return ascend_kernels.fusion_attention(query, key, value, segments)

    def profiler(self) -> Any:
        from torch_npu.profiler import ProfilerActivity, profile

        return profile(activities=[ProfilerActivity.CPU, ProfilerActivity.NPU])
