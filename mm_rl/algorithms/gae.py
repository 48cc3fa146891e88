"""PPO with a critic: generalised advantage estimation, and the critic's loss. All tensors are [L], one per token."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from mm_rl.algorithms.losses import Reduction
from mm_rl.algorithms.per_sample import discounted_sums, is_last

if TYPE_CHECKING:
    from torch import Tensor


def gae(rewards: Tensor, values: Tensor, samples: Tensor, gamma: float, lam: float) -> Tensor:
    """The advantages before whitening. The tokens are the model's own, so an observation's are stepped over."""
    next_values = values.roll(-1).masked_fill(is_last(samples), 0)
    return discounted_sums(rewards + gamma * next_values - values, samples, gamma * lam)


class ValueLoss:
    """The critic's clipped squared error. A response without a score has no return to learn."""

    def __init__(self, clip: float) -> None:
        self._clip, self.needs = clip, frozenset({"old_values", "returns", "scored"})
        self.statistics: dict[str, Reduction] = {
            "critic/vf_loss": "as_loss",
            "critic/vf_clipfrac": "over_all",
            "critic/vpred_mean": "over_all",
        }

    def __call__(self, tokens: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        values, old, returns = tokens["values"], tokens["old_values"], tokens["returns"]
        free = (values - returns).square()
        clipped = (values.clamp(old - self._clip, old + self._clip) - returns).square()
        loss = clipped.where(clipped > free, free) / 2 * tokens["scored"]
        return loss, dict(zip(self.statistics, (loss, (clipped > free) * tokens["scored"], values), strict=True))
