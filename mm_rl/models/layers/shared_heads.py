"""Tensor parallelism above the number of key/value heads, where several ranks attend with a copy of one head.

Each of those ranks holds a slice of the head's weights, and they exchange their slices of its keys and values. The
backward pass sums the copies' gradients. No weight is held twice, so the gradient's norm counts each once.
"""

from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.tensor_parallel.mappings import all_gather_last_dim_from_tensor_parallel_region
from megatron.core.transformer import TransformerConfig
from torch import Tensor


class SharedHeadsQKV(ColumnParallelLinear):
    """Megatron is told that each rank has a key/value head, and this layer's outputs make that true."""

    def __init__(self, inputs: int, outputs: int, *, config: TransformerConfig, **options: Any) -> None:
        repeated = 2 * (config.num_query_groups - config.kv_heads) * config.kv_channels
        super().__init__(inputs, outputs - repeated, config=config, **options)
        self._copies = config.num_query_groups // config.kv_heads
        # A hook, so that LoRA's hook can add to the slices first.
        self.register_forward_hook(SharedHeadsQKV._complete_head)

    def _complete_head(self, _: Any, result: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        """[..., queries, a slice of the key, a slice of the value] -> [..., queries, key, value]"""
        outputs, width = result[0], self.config.kv_channels // self._copies
        queries, own = outputs.split([outputs.shape[-1] - 2 * width, 2 * width], -1)
        everything = all_gather_last_dim_from_tensor_parallel_region(own.contiguous(), self.tp_group)
        head = everything.unflatten(-1, (-1, self._copies, 2, width)).select(-4, self.tp_group.rank() // self._copies)
        return torch.cat([queries, head.transpose(-3, -2).flatten(-3)], -1), result[1]
