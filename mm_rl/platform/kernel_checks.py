"""The check of fused kernels on the device against their portable forms in fp32 on the host."""

import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from mm_rl.platform.kernels import Kernels


@dataclass(frozen=True)
class KernelSizes:
    """On one rank. Kernels are compiled by size, so a run checks its own. The defaults are Qwen2.5-VL-7B's."""

    vocabulary: int = 152_064
    head_sizes: tuple[int, ...] = (128, 80)
    ffn_sizes: tuple[int, ...] = (18_944, 3_420)


class _Inputs:
    """The same random values for both sides: rounded to `dtype`, and held in `precision` on `device`."""

    def __init__(self, dtype: torch.dtype, device: torch.device, precision: torch.dtype) -> None:
        self._generator, self._dtype = torch.Generator().manual_seed(0), dtype
        self.device, self._precision = device, precision

    def noise(self, *shape: int, then: Callable[[Tensor], Tensor] = lambda values: values) -> Tensor:
        return then(torch.randn(shape, generator=self._generator)).to(self._dtype).to(self.device, self._precision)

    def with_gradients(self, output: Tensor, *trained: Tensor) -> list[Tensor]:
        return [output.detach(), *torch.autograd.grad(output, trained, self.noise(*output.shape))]


def _rms_norm(kernels: Kernels, inputs: _Inputs, _: KernelSizes) -> Iterator[Tensor]:
    hidden, weight = inputs.noise(7, 1, 128).requires_grad_(), inputs.noise(128).requires_grad_()
    # The epsilon is large enough to matter.
    yield from inputs.with_gradients(kernels.rms_norm(hidden, weight, 0.5), hidden, weight)


def _swiglu(kernels: Kernels, inputs: _Inputs, sizes: KernelSizes) -> Iterator[Tensor]:
    for size in sizes.ffn_sizes:
        both = inputs.noise(7, 1, 2 * size).requires_grad_()
        yield from inputs.with_gradients(kernels.swiglu(both), both)


def _rotary(kernels: Kernels, inputs: _Inputs, sizes: KernelSizes) -> Iterator[Tensor]:
    for size in sizes.head_sizes:
        cos, sin = (inputs.noise(7, 1, 1, size // 2, then=f).repeat(1, 1, 1, 2) for f in (torch.cos, torch.sin))
        # A slice, as Megatron's keys are.
        fused = inputs.noise(7, 1, 3, 3 * size).requires_grad_()
        yield from inputs.with_gradients(kernels.rotary(fused[..., size : 2 * size], cos, sin), fused)


def _logprobs(kernels: Kernels, inputs: _Inputs, sizes: KernelSizes) -> Iterator[Tensor]:
    width = sizes.vocabulary
    # A few tokens hold most of the mass, and a row's likeliest is excluded. Two targets are another rank's.
    logits = inputs.noise(4, width, then=lambda values: 3 * values)
    targets = torch.tensor([0, width - 1, -1, width], device=inputs.device)
    policy = logits[0, 1:-1].float().cpu().argmax()[None].to(inputs.device) + 1, 0.7, targets
    yield from kernels.logprobs.statistics(logits.clone(), *policy)
    normalizers = (logits.float() / 0.7).logsumexp(1)
    entropy, d_logprobs, d_entropy = inputs.noise(3, 4).float()
    for bonus in (d_entropy, None):
        yield kernels.logprobs.gradients(logits.clone(), *policy, normalizers, entropy, d_logprobs, bonus)


def _weight_gradient(kernels: Kernels, inputs: _Inputs, _: KernelSizes) -> Iterator[Tensor]:
    # Inside a larger buffer that already holds a gradient, as Megatron's does.
    buffer = inputs.noise(50, 64).float()
    for tokens in (37, 0, 1):
        kernels.weight_gradient(inputs.noise(tokens, 64), inputs.noise(tokens, 48), buffer[1:-1])
    yield buffer


_CASES = {
    "rms_norm": _rms_norm,
    "swiglu": _swiglu,
    "rotary": _rotary,
    "logprobs": _logprobs,
    "weight_gradient": _weight_gradient,
}


def kernel_faults(kernels: Kernels, device: torch.device, dtype: torch.dtype, sizes: KernelSizes) -> dict[str, str]:
    """What is wrong with each fused kernel that does not import, compile, run or agree, forward or backward."""
    faults = {}
    for name in kernels.fused:
        wanted = list(_CASES[name](Kernels(), _Inputs(dtype, torch.device("cpu"), torch.float32), sizes))
        try:
            found = [tensor.cpu() for tensor in _CASES[name](kernels, _Inputs(dtype, device, dtype), sizes)]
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
