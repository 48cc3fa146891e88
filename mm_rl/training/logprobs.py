"""Log-probs and entropy from hidden states, with the vocabulary split over the TP ranks.

Logits exist for one chunk of positions at a time and are computed again in the backward pass, so
their memory does not grow with the response length.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mm_rl.config.roles import ActorConfig
from mm_rl.models.architecture import Architecture
from mm_rl.platform.kernels import EXCLUDED_LOGIT, Kernels, owned_columns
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
        several = statistics.new_empty(columns.shape) if columns.ndim > 1 else None
        for chunk in policy.chunks(hidden, head):
            if several is None:
                statistics[:, chunk] = policy.kernels.logprobs.statistics(
                    hidden[chunk] @ head.T, policy.excluded, policy.temperature, columns[chunk]
                )
            else:
                statistics[:, chunk], several[chunk] = _of_several(policy, hidden[chunk] @ head.T, columns[chunk])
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
        if several is not None:
            return policy.reduce(several) - (peak + mass.log())[:, None], entropy
        return chosen - peak - mass.log(), entropy

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, head, columns, normalizers, entropy = ctx.saved_tensors
        policy: Distribution = ctx.policy
        kernels, trained, d_hidden = policy.kernels, ctx.needs_input_grad[1], torch.empty_like(hidden)
        in_place = trained and "weight_gradient" in kernels.fused
        d_head = head.main_grad if in_place else torch.zeros_like(head, dtype=torch.float32) if trained else None
        gradients = kernels.logprobs.gradients if columns.ndim == 1 else partial(_gradients_of_several, kernels)
        for chunk in policy.chunks(hidden, head):
            d_logits = gradients(
                hidden[chunk] @ head.T, policy.excluded, policy.temperature, columns[chunk], normalizers[chunk],
                entropy[chunk], d_logprobs[chunk], None if d_entropy is None else d_entropy[chunk],
            )  # fmt: skip
            d_hidden[chunk] = d_logits @ head
            if d_head is not None:
                kernels.weight_gradient(hidden[chunk], d_logits, d_head)
            del d_logits
        d_head = _placeholder_gradient(head) if in_place else None if d_head is None else d_head.to(head.dtype)
        return policy.reduce(d_hidden), d_head, None, None


def _of_several(policy: Distribution, logits: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """For targets [R, K]: the kernel's statistics, and the scaled logits of the targets that this rank has."""
    places, owned = owned_columns(columns, logits.shape[1])
    chosen, first = logits.gather(1, places).float() * owned / policy.temperature, columns[:, 0].contiguous()
    return policy.kernels.logprobs.statistics(logits, policy.excluded, policy.temperature, first), chosen


def _gradients_of_several(
    kernels: Kernels,
    logits: Tensor,
    excluded: Tensor,
    temperature: float,
    columns: Tensor,
    normalizers: Tensor,
    entropy: Tensor,
    d_logprobs: Tensor,
    d_entropy: Tensor | None,
) -> Tensor:
    """The logits' gradient for targets [R, K]. In fp32, since its two terms cancel as a student nears its teacher."""
    # With no target on this rank, the kernel gives the normaliser's term alone.
    nowhere = torch.full_like(normalizers, -1, dtype=columns.dtype)
    d_logits = kernels.logprobs.gradients(
        logits.float(), excluded, temperature, nowhere, normalizers, entropy, d_logprobs.sum(1), d_entropy
    )
    places, owned = owned_columns(columns, logits.shape[1])
    return d_logits.scatter_add_(1, places, d_logprobs * owned / temperature).to(logits.dtype)


def _placeholder_gradient(head: Any) -> Tensor | None:
    """What autograd gets for the head once its true gradient is in `main_grad`."""
    # Megatron's mark of a head that is also this stage's embedding, whose gradient is still to come.
    if getattr(head, "zero_out_wgrad", False):
        return None
    # As in Megatron's fused layers: without a tensor, the DDP's hook would run on another thread.
    head.grad_added_to_main_grad = True
    return torch.empty_like(head)


