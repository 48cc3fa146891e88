"""Per-token loss terms, and the weights that sum them to a mini-batch's loss."""

from collections.abc import Sequence

import numpy as np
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


def token_weights(loss_tokens: Sequence[int], token_level: bool) -> np.ndarray:
    """The weight of one token of each sample, given the token counts of a whole mini-batch."""
    counts = np.asarray(loss_tokens, np.float64)
    if token_level:
        return np.full_like(counts, 1 / max(counts.sum(), 1))
    return 1 / (np.maximum(counts, 1) * max(np.count_nonzero(counts), 1))
