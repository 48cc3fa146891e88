"""DeepStack: the outputs of some tower blocks, called levels, are added after the decoder's first layers.

The levels travel as Megatron's `context`, which each layer hands to the next. It is an input and an output of a
recomputed layer, so its gradient survives recompute. Without cross-attention, nothing else reads it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor, nn

_Output = tuple[Tensor, Tensor | None]
"""A layer's hidden states and context"""


def collect_levels(tower: TransformerBlock, blocks: Sequence[int]) -> None:
    """Makes the tower return [T, 1 + levels, hidden]: its own output, and then those of `blocks`."""
    for index in blocks:
        tower.layers[index].register_forward_hook(_keep_level)
    tower.layers[-1].register_forward_hook(_join_levels)


def add_levels(decoder: TransformerBlock, count: int) -> None:
    """Makes each of the first `count` layers add one level of the context [T, levels, hidden] to its output."""
    for layer in decoder.layers[:count]:
        layer.register_forward_hook(_add_level)


def _keep_level(_: nn.Module, __: Any, output: _Output) -> _Output:
    hidden, levels = output
    return hidden, torch.cat([hidden] if levels is None else [levels, hidden], dim=1)


def _join_levels(_: nn.Module, __: Any, output: _Output) -> _Output:
    hidden, levels = output
    return output if levels is None else (torch.cat([hidden, levels], dim=1), None)


def _add_level(_: nn.Module, __: Any, output: _Output) -> _Output:
    hidden, levels = output
    if levels is None:
        return output
    return hidden + levels[:, :1], levels[:, 1:] if levels.shape[1] > 1 else None
