"""The RL loss of a micro-batch, its statistics, and the check of trainer against engine."""

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mm_rl.algorithms.advantages import group_advantages
from mm_rl.algorithms.losses import (
    clipped_policy_loss,
    importance_weights,
    kl_estimate,
    sequence_log_ratios,
    token_log_ratios,
)
from mm_rl.config.roles import ActorConfig
from mm_rl.errors import SelfCheckError
from mm_rl.metrics import Metrics
from mm_rl.training.micro_batches import RankBatch

_DEFAULT_CAP = 2.0


class Objective:
    """`reports` is true on one rank per DP replica: the first TP and CP rank of the last stage.

    All ranks call the methods that return metrics together.
    """

    def __init__(self, batch: RankBatch, config: ActorConfig, reports: bool) -> None:
        self._batch, self._settings, self._reports = batch, config.loss, reports
        off_policy = config.loss.rollout_as_old or config.staleness
        self._cap = config.loss.importance_cap or (_DEFAULT_CAP if off_policy else None)
        self._sums = batch.weights.new_zeros(7)
        self._compared = torch.full_like(batch.weights, not config.loss.rollout_as_old, dtype=torch.bool)
        """The tokens whose log-probs the trainer has computed before its first step."""
        self.weights_unchanged = True
        """Until the first step, a training pass's own log-probs are the old ones."""

    def __call__(self, slots: Tensor, logprobs: Tensor, entropy: Tensor) -> Tensor:
        batch, settings = self._batch, self._settings
        if self.weights_unchanged:
            batch.old_logprobs[slots] = logprobs.detach()
            self._compared[slots] = torch.ones_like(slots, dtype=torch.bool)
        engine, weights = batch.rollout_logprobs[slots], batch.weights[slots]
        old = engine if settings.rollout_as_old else batch.old_logprobs[slots]
        if settings.algorithm == "gspo":
            log_ratios = sequence_log_ratios(logprobs, old, batch.sample_of[slots], batch.lengths)
        else:
            log_ratios = token_log_ratios(logprobs, old)
        policy, *clips = clipped_policy_loss(
            log_ratios, batch.advantages[slots], settings.ratio_range, settings.dual_clip
        )
        if self._cap and settings.rollout_as_old:
            # The ratio is the importance weight here, so only its excess is taken away.
            policy = policy * (self._cap / log_ratios.detach().exp()).clamp(max=1)
        elif self._cap:
            policy = policy * importance_weights(old, engine, self._cap)
        loss, kl = policy, torch.zeros_like(policy)
        if settings.entropy_weight:
            loss = loss - settings.entropy_weight * entropy
        if settings.kl_weight:
            kl = kl_estimate(logprobs, batch.reference_logprobs[slots], settings.kl_estimator)
            loss = loss + settings.kl_weight * kl
        self._sums += torch.stack([policy, kl, *clips, old - logprobs, entropy, torch.ones_like(kl)]).detach() @ weights
        return loss @ weights

    def take_kl_from_rewards(self) -> Metrics:
        """Once old and reference log-probs are complete. A group may lie on several ranks."""
        batch, settings = self._batch, self._settings
        old = batch.rollout_logprobs if settings.rollout_as_old else batch.old_logprobs
        per_token = kl_estimate(old, batch.reference_logprobs, settings.reward_kl_estimator)
        rewards = np.array(batch.plan.rewards)
        places = tuple(torch.tensor(batch.samples, dtype=torch.long, device=old.device).view(-1, 2).T)
        kl = old.new_zeros(rewards.shape)
        if self._reports:
            kl[places] = torch.zeros_like(batch.lengths).index_add_(0, batch.sample_of, per_token)
        dist.all_reduce(kl)
        rewards = rewards - settings.reward_kl_weight * kl.cpu().numpy()
        advantages = np.array([group_advantages(group, settings.divide_by_std) for group in rewards], np.float32)
        batch.advantages = torch.from_numpy(advantages).to(old.device)[places][batch.sample_of]
        return {"actor/reward_kl": float(kl.mean())}

    def statistics(self, steps: int) -> Metrics:
        """Means over the steps, weighted as the loss is."""
        sums = self._sums if self._reports else torch.zeros_like(self._sums)
        dist.all_reduce(sums)
        policy, kl, clipped, capped, drift, entropy, computed = (sums / steps).tolist()
        means = {"actor/pg_loss": policy, "actor/pg_clipfrac": clipped / self._batch.plan.total_weight}
        if self._settings.dual_clip:
            means["actor/pg_clipfrac_lower"] = capped / self._batch.plan.total_weight
        if self._settings.kl_weight:
            means["actor/kl_loss"] = kl
        # A skipped sample adds nothing to the terms above, but has an entropy that is not known.
        return means | ({"actor/ppo_kl": drift / computed, "actor/entropy": entropy / computed} if computed else {})

    def check_mismatch(self, weight_version: int, limit: float) -> Metrics:
        """Once the old log-probs are complete. All ranks raise together. Older samples may differ by any amount."""
        fresh = self._batch.weight_versions == weight_version
        metrics = self._gap("rollout/logprob_gap", fresh) | self._gap("rollout/stale_logprob_gap", ~fresh)
        # A NaN passes here: it makes the gradient NaN too, and that update is skipped.
        if (mean := metrics.get("rollout/logprob_gap_mean", 0.0)) > limit:
            raise SelfCheckError(
                f"Engine and trainer disagree: their log-probs differ by {mean:.3g} on average, over the limit of "
                f"{limit:.3g} ({self._settings.key_of('mismatch_limit')}). They hold different weights or see "
                "different inputs. This iteration's update was not applied."
            )
        return metrics

    def _gap(self, name: str, chosen: Tensor) -> Metrics:
        gaps = (self._batch.old_logprobs - self._batch.rollout_logprobs).abs()[chosen & self._compared & self._reports]
        totals = torch.stack([gaps.sum(), gaps.new_tensor(len(gaps))])
        largest = torch.cat([gaps, gaps.new_zeros(1)]).max()
        dist.all_reduce(totals)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        return {f"{name}_mean": float(totals[0] / totals[1]), f"{name}_max": float(largest)} if totals[1] else {}
