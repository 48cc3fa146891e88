"""Per-token loss terms."""

import torch
from torch import Tensor


def clipped_policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, ratio_range: tuple[float, float]
) -> tuple[Tensor, Tensor]:
    """The loss of each token, and whether its clip is active. All tensors are [L]."""
    # The bound only keeps the exponential finite.
    ratio = (logprobs - old_logprobs).clamp(-20, 20).exp()
    free, clipped = -advantages * ratio, -advantages * ratio.clamp(*ratio_range)
    is_clipped = clipped > free
    return torch.where(is_clipped, clipped, free), is_clipped


def importance_weights(logprobs: Tensor, engine_logprobs: Tensor, cap: float) -> Tensor:
    """Makes up for the samples being the engine's and not the trainer's, at a bounded variance."""
    return (logprobs.detach() - engine_logprobs).clamp(-20, 20).exp().clamp(max=cap)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor, estimator: str) -> Tensor:
    difference = reference_logprobs - logprobs
    match estimator:
        case "kl":
            return -difference
        case "abs":
            return difference.abs()
        case "mse":
            return difference.square() / 2
        case "low_var_kl":
            difference = difference.clamp(-20, 20)
            return (difference.expm1() - difference).clamp(-10, 10)
    raise ValueError(f"Unknown KL estimator {estimator!r}")
