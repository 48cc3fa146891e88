"""The grouped product, in which each expert's matrix multiplies its own rows, and its portable form.

The rows are sorted by expert. `ends` is int64 [E] on the device, and says where each expert's rows end.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class GroupedKernels(NamedTuple):
    """Neither is called without rows, but any expert may have none."""

    product: Callable[[Tensor, Tensor, Tensor], Tensor]
    """rows [R, K], matrices [E, K, N], which may be a transposed view, and ends -> [R, N]"""
    gradient: Callable[[Tensor, Tensor, Tensor], Tensor]
    """left [R, M], right [R, N] and ends -> [E, M, N]: for each expert, its rows of left, transposed, times right's"""


class _Tiles:
    """The rows in tiles of one height, each of which holds rows of one expert and zeros.

    At the mean height 2E - 1 tiles always suffice, so no size depends on the counts and the host never reads them.
    """

    def __init__(self, rows: int, ends: Tensor) -> None:
        experts = len(ends)
        self._count, self._height = 2 * experts - 1, -(-rows // experts)
        sizes = ends - torch.cat([ends.new_zeros(1), ends[:-1]])
        tiles = (sizes + self._height - 1) // self._height
        tile_ends = tiles.cumsum(0)
        tile, row = (torch.arange(count, device=ends.device) for count in (self._count, rows))
        self.owners = torch.searchsorted(tile_ends, tile, right=True).clamp(max=experts - 1)
        shifts = (tile_ends - tiles) * self._height - (ends - sizes)
        self.places = row + shifts.index_select(0, torch.searchsorted(ends, row, right=True))

    def of(self, rows: Tensor) -> Tensor:
        """[R, K] -> [tiles, height, K]"""
        tiled = rows.new_zeros(self._count * self._height, rows.shape[1]).index_copy_(0, self.places, rows)
        return tiled.view(self._count, self._height, -1)


def _tiled_product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    tiles = _Tiles(len(rows), ends)
    # Copied in the order of their memory, which is several times faster than transposing them.
    transposed = not matrices.is_contiguous()
    copies = (matrices.mT if transposed else matrices).index_select(0, tiles.owners)
    return torch.bmm(tiles.of(rows), copies.mT if transposed else copies).flatten(0, 1).index_select(0, tiles.places)


def _tiled_gradient(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    tiles = _Tiles(len(left), ends)
    by_tile = torch.bmm(tiles.of(left).mT, tiles.of(right))
    return by_tile.new_zeros(len(ends), *by_tile.shape[1:]).index_add_(0, tiles.owners, by_tile)


PORTABLE_GROUPED = GroupedKernels(_tiled_product, _tiled_gradient)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weights: Tensor, ends: Tensor, kernels: GroupedKernels) -> Tensor:
        context.save_for_backward(rows if context.needs_input_grad[1] else None, weights, ends)
        context.kernels = kernels
        return kernels.product(rows, weights.mT, ends) if len(rows) else rows.new_empty(0, weights.shape[1])

    @staticmethod
    def backward(context: Any, d_outputs: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        (rows, weights, ends), d_outputs = context.saved_tensors, d_outputs.contiguous()
        if not len(d_outputs):
            d_weights = None if rows is None else torch.zeros_like(weights)
            return d_outputs.new_empty(0, weights.shape[2]), d_weights, None, None
        d_rows = context.kernels.product(d_outputs, weights, ends)
        return d_rows, None if rows is None else context.kernels.gradient(d_outputs, rows, ends), None, None


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor, kernels: GroupedKernels) -> Tensor:
    """rows [R, inputs] and weights [E, outputs, inputs] -> [R, outputs], with gradients"""
    return _GroupedLinear.apply(rows, weights, ends, kernels)
