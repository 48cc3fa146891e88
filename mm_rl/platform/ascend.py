"""Ascend: HCCL, torch_npu's fused operators, Megatron through MindSpeed, and vllm-ascend with sleep."""

import contextlib
import functools
import importlib
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mm_rl.errors import InputError
from mm_rl.platform.accelerator import Accelerator
from mm_rl.platform.attention import Segments, VarlenKernel
from mm_rl.platform.delta_rule import fla_delta_rule
from mm_rl.platform.grouped import GroupedKernels
from mm_rl.platform.kernels import Kernels
from mm_rl.platform.memory import SLEEP_LEVELS
from mm_rl.platform.patches import on_ascend

_BOTTOM_RIGHT_CAUSAL = 3
_BY_ROWS, _BY_SUMMED_AXIS = 0, 2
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


@functools.cache
def _causal_mask(device: torch.device) -> Tensor:
    """True marks a masked key. The operator needs exactly this size, whatever the lengths are."""
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1).to(device)


def _ends(lengths: np.ndarray, _: torch.device) -> list[int]:
    return list(lengths.cumsum().tolist())


# `import torch_npu` registers the operators of `torch.ops.npu`.
def _attend(
    query: Tensor, key: Tensor, value: Tensor, query_ends: list[int], key_ends: list[int], causal: bool
) -> Tensor:
    return torch.ops.npu.npu_fusion_attention(
        query,
        key,
        value,
        head_num=query.shape[1],
        input_layout="TND",
        atten_mask=_causal_mask(query.device) if causal else None,
        scale=query.shape[2] ** -0.5,
        actual_seq_qlen=query_ends,
        actual_seq_kvlen=key_ends,
        sparse_mode=_BOTTOM_RIGHT_CAUSAL if causal else 0,
    )[0]


def _rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.ops.npu.npu_rms_norm(hidden, weight, epsilon=eps)[0]


def _swiglu(gate_and_up: Tensor) -> Tensor:
    if not gate_and_up.numel():  # A rank's experts may all be idle, which the kernel refuses.
        return Kernels().swiglu(gate_and_up)
    return torch.ops.npu.npu_swiglu(gate_and_up, dim=-1)


def _rotary(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.ops.npu.npu_rotary_mul(heads, cos, sin, rotary_mode="half")


def _grouped(left: Tensor, right: Tensor, ends: Tensor, group_type: int = _BY_ROWS) -> Tensor:
    # `split_item` 3 asks for one output tensor, and `group_list_type` 0 says that the counts are cumulative.
    return torch.ops.npu.npu_grouped_matmul(
        [left], [right], group_list=ends, split_item=3, group_type=group_type, group_list_type=0
    )[0]


def _grouped_gradient(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return _grouped(left.T, right, ends, _BY_SUMMED_AXIS).view(len(ends), left.shape[1], right.shape[1])


# The documented limits are "1K" and "1M"; these are the lower readings.
fusion_attention = VarlenKernel(_ends, _attend, max_segments=1000, max_tokens=10**6)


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
    kernels = Kernels(
        _rms_norm, _swiglu, _rotary, experts=GroupedKernels(_grouped, _grouped_gradient), delta_rule=fla_delta_rule
    )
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
    # The engine would bind the whole process, with its trainer and image loaders, to cores of its choice.
    vllm_arguments = MappingProxyType({"additional_config": {"weight_nz_mode": 0, "enable_cpu_binding": False}})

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

    def waking_engine(self, model_runner: Any) -> contextlib.AbstractContextManager[None]:
        return on_ascend.keep_expert_layout(model_runner.get_model())

    def attention(self, query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
        return fusion_attention(query, key, value, segments)

    def profiler(self) -> Any:
        from torch_npu.profiler import ProfilerActivity, profile

        return profile(activities=[ProfilerActivity.CPU, ProfilerActivity.NPU])
