"""The per-token fields that depend on an iteration's whole batch: masks, normalised weights and advantages."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mm_rl.algorithms.advantages import BatchRewards, Estimator
from mm_rl.algorithms.correction import importance_weights, rejected_tokens
from mm_rl.algorithms.gae import gae
from mm_rl.algorithms.losses import kl_estimate
from mm_rl.algorithms.per_sample import discounted_sums, is_last
from mm_rl.batching.mini_batches import weigh_samples
from mm_rl.batching.token_batch import TokenBatch
from mm_rl.config.roles import ActorConfig
from mm_rl.metrics import Metrics


class WholeBatch:
    """One rank's part of the batch. A group may lie on several ranks, and all ranks call the methods together.

    `reports` is true on one rank of each DP replica, in the last pipeline stage.
    """

    def __init__(self, batch: TokenBatch, config: ActorConfig, reports: bool) -> None:
        self._batch, self._fields, self._config, self._settings = batch, batch.fields, config, config.loss
        self._reports, self._samples = reports, batch.fields["samples"]

    def complete(self) -> Metrics:
        """Changes the batch's fields. The log-probs that `LossSettings.needs_old_first` asks for must be complete."""
        settings, metrics = self._settings, Metrics()
        if settings.importance_normalized:
            self._normalize_weights()
        if settings.rejection_masks and not settings.rollout_as_old:
            self._reject()
        if settings.reward_kl_weight:
            kl = self._sum_by_sample(self._token_kl())
            metrics["actor/reward_kl"] = float(kl.mean())
        if settings.estimator == "reinforce_plus_plus":
            self._fields["advantages"] = discounted_sums(self.token_rewards(), self._samples, settings.gamma)
        elif settings.needs_critic:
            values, lam = self._fields["old_values"], self._config.critic.lam
            advantages = gae(self.token_rewards(), values, self._samples, settings.gamma, lam)
            self._fields |= {"advantages": advantages, "returns": advantages + values, "scored": self._scored()}
        elif settings.reward_kl_weight:
            self._estimate_again(np.array(self._rewards.totals) - settings.reward_kl_weight * kl)
        if settings.whitens:
            self._whiten()
        elif settings.estimator in ("reinforce_plus_plus", "gae"):
            self._fields["advantages"] *= self._scored()
        return metrics

    def token_rewards(self) -> Tensor:
        """Each reward on the token that earned it, minus each token's KL penalty."""
        own = [self._rewards.by_token(group, sample) for group, sample in self._batch.samples]
        rewards = torch.from_numpy(np.concatenate([np.empty(0), *own]).astype(np.float32)).to(self._samples.device)
        if self._settings.reward_kl_weight:
            rewards -= self._settings.reward_kl_weight * self._token_kl()
        return rewards

    @property
    def _rewards(self) -> BatchRewards:
        assert self._batch.plan.rewards is not None
        return self._batch.plan.rewards

    def _scored(self) -> Tensor:
        return self._per_token(~np.isnan(self._rewards.totals))

    def _token_kl(self) -> Tensor:
        old = self._fields["rollout_logprobs" if self._settings.rollout_as_old else "old_logprobs"]
        return kl_estimate(old, self._fields["ref_logprobs"], self._settings.reward_kl_estimator)

    def _log_ratios(self) -> Tensor:
        return self._fields["old_logprobs"] - self._fields["rollout_logprobs"]

    def _normalize_weights(self) -> None:
        weights, _ = importance_weights(self._log_ratios(), self._samples, self._settings)
        counted = is_last(self._samples) if self._settings.importance_level == "sequence" else torch.ones_like(weights)
        total, count = self._sum(weights * counted, counted)
        self._fields["importance_scale"] = torch.full_like(weights, count / total if total > 1e-8 * count else 1.0)

    def _reject(self) -> None:
        """Gives rejected tokens no weight, and counts the denominators without them."""
        self._fields["rejected"] = rejected = rejected_tokens(self._log_ratios(), self._samples, self._settings)
        weights, total = weigh_samples(self._sum_by_sample((~rejected).float()).round().tolist(), self._config)
        self._fields["weights"] = self._per_token(np.array(weights)) * ~rejected
        self._batch.plan = replace(self._batch.plan, total_weight=total)

    def _estimate_again(self, totals: np.ndarray) -> None:
        advantages = self._fields["weights"].new_zeros(totals.shape)
        # On one rank, since a user's estimator might give each rank other values.
        if dist.get_rank() == 0:
            estimator = Estimator(self._settings, self._config.user_sources)
            advantages.copy_(torch.from_numpy(np.array(estimator(replace(self._rewards, totals=totals.tolist())))))
        dist.broadcast(advantages, 0)
        self._fields["advantages"] = advantages[self._places()][self._samples]

    def _whiten(self) -> None:
        """Over all ranks' tokens, without those that are rejected or have no score."""
        advantages, counted = self._fields["advantages"], self._scored()
        if "rejected" in self._fields:
            counted *= ~self._fields["rejected"]
        count, total = self._sum(counted, advantages * counted)
        deviations = (advantages - total / max(count, 1)) * counted
        # The mean is rounded. If all advantages are equal, the division would blow up what it leaves.
        deviations -= self._sum(deviations)[0] / max(count, 1) * counted
        variance = self._sum(deviations.square())[0] / max(count - 1, 1)
        self._fields["advantages"] = deviations / (variance + 1e-8) ** 0.5

    def _sum(self, *values: Tensor) -> list[float]:
        """Each tensor's sum over all ranks' tokens."""
        return sum_over_ranks(values, self._reports)

    def _places(self) -> tuple[Tensor, ...]:
        """The group and the number in it of each of this rank's samples."""
        return tuple(torch.tensor(self._batch.samples, dtype=torch.long, device=self._samples.device).view(-1, 2).T)

    def _sum_by_sample(self, values: Tensor) -> np.ndarray:
        """values [slots] -> [groups, samples] of the whole batch"""
        sums = values.new_zeros(np.shape(self._rewards.totals))
        if self._reports:
            sums[self._places()] = values.new_zeros(len(self._batch.samples)).index_add_(0, self._samples, values)
        dist.all_reduce(sums)
        return sums.cpu().numpy()

    def _per_token(self, values: np.ndarray) -> Tensor:
        """values [groups, samples] of the whole batch -> fp32 [slots]"""
        return torch.from_numpy(values.astype(np.float32)).to(self._samples.device)[self._places()][self._samples]


def sum_over_ranks(values: Sequence[Tensor], reports: bool) -> list[float]:
    """Each tensor's sum, over the ranks that report."""
    sums = torch.stack([tensor.sum().float() for tensor in values])
    dist.all_reduce(sums := sums if reports else torch.zeros_like(sums))
    return sums.tolist()
