"""torch_npu's fused operators behind our signatures. `import torch_npu` registers them in `torch.ops.npu`."""

import functools

import numpy as np
import torch
from torch import Tensor

from mm_rl.platform.attention import VarlenKernel
from mm_rl.platform.kernels import Kernels

_BOTTOM_RIGHT_CAUSAL = 3


@functools.cache
def _causal_mask(device: torch.device) -> Tensor:
    """True hides. The operator wants exactly this size, whatever the lengths are."""
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1).to(device)


def _ends(lengths: np.ndarray, _: torch.device) -> list[int]:
    return list(lengths.cumsum().tolist())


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
    if not gate_and_up.numel():  # An idle expert's, which the kernel refuses.
        return Kernels().swiglu(gate_and_up)
    return torch.ops.npu.npu_swiglu(gate_and_up, dim=-1)


def _rotary(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.ops.npu.npu_rotary_mul(heads, cos, sin, rotary_mode="half")


# The documented limits are "1K" and "1M"; these are the lower readings.
fusion_attention = VarlenKernel(_ends, _attend, max_segments=1000, max_tokens=10**6)
FUSED = Kernels(_rms_norm, _swiglu, _rotary)
