"""Log-probs and entropy from hidden states, with the vocabulary split over the TP ranks.

Logits exist for one chunk of positions at a time and are computed again in the backward pass, so
their memory does not grow with the response length.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mm_rl.config.roles import ActorConfig
from mm_rl.models.architecture import Architecture
from mm_rl.platform.kernels import Kernels
from mm_rl.platform.memory import CHUNK_LOGITS


@dataclass(frozen=True)
class Distribution:
    """The policy's definition: softmax of logits over temperature, without the excluded ids."""

    temperature: float
    first_id: int
    """The id of this rank's first row."""
    excluded: Tensor
    """This rank's banned and padding rows."""
    group: dist.ProcessGroup | None
    """The TP group, or None without tensor parallelism."""
    chunk_logits: int = CHUNK_LOGITS["cpu"]
    kernels: Kernels = field(default_factory=Kernels)

    def chunks(self, hidden: Tensor, head: Tensor) -> list[slice]:
        rows = max(self.chunk_logits // len(head), 1)
        return [slice(start, start + rows) for start in range(0, len(hidden), rows)]

    def reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        if self.group is not None and tensor.numel():
            dist.all_reduce(tensor, op, self.group)
        return tensor


class _TokenLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, policy: Distribution) -> tuple[Tensor, Tensor]:
        columns, statistics = targets - policy.first_id, hidden.new_empty(4, len(hidden), dtype=torch.float32)
        for chunk in policy.chunks(hidden, head):
            statistics[:, chunk] = policy.kernels.logprobs.statistics(
                hidden[chunk] @ head.T, policy.excluded, policy.temperature, columns[chunk]
            )
        # The ranks reduce once for all chunks, after rescaling their sums to the common maximum.
        own_peak, mass, weighted, chosen = statistics
        peak = policy.reduce(own_peak.clone(), dist.ReduceOp.MAX)
        shift = own_peak - peak
        moved = [mass * shift.exp(), (weighted + mass * shift) * shift.exp(), chosen]
        mass, weighted, chosen = policy.reduce(torch.stack(moved))
        entropy = mass.log() - weighted / mass
        ctx.save_for_backward(hidden, head, columns, peak + mass.log(), entropy)
        ctx.policy = policy
        ctx.set_materialize_grads(False)
        return chosen - peak - mass.log(), entropy

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, head, columns, normalizers, entropy = ctx.saved_tensors
        policy: Distribution = ctx.policy
        kernels, trained, d_hidden = policy.kernels, ctx.needs_input_grad[1], torch.empty_like(hidden)
        in_place = trained and "weight_gradient" in kernels.fused
        d_head = head.main_grad if in_place else torch.zeros_like(head, dtype=torch.float32) if trained else None
        for chunk in policy.chunks(hidden, head):
            d_logits = kernels.logprobs.gradients(
                hidden[chunk] @ head.T, policy.excluded, policy.temperature, columns[chunk], normalizers[chunk],
                entropy[chunk], d_logprobs[chunk], None if d_entropy is None else d_entropy[chunk],
            )  # fmt: skip
            d_hidden[chunk] = d_logits @ head
            if d_head is not None:
                kernels.weight_gradient(hidden[chunk], d_logits, d_head)
            del d_logits
        d_head = _placeholder_gradient(head) if in_place else None if d_head is None else d_head.to(head.dtype)
        return policy.reduce(d_hidden), d_head, None, None


def _placeholder_gradient(head: Any) -> Tensor | None:
    """What autograd gets for the head once its true gradient is in `main_grad`."""
    # Megatron's mark of a head that is also this stage's embedding, whose gradient is still to come.
    if getattr(head, "zero_out_wgrad", False):
        return None
    # As in Megatron's fused layers: without a tensor, the DDP's hook would run on another thread.
    head.grad_added_to_main_grad = True
    return torch.empty_like(head)


def token_logprobs(hidden: Tensor, head: Tensor, targets: Tensor, policy: Distribution) -> tuple[Tensor, Tensor]:
    """hidden [L, H], head [vocabulary / TP, H], targets [L] -> fp32 log-probs [L] and entropies [L]"""
    return _TokenLogProbs.apply(hidden, head, targets, policy)


class LogProbHead:
    """The `Head` that gives each target's log-prob, and the entropy at its position."""

    outputs: tuple[str, ...] = ("logprobs", "entropy")

    def __init__(self, config: ActorConfig, model: Architecture, kernels: Kernels, device: torch.device) -> None:
        # Imported here, since the functions above also run without Megatron.
        from megatron.core import parallel_state as state

        self._context, tp_group = state.get_context_parallel_group(), state.get_tensor_model_parallel_group()
        rows = -(-model.vocabulary // config.layout.tp)
        first, excluded = rows * tp_group.rank(), (*model.banned_ids, *range(model.vocabulary, rows * config.layout.tp))
        own = torch.tensor([n - first for n in excluded if 0 <= n - first < rows], dtype=torch.long, device=device)
        group = tp_group if config.layout.tp > 1 else None
        self.distribution = Distribution(config.sampling.temperature, first, own, group, config.chunk_logits, kernels)

    def __call__(self, module: Any, hidden: Tensor, predictors: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Every CP rank gets all L values, since a loss may need whole samples, but gradients only through its own."""
        group, head, policy = self._context, module.shared_embedding_or_output_weight(), self.distribution
        if group.size() == 1:
            values = token_logprobs(hidden.index_select(0, predictors), head, targets, policy)
        else:
            (own,) = (predictors // len(hidden) == group.rank()).nonzero(as_tuple=True)
            values = token_logprobs(hidden.index_select(0, predictors[own] % len(hidden)), head, targets[own], policy)
            whole = values[0].new_zeros(2, len(predictors)).index_copy_(1, own, torch.stack(values).detach())
            if len(predictors):
                dist.all_reduce(whole, group=group)
            values = whole[0].index_copy(0, own, values[0]), whole[1].index_copy(0, own, values[1])
        return dict(zip(self.outputs, values, strict=True))
