"""The losses, listed in `LOSSES`, and their per-token terms. torch is not imported, so that the planner stays light."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np

from mm_rl.config.settings.learning import Aggregation, LossSettings

if TYPE_CHECKING:
    from torch import Tensor

Reduction = Literal["as_loss", "over_all", "over_computed"]
"""A statistic is summed with the loss's token weights. The last two then divide by the weight of all tokens, to which
skipped samples add zeros, or by that of the computed tokens alone."""

_DEFAULT_IMPORTANCE_CAP = 2.0


class Loss(Protocol):
    needs: frozenset[str]
    """The fields of the `TokenBatch` that the loss reads. "old_logprobs" and "ref_logprobs" cost a pass each."""
    skips_zero_advantage: bool
    """Whether a sample without advantage adds nothing to the loss, so that no pass need run on it."""
    statistics: dict[str, Reduction]
    """The metrics to report. They are declared because only the last pipeline stage calls the loss."""

    def __call__(self, tokens: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """The head's outputs and the needed fields -> the loss and statistics. All tensors are [L], one per token."""


class PolicyLoss:
    """PPO's clipped loss, with the importance weights, entropy bonus and KL term that the settings ask for."""

    def __init__(self, settings: LossSettings, stale: bool, sequence_level: bool = False) -> None:
        self._settings, self._sequence_level = settings, sequence_level
        self._old = "rollout_logprobs" if settings.rollout_as_old else "old_logprobs"
        self._cap = settings.importance_cap or (_DEFAULT_IMPORTANCE_CAP if settings.rollout_as_old or stale else None)
        self.needs = frozenset({"advantages", "samples", "rollout_logprobs", self._old})
        self.skips_zero_advantage = settings.skip_zero_advantage and not (
            settings.needs_reference or settings.entropy_weight
        )
        self.statistics: dict[str, Reduction] = {
            "actor/pg_loss": "as_loss",
            "actor/pg_clipfrac": "over_all",
            "actor/ppo_kl": "over_computed",
            "actor/entropy": "over_computed",
        }
        if settings.dual_clip:
            self.statistics["actor/pg_clipfrac_lower"] = "over_all"
        if settings.kl_weight:
            self.needs |= {"ref_logprobs"}
            self.statistics["actor/kl_loss"] = "as_loss"

    def __call__(self, tokens: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        settings, logprobs, old = self._settings, tokens["logprobs"], tokens[self._old]
        if self._sequence_level:
            log_ratios = sequence_log_ratios(logprobs, old, tokens["samples"])
        else:
            log_ratios = token_log_ratios(logprobs, old)
        loss, clipped, capped = clipped_policy_loss(
            log_ratios, tokens["advantages"], settings.ratio_range, settings.dual_clip
        )
        if self._cap and settings.rollout_as_old:
            # The ratio is the importance weight here, so only its excess is taken away.
            loss = loss * (self._cap / log_ratios.detach().exp()).clamp(max=1)
        elif self._cap:
            loss = loss * importance_weights(old, tokens["rollout_logprobs"], self._cap)
        statistics = {"actor/pg_loss": loss, "actor/pg_clipfrac": clipped, "actor/pg_clipfrac_lower": capped}
        if settings.entropy_weight:
            loss = loss - settings.entropy_weight * tokens["entropy"]
        if settings.kl_weight:
            statistics["actor/kl_loss"] = kl = kl_estimate(logprobs, tokens["ref_logprobs"], settings.kl_estimator)
            loss = loss + settings.kl_weight * kl
        return loss, statistics | {"actor/ppo_kl": old - logprobs, "actor/entropy": tokens["entropy"]}


class SupervisedLoss:
    """The answers' negative log-probs."""

    def __init__(self, settings: LossSettings, stale: bool) -> None:
        self.needs, self.skips_zero_advantage = frozenset[str](), False
        self.statistics: dict[str, Reduction] = {"train/loss": "as_loss"}

    def __call__(self, tokens: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        return -tokens["logprobs"], {"train/loss": -tokens["logprobs"]}


# DAPO and GRPO differ only in the defaults of their clips, aggregation and group filter.
LOSSES: dict[str, Callable[[LossSettings, bool], Loss]] = {
    "dapo": PolicyLoss,
    "grpo": PolicyLoss,
    "gspo": partial(PolicyLoss, sequence_level=True),
    "sft": SupervisedLoss,
}


def build_loss(settings: LossSettings, supervised: bool = False, stale: bool = False) -> Loss:
    """The recipe's loss. `stale` says that samples may come from older weights than the actor's."""
    return LOSSES["sft" if supervised else settings.algorithm](settings, stale)


def token_log_ratios(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    # The clamp only keeps the exponential finite.
    return (logprobs - old_logprobs).clamp(-20, 20)


def sequence_log_ratios(logprobs: Tensor, old_logprobs: Tensor, samples: Tensor) -> Tensor:
    """GSPO: each token has its sample's mean log-ratio as value, and its own gradient.

    `samples` [L] names each token's sample. A sample's tokens are consecutive, and all present.
    """
    index, zeros = (samples != samples.roll(1)).cumsum(0), logprobs.new_zeros(len(samples) + 1)
    sums = zeros.index_add(0, index, (logprobs - old_logprobs).detach())
    lengths = zeros.index_add(0, index, logprobs.new_ones(len(samples)))
    return (sums[index] / lengths[index] + (logprobs - logprobs.detach())).clamp(max=10)


def clipped_policy_loss(
    log_ratios: Tensor, advantages: Tensor, ratio_range: tuple[float, float], dual_clip: float | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss of each token, whether its clip is active, and whether its dual clip is. All tensors are [L]."""
    ratio = log_ratios.exp()
    free, clipped = -advantages * ratio, -advantages * ratio.clamp(*ratio_range)
    is_clipped = clipped > free
    loss = clipped.where(is_clipped, free)
    if dual_clip is None:
        return loss, is_clipped, is_clipped.new_zeros(is_clipped.shape)
    is_capped = (advantages < 0) & (ratio > dual_clip)
    return (-advantages * dual_clip).where(is_capped, loss), is_clipped, is_capped


def importance_weights(logprobs: Tensor, rollout_logprobs: Tensor, cap: float) -> Tensor:
    """Truncated importance sampling, which corrects for the train-rollout mismatch."""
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


def token_weights(loss_tokens: Sequence[int], aggregation: Aggregation, length_scale: float = 1.0) -> np.ndarray:
    """The weight of one token of each sample, given the token counts of a whole mini-batch."""
    counts = np.asarray(loss_tokens, np.float64)
    samples = max(int(np.count_nonzero(counts)), 1)
    match aggregation:
        case "token-mean":
            return np.full_like(counts, 1 / max(float(counts.sum()), 1))
        case "seq-mean-token-mean":
            return 1 / (np.maximum(counts, 1) * samples)
        case "seq-mean-token-sum":
            return np.full_like(counts, 1 / samples)
        case "seq-mean-token-sum-norm":
            return np.full_like(counts, 1 / length_scale)
