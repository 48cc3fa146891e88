"""Settings of PPO's critic."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from mm_rl.config.settings.declaration import CRITIC, RL, Settings, key
from mm_rl.config.settings.learning import OptimizerSettings


class CriticSettings(Settings):
    """Critic"""

    # `checks.py` has the ranges of these two, since a recipe without a critic may give them any value.
    lam: float = key(RL + "lam", 1.0, "GAE's lambda: 1 uses the whole return, and 0 only the next value")
    value_clip: float = key(RL + "cliprange_value", 0.5, "A value is clipped at this distance from its old one")
    first_actor_iteration: NonNegativeInt = key(
        RL + "critic_warmup", 0, "Before this iteration, only the critic is trained"
    )
    weights: str | None = key(
        CRITIC + "load", None, "The critic's initial weights, in any format that the actor takes; default: the actor's"
    )
    epochs: PositiveInt | None = key(CRITIC + "epochs", None, "Passes over each rollout batch; default: the actor's")
    freeze_tower: bool | None = key(
        CRITIC + "freeze_vision_tower", None, "Keep the critic's tower fixed; default: as the actor's, true with LoRA"
    )
    freeze_projector: bool | None = key(
        CRITIC + "freeze_projector", None, "Keep the critic's projector fixed; default: as the actor's, true with LoRA"
    )
    lr: float = key(CRITIC + "lr", 1e-5, "Peak learning rate of the critic's AdamW", ge=0)
    min_lr: float = key(CRITIC + "min_lr", 0.0, "Learning rate at the end of the decay", ge=0)
    decay: Literal["constant", "linear", "cosine", "inverse-square-root"] = key(
        CRITIC + "lr_decay_style", "constant", "The critic's schedule"
    )
    decay_iterations: PositiveInt | None = key(
        CRITIC + "lr_decay_iters", None, "Iterations that the schedule spans; default: the run's"
    )
    warmup_share: float = key(CRITIC + "lr_warmup_fraction", 0.0, "Fraction of the schedule that warms up", ge=0, lt=1)
    warmup_iterations: NonNegativeInt = key(
        CRITIC + "lr_warmup_iters", 0, "Iterations that warm up, in place of `lr_warmup_fraction`"
    )
    weight_decay: float | None = key(CRITIC + "weight_decay", None, "Decay of matrices; default: the actor's", ge=0)
    max_grad_norm: float | None = key(
        CRITIC + "clip_grad", None, "Limit of the gradient's norm; default: the actor's", ge=0
    )
    beta1: float | None = key(CRITIC + "adam_beta1", None, "Adam's first decay; default: the actor's", ge=0, lt=1)
    beta2: float | None = key(CRITIC + "adam_beta2", None, "Adam's second decay; default: the actor's", ge=0, lt=1)
    eps: PositiveFloat | None = key(CRITIC + "adam_eps", None, "Adam's epsilon; default: the actor's")

    def optimizer(self, actors: OptimizerSettings) -> OptimizerSettings:
        """The critic's optimizer. It has its own schedule, and is sharded and placed like the actor's."""
        own = self.model_dump(include=set(OptimizerSettings.model_fields), exclude_none=True)
        return actors.model_copy(update=own | {"decay_iterations": self.decay_iterations})
