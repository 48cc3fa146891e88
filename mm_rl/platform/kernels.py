"""The element-wise kernels that a platform may fuse: their portable forms, and the check of one against the other."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mm_rl.errors import SelfCheckError


def _rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(hidden, weight.shape, weight, eps)


def _swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


def _rotary(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return heads * cos + torch.cat([-second, first], dim=-1) * sin


@dataclass(frozen=True)
class Kernels:
    rms_norm: Callable[[Tensor, Tensor, float], Tensor] = _rms_norm
    """hidden [T, any, H], weight [H], epsilon"""
    swiglu: Callable[[Tensor], Tensor] = _swiglu
    """[T, 1, gate and up]"""
    rotary: Callable[[Tensor, Tensor, Tensor], Tensor] = _rotary
    """heads [T, 1, N, D], cos and sin [T, 1, 1, D]"""

    def only(self, **wanted: bool) -> "Kernels":
        """The wanted ones of these, and the portable form of the others."""
        return Kernels(**{name: getattr(self, name) for name, chosen in wanted.items() if chosen})

    @property
    def fused(self) -> list[str]:
        return [field.name for field in fields(self) if getattr(self, field.name) is not field.default]


def check_kernels(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> None:
    """Compare each fused kernel with its portable form in fp32 on the host, forward and backward."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype)

    angles = noise(7, 1, 1, 40).repeat(1, 1, 1, 2)
    # Trained inputs, then fixed ones. The epsilon is large enough to matter.
    cases: dict[str, tuple[list[Tensor], list[Any]]] = {
        "rms_norm": ([noise(7, 1, 128), noise(128)], [0.5]),
        "swiglu": ([noise(7, 1, 256)], []),
        "rotary": ([noise(7, 1, 4, 80)], [angles.cos(), angles.sin()]),
    }
    for name in kernels.fused:
        results = []
        for source, place, precision in ((kernels, device, dtype), (Kernels(), "cpu", torch.float32)):
            trained = [tensor.to(place, precision).detach().requires_grad_() for tensor in cases[name][0]]
            fixed = [value.to(place, precision) if isinstance(value, Tensor) else value for value in cases[name][1]]
            output = getattr(source, name)(*trained, *fixed)
            cotangent = torch.arange(output.numel()).sin().view(output.shape).to(dtype).to(output)
            results.append([output.detach(), *torch.autograd.grad(output, trained, cotangent)])
        for found, wanted in zip(*results, strict=True):
            error = float((found.float().cpu() - wanted).abs().max() / wanted.abs().max())
            if not error < (1e-4 if dtype == torch.float32 else 0.03):
                raise SelfCheckError(
                    f"The fused {name} kernel is wrong on {device}: off by {error:.3g} of the largest entry. "
                    "Set its use_fused_* key to false."
                )
