"""CUDA: NCCL, the flash attention that is built into torch, and vLLM's sleep mode and CUDA graphs."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mm_rl.platform.accelerator import Accelerator
from mm_rl.platform.attention import Segments, VarlenKernel, portable_attention
from mm_rl.platform.delta_rule import fla_delta_rule
from mm_rl.platform.grouped import GroupedKernels
from mm_rl.platform.kernels import Kernels, LogitKernels
from mm_rl.platform.memory import SLEEP_LEVELS, visible_devices
from mm_rl.platform.upload import upload


def _offsets_and_longest(lengths: np.ndarray, device: torch.device) -> tuple[Tensor, int]:
    return upload(np.r_[0, lengths.cumsum()].astype(np.int32), device), int(lengths.max())


def _flash(query: Tensor, key: Tensor, value: Tensor, queries: Any, keys: Any, causal: bool) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    # Flash attention aligns its window bottom-right.
    window = (-1, 0) if causal else (-1, -1)
    output = varlen_attn(query, key, value, queries[0], keys[0], queries[1], keys[1], window_size=window)
    assert isinstance(output, Tensor)
    if output.grad_fn and torch.are_deterministic_algorithms_enabled():
        # Its backward pass has a deterministic form, but takes it only when told that warnings will not do.
        output.grad_fn.register_prehook(lambda *_: torch.use_deterministic_algorithms(True))
        output.grad_fn.register_hook(lambda *_: torch.use_deterministic_algorithms(True, warn_only=True))
    return output


# Segments are an axis of the launch grid, and offsets have 32 bits.
_FLASH = VarlenKernel(_offsets_and_longest, _flash, max_segments=2**16 - 1, max_tokens=2**31 - 1)


def _weight_gradient_in_place(inputs: Tensor, d_outputs: Tensor, into: Tensor) -> None:
    if not len(inputs):
        return
    if into.is_cuda and inputs.dtype != into.dtype:
        torch.addmm(into, d_outputs.T, inputs, out_dtype=into.dtype, out=into)
    else:
        into.addmm_(d_outputs.T.float(), inputs.float())


def _grouped_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """One kernel in bf16 on Hopper and Blackwell. Elsewhere torch reads `ends` to the host and loops."""
    return torch.nn.functional.grouped_mm(left, right, offs=ends.int())


def _call_triton(name: str, *arguments: Any) -> Any:
    """Imported at the first call, so that a broken Triton fails the start-up check and not the job."""
    return getattr(importlib.import_module("mm_rl.platform.triton_kernels"), name)(*arguments)


# RMSNorm is left out because torch fuses it on CUDA.
CUDA_KERNELS = Kernels(
    swiglu=partial(_call_triton, "swiglu"),
    rotary=partial(_call_triton, "rotary"),
    logprobs=LogitKernels(partial(_call_triton, "logit_statistics"), partial(_call_triton, "logit_gradients")),
    weight_gradient=_weight_gradient_in_place,
    experts=GroupedKernels(_grouped_product, lambda left, right, ends: _grouped_product(left.T, right, ends)),
    delta_rule=fla_delta_rule,
)


class CudaPlatform(Accelerator):
    name = "cuda"
    collective_backend = "nccl"
    ray_resource = "GPU"
    sleep_level = SLEEP_LEVELS[name]
    device_type = "cuda"
    kernels = CUDA_KERNELS
    device_mask = "CUDA_VISIBLE_DEVICES"
    default_environment = MappingProxyType(
        {
            "CUDA_DEVICE_MAX_CONNECTIONS": "1",
            # The ranks of all replicas would write the same files at once.
            "VLLM_DISABLE_COMPILE_CACHE": "1",
        }
    )
    vllm_arguments = MappingProxyType(
        {
            # Others repack the experts' weights, which the sync must verify, or do not report their routes.
            "moe_backend": "triton",
            # vLLM's own all-reduces (these two, and the symmetric one below) need to see their peers' devices.
            "disable_custom_all_reduce": True,
            "compilation_config": {"pass_config": {"fuse_allreduce_rms": False}},
        }
    )

    def environment(self, *, eager: bool, deterministic: bool) -> dict[str, str]:
        return {
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "0",
            "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
            # vLLM takes an index of the device mask for nvidia-smi's, which is in this order.
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            # The engine's Triton kernels would multiply fp32 in TF32.
            "TRITON_F32_DEFAULT": "ieee",
            **({"CUBLAS_WORKSPACE_CONFIG": ":4096:8"} if deterministic else {}),
        }

    def prepare_device(self) -> None:
        # Ray passes a UUID on, and vLLM reads the mask as integers.
        if indices := visible_devices(self.name):
            os.environ[self.device_mask] = ",".join(map(str, indices))
        super().prepare_device()
        # vLLM will not run on the default stream, and Megatron's gradient nodes keep the stream that they were made on.
        self._stream = self.runtime.Stream()
        self.runtime.set_stream(self._stream)

    @contextlib.contextmanager
    def building_engine(self) -> Iterator[None]:
        # This module wraps `set_stream`, and makes a stream of its own unless it has seen one set.
        importlib.import_module("vllm.utils.torch_utils")
        self.runtime.set_stream(self._stream)
        yield

    def attention(self, query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
        size = query.shape[-1]
        # Some cards have no backward pass for heads between 192 and 256.
        fits = query.dtype in (torch.bfloat16, torch.float16) and size % 8 == 0 and (size <= 192 or size == 256)
        return (_FLASH if fits and self._has_flash else portable_attention)(query, key, value, segments)

    @cached_property
    def _has_flash(self) -> bool:
        return torch.backends.cuda.is_flash_attention_available() and self.runtime.get_device_capability() >= (8, 0)
