"""The kernels that a platform may fuse, their portable forms, and the check of the one against the other."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mm_rl.platform.delta_rule import DeltaRule, Sequences, portable_delta_rule
from mm_rl.platform.grouped import PORTABLE_GROUPED, GroupedKernels, grouped_linear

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


def owned_columns(targets: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    """Each target's column, and whether it really lies there and not on another rank."""
    column = targets.clamp(0, columns - 1)
    return column, column == targets


def _logit_statistics(logits: Tensor, excluded: Tensor, temperature: float, targets: Tensor) -> Tensor:
    logits = _scaled(logits, excluded, temperature)
    column, owned = owned_columns(targets[:, None], logits.shape[1])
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
    dtype, (column, owned) = logits.dtype, owned_columns(targets[:, None], logits.shape[1])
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
    experts: GroupedKernels = PORTABLE_GROUPED
    delta_rule: DeltaRule = portable_delta_rule

    def needed_for(self, sizes: "KernelSizes") -> "Kernels":
        """Without the fused kernels of layers that the model lacks."""
        return self.only(name for name in self.fused if name != "delta_rule" or sizes.delta_net)

    def only(self, names: Iterable[str]) -> "Kernels":
        """These kernels where they are named, and the portable form of the others."""
        return Kernels(**{name: getattr(self, name) for name in names})

    @property
    def fused(self) -> list[str]:
        return [field.name for field in fields(self) if getattr(self, field.name) is not field.default]


@dataclass(frozen=True)
class KernelSizes:
    """One rank's sizes. Kernels are compiled by size, so a run checks its own. The defaults are Qwen2.5-VL-7B's."""

    vocabulary: int = 152_064
    head_sizes: tuple[int, ...] = (128, 80)
    ffn_sizes: tuple[int, ...] = (18_944, 3_420)
    experts: tuple[int, int, int] = (8, 256, 128)
    """The shape of a rank's stacked gate and up matrices. The default is small, and of no real model."""
    delta_net: tuple[int, int, int, int] | None = None
    """Its key heads and value heads, and the size of each."""


