"""Rollout correction: importance weights and rejection masks for the train-rollout mismatch.

All tensors are [L]. `log_ratios` are the actor's log-probs minus the rollout's, without gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from mm_rl.algorithms.per_sample import sample_mean, sample_sum
from mm_rl.config.settings.learning import LossSettings

if TYPE_CHECKING:
    from torch import Tensor

STATISTICS: dict[str, Callable[[Tensor], Tensor]] = {
    "k1": lambda log_ratios: -log_ratios,
    "k2": lambda log_ratios: log_ratios.square() / 2,
    "k3": lambda log_ratios: log_ratios.expm1() - log_ratios,
}
"""Estimators of the KL divergence from the rollout policy to the actor's."""


def importance_weights(log_ratios: Tensor, samples: Tensor, settings: LossSettings) -> tuple[Tensor, Tensor]:
    """Each token's weight before normalisation, and whether the cap or the bounds changed it."""
    if settings.importance_level == "sequence":
        log_ratios = sample_sum(log_ratios, samples)
    ratios = log_ratios.clamp(-20, 20).exp()
    if settings.importance_bounds:
        low, high = settings.importance_bounds
        outside = (ratios < low) | (ratios > high)
        return ratios * ~outside, outside
    return ratios.clamp(max=settings.weight_cap), ratios > settings.weight_cap


def rejected_tokens(log_ratios: Tensor, samples: Tensor, settings: LossSettings) -> Tensor:
    """Whether each token fails any of the masks. A NaN fails none, so that its step is skipped with a warning."""
    failures = log_ratios.new_zeros(len(log_ratios))
    for name, bounds in settings.rejection_masks.items():
        scope, _, statistic = name.rpartition("_")
        values = STATISTICS[statistic](log_ratios.clamp(-20, 20))
        if scope in ("seq_sum", "seq_mean"):
            values = (sample_sum if scope == "seq_sum" else sample_mean)(values, samples)
        fails = (values.exp() < bounds[0]) | (values.exp() > bounds[1]) if statistic == "k1" else values > bounds[0]
        failures += sample_sum(fails, samples) if scope == "seq_max" else fails
    return failures > 0
