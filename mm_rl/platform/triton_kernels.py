"""CUDA's fused kernels, behind the signatures of `Kernels`. With TRITON_INTERPRET=1 they run on a CPU.

All compute in fp32 and round once. Row numbers have 64 bits, since a tensor may have more than 2**31 entries.
Row counts are not specialised, so a new micro-batch compiles nothing.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mm_rl.platform.kernels import EXCLUDED_LOGIT

_EXCLUDED = tl.constexpr(EXCLUDED_LOGIT)
_LOGITS_BLOCK = 4096
_TILE = 2048
"""The entries that one program of an element-wise kernel takes."""


@triton.jit
def _scaled_logits(row_start: tl.tensor, columns: tl.tensor, width: tl.constexpr, scale: float) -> tl.tensor:
    x = tl.load(row_start + columns, mask=columns < width, other=float("-inf")).to(tl.float32) * scale
    # Not `maximum`, which would hide a NaN.
    return tl.where(x < _EXCLUDED, _EXCLUDED, x)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["targets"])
def _statistics_kernel(
    logits: tl.tensor, targets: tl.tensor, out: tl.tensor, rows: int, stride: int, scale: float,
    width: tl.constexpr, block: tl.constexpr,
) -> None:  # fmt: skip
    """One program reads one row once, and rescales its sums whenever the maximum rises."""
    row = tl.program_id(0).to(tl.int64)
    start = logits + row * stride
    peak, mass, weighted = tl.full((), _EXCLUDED, tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    for first in range(0, width, block):
        x = _scaled_logits(start, first + tl.arange(0, block), width, scale)
        higher = tl.maximum(peak, tl.max(x, 0))
        shrink, terms = tl.exp(peak - higher), tl.exp(x - higher)
        weighted = shrink * (weighted + mass * (peak - higher)) + tl.sum(terms * (x - higher), 0)
        mass = shrink * mass + tl.sum(terms, 0)
        peak = higher
    target = tl.load(targets + row)
    owned = (target >= 0) & (target < width)
    tl.store(out + row, peak)
    tl.store(out + rows + row, mass)
    tl.store(out + 2 * rows + row, weighted)
    tl.store(out + 3 * rows + row, tl.where(owned, _scaled_logits(start, tl.where(owned, target, 0), width, scale), 0))


@triton.jit(do_not_specialize_on_alignment=["targets", "normalizers", "entropy", "d_logprobs", "d_entropy"])
def _gradients_kernel(
    logits: tl.tensor, targets: tl.tensor, normalizers: tl.tensor, entropy: tl.tensor, d_logprobs: tl.tensor,
    d_entropy: tl.tensor, stride: int, scale: float, width: tl.constexpr, block: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    start, d_chosen = logits + row * stride, tl.load(d_logprobs + row)
    log_p = _scaled_logits(start, columns, width, scale) - tl.load(normalizers + row)
    factor = d_chosen + tl.load(d_entropy + row) * (log_p + tl.load(entropy + row))
    gradient = tl.where(columns == tl.load(targets + row), d_chosen, 0) - tl.exp(log_p) * factor
    tl.store(start + columns, (gradient * scale).to(logits.dtype.element_ty), mask=columns < width)


def _logit_arguments(logits: Tensor, excluded: Tensor, temperature: float) -> dict[str, Any]:
    logits.index_fill_(1, excluded, -torch.inf)
    width = logits.shape[1]
    block = min(triton.next_power_of_2(width), _LOGITS_BLOCK)
    return {"stride": logits.stride(0), "scale": 1 / temperature, "width": width, "block": block, "num_warps": 8}


def logit_statistics(logits: Tensor, excluded: Tensor, temperature: float, targets: Tensor) -> Tensor:
    out, arguments = logits.new_empty(4, len(logits), dtype=torch.float32), (logits, excluded, temperature)
    _statistics_kernel[(len(logits),)](logits, targets.contiguous(), out, len(logits), **_logit_arguments(*arguments))
    return out


def logit_gradients(
    logits: Tensor,
    excluded: Tensor,
    temperature: float,
    targets: Tensor,
    normalizers: Tensor,
    entropy: Tensor,
    d_logprobs: Tensor,
    d_entropy: Tensor | None,
) -> Tensor:
    arguments = _logit_arguments(logits, excluded, temperature)
    by_row = targets, normalizers, entropy, d_logprobs, torch.zeros_like(entropy) if d_entropy is None else d_entropy
    grid = len(logits), triton.cdiv(arguments["width"], arguments["block"])
    _gradients_kernel[grid](logits, *(values.contiguous() for values in by_row), **arguments)
    return logits


@triton.jit(do_not_specialize=["rows"])
def _swiglu_kernel(
    both: tl.tensor, d_product: tl.tensor, out: tl.tensor, rows: int, stride: int, width: int,
    backward: tl.constexpr, tile_rows: tl.constexpr, tile_columns: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    column = tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)[None, :]
    inside, source = (row < rows) & (column < width), both + row * stride + column
    gate, up = tl.load(source, inside, 0).to(tl.float32), tl.load(source + width, inside, 0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    if backward:
        d = tl.load(d_product + row * width + column, inside, 0).to(tl.float32) * sigmoid
        target = out + row * 2 * width + column
        tl.store(target, (d * up * (1 + gate * (1 - sigmoid))).to(out.dtype.element_ty), inside)
        tl.store(target + width, (d * gate).to(out.dtype.element_ty), inside)
    else:
        tl.store(out + row * width + column, (gate * sigmoid * up).to(out.dtype.element_ty), inside)


def _dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _run_swiglu(both: Tensor, d_product: Tensor | None) -> Tensor:
    """The product, or with its gradient that of gate and up."""
    width, backward = both.shape[-1] // 2, d_product is not None
    out, flat = both.new_empty(*both.shape[:-1], 2 * width if backward else width), _dense_rows(both.flatten(0, -2))
    columns = min(triton.next_power_of_2(width), 512)
    if rows := len(flat):
        _swiglu_kernel[triton.cdiv(rows, _TILE // columns), triton.cdiv(width, columns)](
            flat, out if d_product is None else d_product.contiguous(), out, rows, flat.stride(0), width,
            backward, _TILE // columns, columns,
        )  # fmt: skip
    return out


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_and_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_and_up)
        return _run_swiglu(gate_and_up, None)

    @staticmethod
    def backward(ctx: Any, d_product: Tensor) -> Tensor:
        return _run_swiglu(ctx.saved_tensors[0], d_product)


@triton.jit(do_not_specialize=["rows", "count"])
def _rotary_kernel(
    heads: tl.tensor, cos: tl.tensor, sin: tl.tensor, out: tl.tensor, rows: int, count: int, token_stride: int,
    head_stride: int, sign: float, half: tl.constexpr, tile_rows: tl.constexpr, tile_columns: tl.constexpr,
) -> None:  # fmt: skip
    """A row is one of a token's `count` heads."""
    row = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    column, token = tl.arange(0, tile_columns)[None, :], row // count
    inside, angle = (row < rows) & (column < half), token * 2 * half + column
    source, target = heads + token * token_stride + row % count * head_stride + column, out + row * 2 * half + column
    first, second = tl.load(source, inside, 0).to(tl.float32), tl.load(source + half, inside, 0).to(tl.float32)
    c, s = tl.load(cos + angle, inside, 0).to(tl.float32), tl.load(sin + angle, inside, 0).to(tl.float32) * sign
    tl.store(target, (first * c - second * s).to(out.dtype.element_ty), inside)
    tl.store(target + half, (second * c + first * s).to(out.dtype.element_ty), inside)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
    heads, out, (tokens, _, count, size) = _dense_rows(heads), heads.new_empty(heads.shape), heads.shape
    columns = triton.next_power_of_2(size // 2)
    tile_rows = _TILE // (2 * columns)
    _rotary_kernel[(triton.cdiv(tokens * count, tile_rows),)](
        heads, cos.contiguous(), sin.contiguous(), out, tokens * count, count, heads.stride(0), heads.stride(2), sign,
        size // 2, tile_rows, columns,
    )  # fmt: skip
    return out


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(heads, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, d_rotated: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(d_rotated, cos, sin, -1.0), None, None


swiglu, rotary = _SwiGLU.apply, _Rotary.apply
