"""The losses of RL and SFT, and their aggregation. torch is not imported, so that the planner stays light."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np

from mm_rl.algorithms.correction import importance_weights, rejected_tokens
from mm_rl.algorithms.per_sample import sample_mean
from mm_rl.algorithms.policy_losses import POLICY_LOSSES, PolicyTokens, sequence_log_ratios, token_log_ratios
from mm_rl.algorithms.user_functions import LOSS_FIELDS, NO_SOURCES, Sources, UserLoss
from mm_rl.config.settings.learning import Aggregation, LossSettings

if TYPE_CHECKING:
    from torch import Tensor

Reduction = Literal["as_loss", "over_all", "over_computed"]
"""A statistic is summed with the loss's token weights. The last two then divide by the weight of all tokens, to which
skipped samples add zeros, or by that of the computed tokens alone."""


class Loss(Protocol):
    needs: frozenset[str]
    """The fields of the `TokenBatch` that the loss reads. "old_logprobs" and "ref_logprobs" cost a pass each."""
    statistics: dict[str, Reduction]
    """The metrics to report. They are declared because only the last pipeline stage calls the loss."""

    def __call__(self, tokens: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """The head's outputs and the needed fields -> the loss and statistics. All tensors are [L], one per token."""


class PolicyLoss:
    """The recipe's policy loss, with the rollout correction, entropy bonus and KL term that the settings ask for."""

    def __init__(self, settings: LossSettings, stale: bool, sources: Sources) -> None:
        self._settings, self._weighted = settings, settings.weighs_tokens(stale)
        self._old = "rollout_logprobs" if settings.rollout_as_old else "old_logprobs"
        self._own = None if settings.policy_loss in POLICY_LOSSES else UserLoss(settings, sources)
        self.needs = frozenset({"advantages", "samples", "rollout_logprobs", self._old})
        self.needs |= self._own.needs if self._own else set()
        if settings.importance_normalized:
            self.needs |= {"importance_scale"}
        if settings.rejection_masks and not settings.rollout_as_old:
            self.needs |= {"rejected"}
        self.statistics: dict[str, Reduction] = {
            "actor/pg_loss": "as_loss",
            **{f"actor/{name}": "over_all" for name in self._policy_terms(example_tokens())[1]},
            "actor/ppo_kl": "over_computed",
            "actor/entropy": "over_computed",
        }
        if settings.kl_weight:
            self.needs |= {"ref_logprobs"}
            self.statistics["actor/kl_loss"] = "as_loss"

    def __call__(self, tokens: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        settings, logprobs, old = self._settings, tokens["logprobs"], tokens[self._old]
        rejected = tokens.get("rejected")
        if settings.rejection_masks and settings.rollout_as_old:
            rejected = rejected_tokens(logprobs.detach() - old, tokens["samples"], settings)
        loss, own = self._policy_terms(tokens, rejected)
        if self._weighted:
            loss = loss * self._weights(tokens, rejected)
        if rejected is not None and settings.rollout_as_old:
            loss = loss * self._without(rejected, tokens["samples"])
        statistics = {"actor/pg_loss": loss} | {f"actor/{name}": values for name, values in own.items()}
        if settings.entropy_weight:
            loss = loss - settings.entropy_weight * tokens["entropy"]
        if settings.kl_weight:
            statistics["actor/kl_loss"] = kl = kl_estimate(logprobs, tokens["ref_logprobs"], settings.kl_estimator)
            loss = loss + settings.kl_weight * kl
        return loss, statistics | {"actor/ppo_kl": old - logprobs, "actor/entropy": tokens["entropy"]}

    def _policy_terms(
        self, tokens: Mapping[str, Tensor], rejected: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        logprobs, old = tokens["logprobs"], tokens[self._old]
        if self._own:
            return self._own({**tokens, "old_logprobs": old}, rejected)
        given = PolicyTokens(logprobs, old, self._log_ratios(tokens, rejected), tokens["advantages"])
        return POLICY_LOSSES[self._settings.policy_loss](given, self._settings)

    def _log_ratios(self, tokens: Mapping[str, Tensor], rejected: Tensor | None) -> Tensor:
        if "gspo" in (self._settings.algorithm, self._settings.policy_loss):
            return sequence_log_ratios(tokens["logprobs"], tokens[self._old], tokens["samples"], rejected)
        return token_log_ratios(tokens["logprobs"], tokens[self._old])

    def _weights(self, tokens: Mapping[str, Tensor], rejected: Tensor | None) -> Tensor:
        settings = self._settings
        if settings.rollout_as_old and settings.policy_loss != "reinforce":
            # The ratio is the importance weight here, so only its excess is taken away.
            return (settings.weight_cap / self._log_ratios(tokens, rejected).detach().exp()).clamp(max=1)
        actor = tokens["logprobs" if settings.rollout_as_old else "old_logprobs"].detach()
        weights, _ = importance_weights(actor - tokens["rollout_logprobs"], tokens["samples"], settings)
        return weights * tokens["importance_scale"] if settings.importance_normalized else weights

    def _without(self, rejected: Tensor, samples: Tensor) -> Tensor:
        """The factor that removes tokens during a pass. They can leave only their own sample's denominator by then."""
        kept = (~rejected).float()
        if self._settings.aggregation == "seq-mean-token-mean":
            return kept / sample_mean(kept, samples).clamp(min=1e-12)
        return kept


class SupervisedLoss:
    """The answers' negative log-probs."""

    def __init__(self) -> None:
        self.needs = frozenset[str]()
        self.statistics: dict[str, Reduction] = {"train/loss": "as_loss"}

    def __call__(self, tokens: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        return -tokens["logprobs"], {"train/loss": -tokens["logprobs"]}


def build_loss(
    settings: LossSettings, supervised: bool = False, stale: bool = False, sources: Sources = NO_SOURCES
) -> Loss:
    """The recipe's loss. `stale` says that samples may come from older weights than the actor's."""
    return SupervisedLoss() if supervised else PolicyLoss(settings, stale, sources)


def example_tokens() -> dict[str, Tensor]:
    """Made-up fields of four samples, with a sure token and a zero advantage. They reveal a loss's statistics."""
    import torch

    samples = torch.tensor([0, 0, 0, 1, 1, 1, 1, 2, 2, 3])
    logprobs = -torch.tensor([0.7, 0.0, 2.5, 0.1, 9.0, 1.2, 0.4, 3.0, 0.05, 1.0])
    fields = {name: logprobs * (1 + (torch.arange(10.0) * (n + 2)).sin() / 3) for n, name in enumerate(LOSS_FIELDS)}
    advantages = torch.tensor([1.5, -0.5, 0.0, -1.0])[samples]
    return fields | {"logprobs": logprobs, "entropy": -logprobs / 2, "advantages": advantages, "samples": samples}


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