class _Cases:
    """A test case for each kernel. Its seeded inputs are rounded to `dtype`, and held in `precision` on `device`."""

    def __init__(self, dtype: torch.dtype, device: torch.device, precision: torch.dtype) -> None:
        self._generator, self._dtype = torch.Generator().manual_seed(0), dtype
        self._device, self._precision = device, precision

    def _noise(self, *shape: int, then: Callable[[Tensor], Tensor] = lambda values: values) -> Tensor:
        return then(torch.randn(shape, generator=self._generator)).to(self._dtype).to(self._device, self._precision)

    def _with_gradients(self, output: Tensor, *trained: Tensor) -> list[Tensor]:
        return [output.detach(), *torch.autograd.grad(output, trained, self._noise(*output.shape))]

    def rms_norm(self, kernels: Kernels, _: KernelSizes) -> Iterator[Tensor]:
        hidden, weight = self._noise(7, 1, 128).requires_grad_(), self._noise(128).requires_grad_()
        # The epsilon is large enough to matter.
        yield from self._with_gradients(kernels.rms_norm(hidden, weight, 0.5), hidden, weight)

    def swiglu(self, kernels: Kernels, sizes: KernelSizes) -> Iterator[Tensor]:
        for size in sizes.ffn_sizes:
            both = self._noise(7, 1, 2 * size).requires_grad_()
            yield from self._with_gradients(kernels.swiglu(both), both)

    def rotary(self, kernels: Kernels, sizes: KernelSizes) -> Iterator[Tensor]:
        for size in sizes.head_sizes:
            cos, sin = (self._noise(7, 1, 1, size // 2, then=f).repeat(1, 1, 1, 2) for f in (torch.cos, torch.sin))
            # A slice, as Megatron's keys are.
            fused = self._noise(7, 1, 3, 3 * size).requires_grad_()
            yield from self._with_gradients(kernels.rotary(fused[..., size : 2 * size], cos, sin), fused)

    def logprobs(self, kernels: Kernels, sizes: KernelSizes) -> Iterator[Tensor]:
        width = sizes.vocabulary
        # A few tokens hold most of the mass, and a row's likeliest is excluded. Two targets are another rank's.
        logits = self._noise(4, width, then=lambda values: 3 * values)
        targets = torch.tensor([0, width - 1, -1, width], device=self._device)
        policy = logits[0, 1:-1].float().cpu().argmax()[None].to(self._device) + 1, 0.7, targets
        yield from kernels.logprobs.statistics(logits.clone(), *policy)
        normalizers = (logits.float() / 0.7).logsumexp(1)
        entropy, d_logprobs, d_entropy = self._noise(3, 4).float()
        for bonus in (d_entropy, None):
            yield kernels.logprobs.gradients(logits.clone(), *policy, normalizers, entropy, d_logprobs, bonus)

    def weight_gradient(self, kernels: Kernels, _: KernelSizes) -> Iterator[Tensor]:
        # Inside a larger buffer that already holds a gradient, as Megatron's does.
        buffer = self._noise(50, 64).float()
        for tokens in (37, 0, 1):
            kernels.weight_gradient(self._noise(tokens, 64), self._noise(tokens, 48), buffer[1:-1])
        yield buffer

    def experts(self, kernels: Kernels, sizes: KernelSizes) -> Iterator[Tensor]:
        count, gate_and_up, hidden = sizes.experts
        # Idle experts in the middle and at the end, and counts that no tile size divides.
        counts = torch.tensor([37, 0, 1, 130, 0][:count])
        for outputs, inputs in ((gate_and_up, hidden), (hidden, gate_and_up // 2)):
            rows = self._noise(int(counts.sum()), inputs).requires_grad_()
            stack = self._noise(len(counts), outputs, inputs).requires_grad_()
            products = grouped_linear(rows, stack, counts.cumsum(0).to(self._device), kernels.experts)
            yield from self._with_gradients(products, rows, stack)

    def delta_rule(self, kernels: Kernels, sizes: KernelSizes) -> Iterator[Tensor]:
        if not sizes.delta_net:
            return
        key_heads, heads, key_size, value_size = sizes.delta_net
        lengths, tokens = np.array([70, 1, 137]), 208
        inputs = [self._noise(tokens, key_heads, key_size) for _ in "qk"] + [self._noise(tokens, heads, value_size)]
        # The decay is slow, so that a sequence's first state still matters at its end.
        inputs += [self._noise(tokens, heads, then=lambda values: values.abs() / -100).float()]
        inputs += [self._noise(tokens, heads, then=torch.sigmoid)]
        query, key, value, g, beta = (part.requires_grad_() for part in inputs)
        # As in a layer, the second call starts from the first one's states.
        first, states = kernels.delta_rule(query, key, value, g, beta, None, Sequences(lengths))
        states.retain_grad()
        second, _ = kernels.delta_rule(query, key, value, g, beta, states, Sequences(lengths[::-1].copy()))
        (both := torch.cat([first, second])).backward(self._noise(2 * tokens, heads, value_size))
        for result in (both, states, *(part.grad for part in (*inputs, states))):
            assert result is not None, "an input got no gradient"
            # The fp32 results come from products in the inputs' precision.
            yield result.detach().to(self._precision)


def kernel_faults(kernels: Kernels, device: torch.device, dtype: torch.dtype, sizes: KernelSizes) -> dict[str, str]:
    """What is wrong with each fused kernel that does not import, compile, run or agree, forward or backward."""
    faults = {}
    for name in kernels.fused:
        wanted = list(getattr(_Cases(dtype, torch.device("cpu"), torch.float32), name)(Kernels(), sizes))
        try:
            found = [tensor.cpu() for tensor in getattr(_Cases(dtype, device, dtype), name)(kernels, sizes)]
            errors = [(own - true).abs().max() / true.abs().max() for own, true in zip(found, wanted, strict=True)]
        except Exception as failure:
            traceback.print_exc()
            # A compiler's message ends with its cause.
            cause = "".join(str(failure).strip().splitlines()[-1:])
            faults[name] = f"The fused {name} kernel does not run on {device} ({type(failure).__name__}: {cause})."
            continue
        for own, error in zip(found, errors, strict=True):
            if not error < (1e-4 if own.dtype == torch.float32 else 0.03):
                faults[name] = f"The fused {name} kernel is wrong on {device}: off by {error:.3g} of the largest entry."
    return faults
