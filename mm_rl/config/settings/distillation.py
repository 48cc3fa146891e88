"""Settings of on-policy distillation."""

from fnmatch import fnmatchcase
from typing import Literal

from pydantic import NegativeFloat, PositiveFloat, PositiveInt

from mm_rl.config.settings.declaration import DISTILLATION, Settings, key
from mm_rl.errors import InputError


class NoTeacher(InputError):
    """A row has no teacher. The check before a run reads only some rows, so a run may meet one later."""


class DistillationSettings(Settings):
    """Distillation"""

    weights: str | None = key(
        DISTILLATION + "load", None, "The teacher's weights, in any format that the actor takes; none: no distillation"
    )
    routes: dict[str, str] = key(
        DISTILLATION + "teacher_routes", {}, "A map of `data_source` pattern to a teacher; other rows get `load`"
    )
    mode: Literal["k1", "kl", "k2", "mse", "abs", "k3", "low_var_kl", "forward_kl_topk"] = key(
        DISTILLATION + "loss_mode", "k3", "A token's divergence from the teacher"
    )
    top_k: PositiveInt = key(DISTILLATION + "topk", 32, "The teacher's tokens that `forward_kl_topk` sums over")
    as_advantage: bool = key(
        DISTILLATION + "use_policy_gradient", False, "Take minus the divergence as an advantage, and not as a loss"
    )
    clip_low: float = key(
        DISTILLATION + "clip_ratio_low", 0.2, "That policy gradient's ratio is clipped at 1 minus this", gt=0, le=1
    )
    clip_high: PositiveFloat = key(DISTILLATION + "clip_ratio_high", 0.2, "The same ratio is clipped at 1 plus this")
    with_rewards: bool = key(
        DISTILLATION + "use_task_rewards", True, "Add the RL loss; false: learn from the teacher alone"
    )
    weight: float = key(DISTILLATION + "distillation_loss_coef", 1.0, "Weight of the term beside the RL loss", ge=0)
    most_divergence: PositiveFloat | None = key(
        DISTILLATION + "loss_max_clamp", None, "Bound of a token's divergence, in both directions"
    )
    least_logprob: NegativeFloat | None = key(
        DISTILLATION + "log_prob_min_clamp", None, "Lower bound of both models' log-probs in `forward_kl_topk`"
    )

    @property
    def teachers(self) -> dict[str, str]:
        """Each teacher's weights, with the key that names them."""
        routed = dict.fromkeys(self.routes.values(), self.key_of("routes"))
        return routed | ({self.weights: self.key_of("weights")} if self.weights else {})

    @property
    def alone(self) -> bool:
        """Whether the rewards have no part in the loss."""
        return bool(self.teachers) and not self.with_rewards

    @property
    def candidates(self) -> int:
        """How many of the teacher's likeliest tokens the loss reads at each position."""
        return self.top_k if self.teachers and self.mode == "forward_kl_topk" else 0

    def teacher_of(self, data_source: str) -> str:
        matching = (teacher for pattern, teacher in self.routes.items() if fnmatchcase(data_source, pattern))
        if teacher := self.routes.get(data_source) or next(matching, self.weights):
            return teacher
        raise NoTeacher(
            f"No teacher is named for the data_source {data_source!r}. Add it to {self.key_of('routes')}, or set "
            f"{self.key_of('weights')} to the teacher of all other rows."
        )
