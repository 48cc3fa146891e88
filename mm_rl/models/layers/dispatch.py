"""Taking tokens to their experts and back. A row is one token for one of its experts."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel.mappings import all_to_all
from torch import Tensor


class _Sorting:
    """The order by expert of n rows for each of T inputs, from their experts [T, n]."""

    def __init__(self, experts: Tensor) -> None:
        # Ascend sorts integers on its slow scalar cores.
        self.order = experts.flatten().float().argsort(stable=True)
        self._places = torch.empty_like(self.order)
        self._places.scatter_(0, self.order, torch.arange(len(self.order), device=experts.device))
        self._shape = experts.shape

    def spread(self, inputs: Tensor) -> Tensor:
        """[T, H] -> [T x n, H]"""
        return inputs.index_select(0, self.order // self._shape[1])

    def collect(self, rows: Tensor) -> Tensor:
        """[T x n, H] -> the sum of each input's rows [T, H]"""
        unsorted = rows.index_select(0, self._places)
        return unsorted if self._shape[1] == 1 else unsorted.unflatten(0, self._shape).sum(1)


class _Move(torch.autograd.Function):
    """Spreading and collecting are each other's backward pass. torch's own would add in bf16, in any order."""

    @staticmethod
    def forward(context: Any, values: Tensor, sorting: _Sorting, spreads: bool) -> Tensor:
        context.opposite = sorting.collect if spreads else sorting.spread
        return sorting.spread(values) if spreads else sorting.collect(values)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.opposite(gradient), None, None


class Dispatch:
    """One layer's routes in one pass. The ranks of the EP group use theirs together."""

    def __init__(self, chosen: Tensor, experts: int, group: dist.ProcessGroup) -> None:
        """`chosen` is each token's experts [T, top_k], among the `experts` of all ranks."""
        self._group, self._sorting, ranks = group, _Sorting(chosen), group.size()
        flat = chosen.flatten()
        counts = flat.new_zeros(experts).scatter_add_(0, flat, torch.ones_like(flat))
        if ranks > 1:
            arriving = torch.empty_like(counts)
            dist.all_to_all_single(arriving, counts, group=group)
            # The layer's one wait for the device: an all-to-all takes its sizes from the host.
            self._sent, self._received = torch.stack([counts, arriving]).view(2, ranks, -1).sum(2).tolist()
            row = torch.arange(sum(self._received), device=chosen.device)
            own_experts = torch.searchsorted(arriving.cumsum(0), row, right=True) % (experts // ranks)
            self._arrived, counts = _Sorting(own_experts[:, None]), arriving.view(ranks, -1).sum(0)
        self.ends = counts.cumsum(0)
        """Where the rows of each of this rank's experts end."""

    def rows(self, hidden: Tensor) -> Tensor:
        """This rank's tokens [T, H] -> the rows of this rank's experts [R, H]"""
        return self._send(_Move.apply(hidden, self._sorting, True))

    def weights(self, weights: Tensor) -> Tensor:
        """The router's weights [T, top_k] -> those of the rows [R, 1]"""
        return self._send(weights.reshape(-1, 1).index_select(0, self._sorting.order))

    def combine(self, rows: Tensor) -> Tensor:
        """[R, H] -> the sum over each token's experts [T, H]"""
        if self._group.size() > 1:
            rows = _Move.apply(rows, self._arrived, False)
            rows = all_to_all(self._group, rows, self._sent, self._received)
        return _Move.apply(rows, self._sorting, False)

    def _send(self, rows: Tensor) -> Tensor:
        if self._group.size() == 1:
            return rows
        rows = all_to_all(self._group, rows, self._received, self._sent)
        return _Move.apply(rows, self._arrived, True)
