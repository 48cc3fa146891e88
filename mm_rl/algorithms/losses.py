"""Per-token loss terms."""

import torch
from torch import Tensor


def token_log_ratios(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    # The bound only keeps the exponential finite.
    return (logprobs - old_logprobs).clamp(-20, 20)


def sequence_log_ratios(logprobs: Tensor, old_logprobs: Tensor, samples: Tensor, lengths: Tensor) -> Tensor:
    """GSPO: each token has its sample's mean log-ratio as value, and its own gradient.

    `samples` [L] indexes `lengths`, and holds whole samples.
    """
    means = torch.zeros_like(lengths).index_add_(0, samples, (logprobs - old_logprobs).detach()) / lengths
    return (means[samples] + (logprobs - logprobs.detach())).clamp(max=10)


def clipped_policy_loss(
    log_ratios: Tensor, advantages: Tensor, ratio_range: tuple[float, float], dual_clip: float | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss of each token, whether its clip is active, and whether its dual clip is. All tensors are [L]."""
    ratio = log_ratios.exp()
    free, clipped = -advantages * ratio, -advantages * ratio.clamp(*ratio_range)
    is_clipped = clipped > free
    loss = torch.where(is_clipped, clipped, free)
    if dual_clip is None:
        return loss, is_clipped, torch.zeros_like(is_clipped)
    is_capped = (advantages < 0) & (ratio > dual_clip)
    return torch.where(is_capped, -advantages * dual_clip, loss), is_clipped, is_capped


def importance_weights(logprobs: Tensor, rollout_logprobs: Tensor, cap: float) -> Tensor:
    """Makes up for the samples being the engine's and not the trainer's, at a bounded variance."""
    return (logprobs.detach() - rollout_logprobs).clamp(-20, 20).exp().clamp(max=cap)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor, estimator: str) -> Tensor:
    if estimator.endswith("+"):
        # k2's gradient is that of the true divergence.
        unbiased = kl_estimate(logprobs, reference_logprobs, "k2")
        return kl_estimate(logprobs, reference_logprobs, estimator[:-1]).detach() + (unbiased - unbiased.detach())
    difference = reference_logprobs - logprobs
    match estimator:
        case "kl" | "k1":
            return -difference
        case "abs":
            return difference.abs()
        case "mse" | "k2":
            return difference.square() / 2
        case "low_var_kl" | "k3":
            difference = difference.clamp(-20, 20)
            return (difference.expm1() - difference).clamp(-10, 10)
    raise ValueError(f"Unknown KL estimator {estimator!r}")
