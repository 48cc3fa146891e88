"""The loss of on-policy distillation, alone or beside the RL loss."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from mm_rl.algorithms.losses import Loss, PolicyLoss, Reduction, kl_estimate
from mm_rl.config.settings.distillation import DistillationSettings
from mm_rl.config.settings.learning import LossSettings

if TYPE_CHECKING:
    from torch import Tensor


def divergence(tokens: Mapping[str, Tensor], settings: DistillationSettings) -> Tensor:
    """Each token's term [L]. The top-k log-probs are [L, k], for the teacher's likeliest tokens."""
    if settings.mode == "forward_kl_topk":
        student, teacher = tokens["top_logprobs"], tokens["teacher_top_logprobs"]
        if (least := settings.least_logprob) is not None:
            student, teacher = student.clamp(min=least), teacher.clamp(min=least)
        # Without the other tokens, the sum may be negative.
        term = (teacher.exp() * (teacher - student)).sum(1).clamp(min=0)
    else:
        term = kl_estimate(tokens["logprobs"], tokens["teacher_logprobs"], settings.mode)
    return term.clamp(-most, most) if (most := settings.most_divergence) else term


class DistillationLoss:
    def __init__(self, settings: DistillationSettings, task: Loss, task_settings: LossSettings, stale: bool) -> None:
        """`task` is the RL loss. Without task rewards, only its entropy bonus and KL term remain."""
        self._settings, self._weight = settings, 1.0 if settings.alone else settings.weight
        vanilla = task_settings.model_copy(update={"policy_loss": "vanilla", "algorithm": "grpo"})
        self._task: Loss | None = task
        if settings.alone:
            self._task = PolicyLoss(vanilla, stale, {}) if vanilla.entropy_weight or vanilla.kl_weight else None
        self.needs = frozenset({"teacher_top_logprobs" if settings.candidates else "teacher_logprobs"})
        self.statistics: dict[str, Reduction] = {
            "distillation/loss": "as_loss",
            "distillation/divergence": "over_all",
            "actor/entropy": "over_computed",
        }
        if settings.candidates:
            self.statistics |= {"distillation/teacher_mass": "over_all", "distillation/student_mass": "over_all"}
        if settings.as_advantage:
            clips = {"clip_higher": True, "clip_low": settings.clip_low, "clip_high": settings.clip_high}
            bare = vanilla.model_copy(update=clips | {"entropy_weight": 0.0, "kl_weight": 0.0})
            self._policy_gradient = PolicyLoss(bare, stale, {})
            self.needs |= self._policy_gradient.needs
            self.statistics["distillation/pg_clipfrac"] = "over_all"
        if self._task:
            self.needs |= self._task.needs
            self.statistics |= self._task.statistics

    def __call__(self, tokens: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        settings = self._settings
        loss = term = divergence(tokens, settings)
        statistics = {"distillation/divergence": term, "actor/entropy": tokens["entropy"]}
        if settings.candidates:
            statistics["distillation/teacher_mass"] = tokens["teacher_top_logprobs"].exp().sum(1)
            statistics["distillation/student_mass"] = tokens["top_logprobs"].exp().sum(1)
        if settings.as_advantage:
            loss, own = self._policy_gradient({**tokens, "advantages": -term.detach()})
            statistics["distillation/pg_clipfrac"] = own["actor/pg_clipfrac"]
        statistics["distillation/loss"] = loss
        if self._task is None:
            return loss, statistics
        task, own = self._task({**tokens, "advantages": term.new_zeros(len(term))} if settings.alone else tokens)
        return task + self._weight * loss, statistics | own
