"""The kernels that a platform may fuse, and their portable forms."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

EXCLUDED_LOGIT = -1e30
"""Finite, so that probability times logit is 0 and not NaN."""


def _rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(hidden, weight.shape, weight, eps)


def _swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


def _rotary(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return heads * cos + torch.cat([-second, first], dim=-1) * sin


def _scaled(logits: Tensor, excluded: Tensor, temperature: float) -> Tensor:
    logits = logits.float()
    return (logits if temperature == 1 else logits.div_(temperature)).index_fill_(1, excluded, EXCLUDED_LOGIT)


def _owned(targets: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    """Each target's column [R, 1], and whether it really lies there and not on another rank."""
    column = targets[:, None].clamp(0, columns - 1)
    return column, column == targets[:, None]


def _logit_statistics(logits: Tensor, excluded: Tensor, temperature: float, targets: Tensor) -> Tensor:
    logits = _scaled(logits, excluded, temperature)
    column, owned = _owned(targets, logits.shape[1])
    peak, chosen = logits.amax(1), (logits.gather(1, column) * owned).squeeze(1)
    mass = logits.sub_(peak[:, None]).exp()
    return torch.stack([peak, mass.sum(1), logits.mul_(mass).sum(1), chosen])


def _logit_gradients(
    logits: Tensor,
    excluded: Tensor,
    temperature: float,
    targets: Tensor,
    normalizers: Tensor,
    entropy: Tensor,
    d_logprobs: Tensor,
    d_entropy: Tensor | None,
) -> Tensor:
    dtype, (column, owned) = logits.dtype, _owned(targets, logits.shape[1])
    logits = _scaled(logits, excluded, temperature).sub_(normalizers[:, None])
    d_chosen = d_logprobs[:, None] / temperature
    factor = -d_chosen
    if d_entropy is not None:
        factor = (logits + entropy[:, None]).mul_(d_entropy[:, None] / -temperature).sub_(d_chosen)
    return logits.exp_().mul_(factor).scatter_add_(1, column, d_chosen * owned).to(dtype)


def _weight_gradient(inputs: Tensor, d_outputs: Tensor, into: Tensor) -> None:
    into += d_outputs.T @ inputs


class LogitKernels(NamedTuple):
    """Both take raw logits [R, this rank's vocabulary], which they may overwrite, the excluded columns, the
    temperature, and the targets' columns [R], which lie outside the logits where another rank has them.
    """

    statistics: Callable[[Tensor, Tensor, float, Tensor], Tensor]
    """-> fp32 [4, R]. With x the logits over the temperature, and y = x - max x:
    max x, sum of exp y, sum of y exp y, and the target's x or else 0.
    """
    gradients: Callable[[Tensor, Tensor, float, Tensor, Tensor, Tensor, Tensor, Tensor | None], Tensor]
    """Then log-sum-exp and entropy over all ranks, and the gradients of log-prob and entropy [R] -> the logits'"""


_PORTABLE_LOGITS = LogitKernels(_logit_statistics, _logit_gradients)


@dataclass(frozen=True)
class Kernels:
    rms_norm: Callable[[Tensor, Tensor, float], Tensor] = _rms_norm
    """hidden [T, any, H], weight [H], epsilon"""
    swiglu: Callable[[Tensor], Tensor] = _swiglu
    """[..., gate and up]"""
    rotary: Callable[[Tensor, Tensor, Tensor], Tensor] = _rotary
    """heads [T, 1, N, D], cos and sin [T, 1, 1, D], whose two halves are equal"""
    logprobs: LogitKernels = _PORTABLE_LOGITS
    weight_gradient: Callable[[Tensor, Tensor, Tensor], None] = _weight_gradient
    """A linear layer's inputs [T, I] and its outputs' gradient [T, O]: adds the weight's gradient to fp32 [O, I]."""

    def only(self, names: Iterable[str]) -> "Kernels":
        """The named ones of these, and the portable form of the others."""
        return Kernels(**{name: getattr(self, name) for name in names})

    @property
    def fused(self) -> list[str]:
        return [field.name for field in fields(self) if getattr(self, field.name) is not field.default]
