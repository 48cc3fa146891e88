"""A `Loss` applied to one rank's batch: its weighted sum, its statistics and the train-rollout mismatch."""

import torch
import torch.distributed as dist
from torch import Tensor

from mm_rl.algorithms.correction import STATISTICS, importance_weights, rejected_tokens
from mm_rl.algorithms.losses import Loss
from mm_rl.algorithms.per_sample import is_last, sample_sum
from mm_rl.batching.token_batch import TokenBatch
from mm_rl.config.settings.learning import LossSettings
from mm_rl.errors import SelfCheckError
from mm_rl.metrics import Metrics
from mm_rl.training.whole_batch import sum_over_ranks


class Objective:
    """Weights and sums a loss. `reports` is true on a DP replica's first TP and CP rank of the last stage.

    All ranks call the methods that return metrics together.
    """

    def __init__(self, batch: TokenBatch, loss: Loss, settings: LossSettings, reports: bool) -> None:
        self._batch, self._fields, self._loss = batch, batch.fields, loss
        self._settings, self._reports, weights = settings, reports, batch.fields["weights"]
        self._sums = weights.new_zeros(len(loss.statistics) + 1)
        """The loss's statistics, and last the weight of the computed tokens."""
        self._fields.setdefault("old_logprobs", torch.zeros_like(weights))
        self._compared = torch.full_like(weights, "old_logprobs" in loss.needs, dtype=torch.bool)
        """The tokens whose log-probs the trainer has computed before its first step."""
        self._corrects = "rollout_logprobs" in loss.needs
        """False for the critic's loss and for a divergence alone, which take no importance weights."""
        self._latest = torch.zeros_like(weights) if settings.rollout_as_old and self._corrects else None
        """Each token's log-prob in its last training pass, where no old log-probs are computed."""
        self.weights_unchanged = True
        """Until the first step, a training pass's own log-probs are the old ones."""

    def __call__(self, slots: Tensor, outputs: dict[str, Tensor]) -> Tensor:
        if self.weights_unchanged:
            self._fields["old_logprobs"][slots] = outputs["logprobs"].detach()
            self._compared[slots] = torch.ones_like(slots, dtype=torch.bool)
        if self._latest is not None:
            self._latest[slots] = outputs["logprobs"].detach()
        loss, statistics = self._loss(outputs | {name: self._fields[name][slots] for name in self._loss.needs})
        weights, rows = self._fields["weights"][slots], [statistics[name] for name in self._loss.statistics]
        self._sums += torch.stack([*rows, torch.ones_like(weights)]).detach() @ weights
        return loss @ weights

    def statistics(self) -> Metrics:
        """The loss's statistics, as means over the optimizer steps."""
        plan, sums = self._batch.plan, self._sums if self._reports else torch.zeros_like(self._sums)
        dist.all_reduce(sums)
        *means, computed = (sums / len(plan.order)).tolist()
        divisors = {"as_loss": 1.0, "over_all": plan.total_weight, "over_computed": computed}
        named = zip(self._loss.statistics.items(), means, strict=True)
        return {name: mean / divisors[reduction] for (name, reduction), mean in named if divisors[reduction]}

    def correction_metrics(self, stale: bool) -> Metrics:
        """What the importance weights and the masks did, over all tokens that were trained on."""
        settings, samples = self._settings, self._fields["samples"]
        weighted = self._corrects and settings.weighs_tokens(stale)
        if not (weighted or "rejected" in self._fields or (self._corrects and settings.rejection_masks)):
            return {}
        actor = self._fields["old_logprobs"] if self._latest is None else self._latest
        log_ratios = actor - self._fields["rollout_logprobs"]
        weights, bounded = importance_weights(log_ratios, samples, settings)
        rejected = self._fields.get("rejected", rejected_tokens(log_ratios, samples, settings))
        last, kl = is_last(samples), STATISTICS["k3"](log_ratios.clamp(-20, 20))
        summed = [torch.ones_like(kl), last, kl, weights, weights.square(), bounded, rejected]
        summed.append(last & (sample_sum(rejected, samples) > 0))
        tokens, count, divergence, weight, squares, changed, dropped, touched = sum_over_ranks(summed, self._reports)
        if not tokens:
            return {}
        metrics = {"rollout/kl": divergence / tokens}
        if weighted:
            metrics["rollout/is_weight_mean"] = weight / tokens
            metrics["rollout/is_bounded_share"] = changed / tokens
            metrics["rollout/is_effective_share"] = weight**2 / squares / tokens if squares else 0.0
        if settings.rejection_masks:
            metrics |= {
                "rollout/rejected_token_share": dropped / tokens,
                "rollout/rejected_sample_share": touched / count,
            }
        return metrics

    def check_mismatch(self, weight_version: int, limit: float) -> Metrics:
        """Compares the complete old log-probs with the rollout's. All ranks raise together, never for stale samples."""
        fresh = self._fields["weight_versions"] == weight_version
        metrics = self._mismatch("rollout/logprob_gap", fresh) | self._mismatch("rollout/stale_logprob_gap", ~fresh)
        # A NaN passes here: it makes the gradient NaN too, and that update is skipped.
        if (mean := metrics.get("rollout/logprob_gap_mean", 0.0)) > limit:
            raise SelfCheckError(
                f"Engine and trainer disagree: their log-probs differ by {mean:.3g} on average, over the limit of "
                f"{limit:.3g} ({self._settings.key_of('mismatch_limit')}). They hold different weights or see "
                "different inputs. This iteration's update was not applied."
            )
        return metrics

    def _mismatch(self, name: str, chosen: Tensor) -> Metrics:
        errors = (self._fields["old_logprobs"] - self._fields["rollout_logprobs"]).abs()[
            chosen & self._compared & self._reports
        ]
        totals = torch.stack([errors.sum(), errors.new_tensor(len(errors))])
        largest = torch.cat([errors, errors.new_zeros(1)]).max()
        dist.all_reduce(totals)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        return {f"{name}_mean": float(totals[0] / totals[1]), f"{name}_max": float(largest)} if totals[1] else {}
