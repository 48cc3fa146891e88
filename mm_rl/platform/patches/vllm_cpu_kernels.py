"""eager_cpu_kernels: vLLM ships CPU kernels for RMSNorm and rotary, but leaves those layers to torch.compile.

In eager mode each is then a dozen small operations, which cost as much as a small model's products.
"""

import functools
from typing import Any

import torch
from torch import Tensor


def eager_cpu_kernels(model: Any) -> None:
    from vllm.model_executor.layers.layernorm import RMSNorm
    from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding

    for layer in model.modules():
        if type(layer) is RMSNorm and layer.has_weight and layer.variance_size_override is None:
            layer.forward = functools.partial(_rms_norm, layer)
        elif type(layer) is MRotaryEmbedding and not layer.mrope_interleaved:
            layer.forward = rotary = _ThreeAxisRotary(layer)
            model.register_forward_pre_hook(rotary.forget)


def _rms_norm(layer: Any, hidden: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
    hidden = hidden.contiguous()
    if residual is None:
        torch.ops._C.rms_norm(normed := torch.empty_like(hidden), hidden, layer.weight, layer.variance_epsilon)
        return normed
    torch.ops._C.fused_add_rms_norm(hidden, residual, layer.weight, layer.variance_epsilon)
    return hidden, residual


class _ThreeAxisRotary:
    """The kernel knows one axis. It is given a table with a row for each token, which all layers of a step share."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._axis_of_column = torch.arange(3).repeat_interleave(torch.tensor(layer.mrope_section)).repeat(2)
        self._rows_and_table: tuple[Tensor, Tensor] | None = None

    def forget(self, *_: Any) -> None:
        self._rows_and_table = None

    def __call__(self, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        layer = self._layer
        if self._rows_and_table is None:
            by_column = positions.expand(3, -1)[self._axis_of_column].T
            self._rows_and_table = torch.arange(len(query)), layer.cos_sin_cache.gather(0, by_column).to(query.dtype)
        rows, table = self._rows_and_table
        torch.ops._C.rotary_embedding(rows, query, key, layer.head_size, table, layer.is_neox_style)
        return query, key
