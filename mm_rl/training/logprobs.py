"""Log-probs and entropy from hidden states, with the vocabulary split over the TP ranks.

Logits exist for one chunk of positions at a time and are computed again in the backward pass, so
their memory does not grow with the response length.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Finite, so that probability times logit is 0 and not NaN.
_NEVER = -1e30


@dataclass(frozen=True)
class Distribution:
    """The policy's definition: softmax of logits over temperature, without the excluded ids."""

    temperature: float
    first_id: int
    """The id of this rank's first row."""
    excluded: Tensor
    """This rank's banned and padding rows."""
    group: dist.ProcessGroup | None
    """None without tensor parallelism."""
    chunk_logits: int

    def logits(self, hidden: Tensor, head: Tensor) -> Tensor:
        logits = (hidden @ head.T).float()
        return (logits if self.temperature == 1 else logits.div_(self.temperature)).index_fill_(
            1, self.excluded, _NEVER
        )

    def reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        if self.group is not None:
            dist.all_reduce(tensor, op, self.group)
        return tensor


def _chunks(hidden: Tensor, head: Tensor, policy: Distribution) -> list[slice]:
    rows = max(policy.chunk_logits // len(head), 1)
    return [slice(start, start + rows) for start in range(0, len(hidden), rows)]


class _TokenLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, policy: Distribution) -> tuple[Tensor, Tensor]:
        local = targets[:, None] - policy.first_id
        owned, local = (local >= 0) & (local < len(head)), local.clamp(0, len(head) - 1)
        logprobs, entropy, normalizers = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(3))
        for chunk in _chunks(hidden, head, policy):
            logits = policy.logits(hidden[chunk], head)
            peak = policy.reduce(logits.amax(1), dist.ReduceOp.MAX)
            logits -= peak[:, None]
            chosen, mass = (logits.gather(1, local[chunk]) * owned[chunk]).squeeze(1), logits.exp()
            total, chosen, weighted = policy.reduce(torch.stack([mass.sum(1), chosen, logits.mul_(mass).sum(1)]))
            logprobs[chunk], entropy[chunk] = chosen - total.log(), total.log() - weighted / total
            normalizers[chunk] = peak + total.log()
        ctx.save_for_backward(hidden, head, local, owned, normalizers, entropy)
        ctx.policy = policy
        ctx.set_materialize_grads(False)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, head, local, owned, normalizers, entropy = ctx.saved_tensors
        policy: Distribution = ctx.policy
        d_hidden = torch.empty_like(hidden)
        d_head = torch.zeros_like(head, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for chunk in _chunks(hidden, head, policy):
            log_p = policy.logits(hidden[chunk], head).sub_(normalizers[chunk, None])
            factor = -d_logprobs[chunk, None]
            if d_entropy is not None:
                factor = factor - d_entropy[chunk, None] * (log_p + entropy[chunk, None])
            d_logits = log_p.exp_().mul_(factor).scatter_add_(1, local[chunk], d_logprobs[chunk, None] * owned[chunk])
            d_logits = d_logits.div_(policy.temperature).to(hidden.dtype)
            d_hidden[chunk] = d_logits @ head
            if d_head is not None:
                d_head += d_logits.T @ hidden[chunk]
        d_head = None if d_head is None else d_head.to(head.dtype)
        return policy.reduce(d_hidden) if len(hidden) else d_hidden, d_head, None, None


def token_logprobs(hidden: Tensor, head: Tensor, targets: Tensor, policy: Distribution) -> tuple[Tensor, Tensor]:
    """hidden [L, H], head [vocabulary / TP, H], targets [L] -> fp32 log-probs [L] and entropies [L]"""
    return _TokenLogProbs.apply(hidden, head, targets, policy)


def logprobs_across(
    group: dist.ProcessGroup, hidden: Tensor, predictors: Tensor, head: Tensor, targets: Tensor, policy: Distribution
) -> tuple[Tensor, Tensor]:
    """At the `predictors` [L] of a sequence of which each rank of the group has a run, hidden [T / CP, H].

    Every rank gets all L values, since a loss may need whole samples, but gradients only through its own.
    """
    if group.size() == 1:
        return token_logprobs(hidden.index_select(0, predictors), head, targets, policy)
    (own,) = (predictors // len(hidden) == group.rank()).nonzero(as_tuple=True)
    values = token_logprobs(hidden.index_select(0, predictors[own] % len(hidden)), head, targets[own], policy)
    whole = values[0].new_zeros(2, len(predictors)).index_copy_(1, own, torch.stack(values).detach())
    if len(predictors):
        dist.all_reduce(whole, group=group)
    return whole[0].index_copy(0, own, values[0]), whole[1].index_copy(0, own, values[1])