def token_logprobs(hidden: Tensor, head: Tensor, targets: Tensor, policy: Distribution) -> tuple[Tensor, Tensor]:
    """hidden [L, H], head [vocabulary / TP, H], targets [L] or [L, K] -> their fp32 log-probs, and entropies [L]"""
    return _TokenLogProbs.apply(hidden, head, targets, policy)


def likeliest_tokens(hidden: Tensor, head: Tensor, count: int, policy: Distribution) -> tuple[Tensor, Tensor]:
    """hidden [L, H] -> the ids [L, count] of the likeliest tokens, and their log-probs. There is no gradient."""
    kept = min(count, len(head))
    # Each TP rank's best logits, their ids, and its log-sum-exp. fp32 holds any id exactly.
    own = hidden.new_empty(len(hidden), 2 * kept + 1, dtype=torch.float32)
    for chunk in policy.chunks(hidden, head):
        logits = (hidden[chunk] @ head.T).float().div_(policy.temperature)
        best, columns = logits.index_fill_(1, policy.excluded, EXCLUDED_LOGIT).topk(kept)
        own[chunk] = torch.cat([best, (columns + policy.first_id).float(), logits.logsumexp(1, keepdim=True)], 1)
    parts = [own] if policy.group is None else [torch.empty_like(own) for _ in range(policy.group.size())]
    if policy.group is not None and len(own):
        dist.all_gather(parts, own, policy.group)
    logits, ids, masses = (part.flatten(1) for part in torch.stack(parts, 1).split([kept, kept, 1], 2))
    best, places = logits.topk(count)
    return ids.gather(1, places), best - masses.logsumexp(1, keepdim=True)


def policy_distribution(
    config: ActorConfig, model: Architecture, kernels: Kernels, device: torch.device, actor: Architecture | None = None
) -> Distribution:
    """The model's distribution. Given an `actor`, a teacher's: at temperature 1, over what that actor may write."""
    # Imported here, since the functions above also run without Megatron.
    from megatron.core import parallel_state

    tp, tp_group, writer = config.layout.tp, parallel_state.get_tensor_model_parallel_group(), actor or model
    rows = -(-model.vocabulary // tp)
    first, usable = rows * tp_group.rank(), min(model.vocabulary, writer.vocabulary)
    excluded = (*writer.banned_ids, *range(usable, rows * tp))
    own = torch.tensor([n - first for n in excluded if 0 <= n - first < rows], dtype=torch.long, device=device)
    temperature = 1.0 if actor else config.sampling.temperature
    return Distribution(temperature, first, own, tp_group if tp > 1 else None, config.chunk_logits, kernels)


class LogProbHead:
    """The `Head` that gives each target's log-prob, and the entropy at its position.

    Given `candidates` [slots, K], which are further ids for each token, it also gives their log-probs.
    """

    def __init__(self, distribution: Distribution, candidates: Tensor | None = None) -> None:
        self.distribution, self._candidates = distribution, candidates
        self.outputs: dict[str, tuple[int, ...]] = {"logprobs": (), "entropy": ()}
        if candidates is not None:
            self.outputs["top_logprobs"] = candidates.shape[1:]

    def __call__(self, module: Any, hidden: Tensor, targets: Tensor, slots: Tensor) -> dict[str, Tensor]:
        head = module.shared_embedding_or_output_weight()
        if self._candidates is None:
            return dict(zip(self.outputs, token_logprobs(hidden, head, targets, self.distribution), strict=True))
        ids = torch.cat([targets[:, None], self._candidates[slots].long()], 1)
        logprobs, entropy = token_logprobs(hidden, head, ids, self.distribution)
        return {"logprobs": logprobs[:, 0], "entropy": entropy, "top_logprobs": logprobs[:, 1:]}
