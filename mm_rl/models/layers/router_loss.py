"""The routers' balancing loss and z loss on one micro-batch. `training/balancing.py` works out their weights."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _Attach(torch.autograd.Function):
    """Passes `values` on, and gives `losses` a gradient when those get theirs. Only the last stage has a loss."""

    @staticmethod
    def forward(context: Any, values: Tensor, losses: Tensor, d_losses: Tensor) -> Tensor:
        context.d_losses = d_losses
        return values.view_as(values)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, context.d_losses, None


@dataclass(frozen=True)
class RouterLoss:
    """A run is a prompt, a response or the padding."""

    runs: Tensor
    """The run of each of this rank's tokens."""
    token_weights: Tensor
    """[runs]: the share of the mini-batch's tokens that one token stands for."""
    pair_weights: Tensor
    """[runs, runs]: what a route to an expert in the second adds to the cost of its probability in the first."""
    shares: Tensor | None
    """[this stage's layers, experts]: the shares of the whole mini-batch's routes, which replace `pair_weights`."""
    group: dist.ProcessGroup
    """The ranks that hold the micro-batch's tokens."""
    coefficients: Tensor
    """Of the balancing loss and the z loss."""
    values: Tensor
    """[this stage's layers, 2], which the routers fill with this rank's part of the two losses."""

    def attach(self, weights: Tensor, layer: int, logits: Tensor, chosen: Tensor) -> Tensor:
        """The router's `weights`, whose backward pass now includes that of the layer's losses."""
        experts, token_weights = logits.shape[1], self.token_weights.index_select(0, self.runs)
        if self.shares is None:
            places = (self.runs[:, None] * experts + chosen).flatten()
            counts = logits.new_zeros(len(self.pair_weights) * experts)
            counts.scatter_add_(0, places, logits.new_ones(len(places)))
            if self.group.size() > 1:
                dist.all_reduce(counts, group=self.group)
            costs = (self.pair_weights @ counts.view(-1, experts)).index_select(0, self.runs)
        else:
            costs = token_weights[:, None] * self.shares[layer]
        balancing, z_loss = experts * (logits.softmax(1) * costs).sum(), logits.logsumexp(1).square() @ token_weights
        losses = torch.stack([balancing, z_loss])
        self.values[layer] = losses.detach()
        return _Attach.apply(weights, losses, self.coefficients)
