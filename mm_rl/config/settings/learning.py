"""Settings of batches, loss and optimizer."""

from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from mm_rl.config.settings.declaration import ACTOR, MEGATRON, RL, Settings, key
from mm_rl.config.settings.names import (
    ESTIMATOR_NAMES,
    LOSS_NAMES,
    MASK_NAMES,
    known_name,
    mask_bounds,
    name_or_function,
    plain_name,
    ratio_bounds,
)

Aggregation = Literal["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]
KlEstimator = Literal[
    "kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3", "kl+", "k1+", "abs+", "mse+", "k2+", "low_var_kl+", "k3+"
]


_DEFAULT_IMPORTANCE_CAP = 2.0


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(f"`{name}`" for name in names)


class BatchSettings(Settings):
    """Batches"""

    prompts_per_round: PositiveInt = key(MEGATRON + "global_batch_size", 32, "Prompts per generation round")
    samples_per_prompt: PositiveInt = key(RL + "n_samples_per_prompt", 8, "Responses per prompt: the group size")
    prompts_per_step: PositiveInt | None = key(
        RL + "mini_batch_size", None, "Prompts per optimizer step; default: the whole batch"
    )
    epochs: PositiveInt = key(RL + "epochs", 1, "Passes over each rollout batch")
    shuffle: bool = key(RL + "shuffle_mini_batch", False, "Take the mini-batches in a seeded random order")
    share_prompt: bool = key(RL + "share_prompt", True, "Compute a group's prompt once for all its responses")
    longest_samples_per_pass: PositiveInt = key(
        ACTOR + "micro_batch_size",
        1,
        "Size of a pass, in longest samples. On a device, the planner sizes passes unless one of these keys is set",
    )
    token_budgets: bool = key(RL + "use_dynamic_bsz", False, "Size passes by the three `*_max_packing_token_size` keys")
    update_tokens: PositiveInt = key(RL + "update_max_packing_token_size", 8192, "Tokens per training pass")
    logprob_tokens: PositiveInt = key(RL + "actor_max_packing_token_size", 8192, "Tokens per old-log-prob pass")
    reference_tokens: PositiveInt = key(RL + "ref_max_packing_token_size", 8192, "Tokens per reference pass")


class FilterSettings(Settings):
    """Group filter"""

    enabled: bool = key(RL + "filter_groups_enable", True, "Keep only groups whose scores differ, and refill")
    verifier: str | None = key(RL + "filter_groups_metric", None, "Verifier whose raw score counts; default: the first")
    min_spread: float = key(
        RL + "filter_groups_min_spread", 0.0, "A kept group's best and worst score differ by more than this", ge=0
    )
    groups: PositiveInt | None = key(
        RL + "filter_groups_train_batch_size", None, "Groups to collect per iteration; default: `global_batch_size`"
    )
    max_rounds: int = key(RL + "filter_groups_max_batches", -1, "Rounds of prompts per iteration; 0 or less: no limit")
    streaming: bool = key(
        RL + "filter_groups_streaming", True, "Refill as groups finish and abort the surplus; false refills by rounds"
    )


class LossSettings(Settings):
    """Loss"""

    algorithm: Literal["dapo", "grpo", "gspo"] = key(
        RL + "algorithm", "dapo", "Gives the defaults of filter, clips and aggregation; `gspo` clips whole samples"
    )
    estimator: str = key(
        RL + "adv_estimator", "grpo", f"The advantage estimator: `file.py:function`, {_listed(ESTIMATOR_NAMES)}"
    )
    estimator_kwargs: dict[str, Any] = key(RL + "adv_estimator_kwargs", {}, "Keyword arguments for your own estimator")
    chosen_whitening: bool | None = key(
        RL + "whiten_advantages",
        None,
        "Give advantages mean 0 and variance 1 over an iteration's tokens; default: with REINFORCE++, GDPO and GAE",
    )
    gamma: float = key(RL + "gamma", 1.0, "The discount of later rewards, per token", ge=0, le=1)
    gdpo_keys: tuple[str, ...] = key(
        RL + "gdpo_reward_keys", (), "GDPO's parts of the reward: verifiers, or names in the dict that one returns"
    )
    gdpo_weights: tuple[float, ...] | None = key(RL + "gdpo_reward_weights", None, "One for each part; default: all 1")
    policy_loss: str = key(RL + "policy_loss", "vanilla", f"The policy loss: `file.py:function`, {_listed(LOSS_NAMES)}")
    policy_loss_kwargs: dict[str, Any] = key(RL + "policy_loss_kwargs", {}, "Keyword arguments for your own loss")
    reference: bool = key(
        RL + "use_reference_model", False, "Compute `ref_logprobs` for your own loss, with no KL term"
    )
    tau_positive: PositiveFloat = key(RL + "tau_pos", 1.0, "SAPO's temperature under a positive advantage")
    tau_negative: PositiveFloat = key(RL + "tau_neg", 1.05, "SAPO's temperature under a negative advantage")
    chosen_aggregation: Aggregation | None = key(
        RL + "loss_agg_mode", None, "How the tokens' terms are summed; default: by `token_level_loss`"
    )
    length_scale: PositiveFloat | None = key(
        RL + "loss_scale_factor", None, "The divisor of `seq-mean-token-sum-norm`; default: `max_tokens`"
    )
    divide_by_std: bool = key(RL + "norm_adv_by_std", True, "Divide advantages by their group's standard deviation")
    token_level: bool = key(RL + "token_level_loss", True, "Mean over a mini-batch's tokens; false: over its samples")
    clip_higher: bool = key(
        RL + "clip_higher_enable", True, "Use `clip_ratio_low` and `clip_ratio_high`, not `clip_ratio`"
    )
    clip_low: float = key(RL + "clip_ratio_low", 0.2, "The ratio is clipped at 1 minus this", ge=0)
    clip_high: PositiveFloat = key(RL + "clip_ratio_high", 0.28, "The ratio is clipped at 1 plus this")
    clip: PositiveFloat = key(RL + "clip_ratio", 0.2, "Both clips, without clip-higher")
    dual_clip: float | None = key(
        RL + "clip_ratio_c", None, "Dual clip: under a negative advantage the ratio counts up to this", gt=1
    )
    entropy_weight: float = key(RL + "entropy_coeff", 0.0, "Weight of the entropy bonus")
    kl_weight: float = key(RL + "init_kl_coef", 0.0, "Weight of the KL term against the initial weights", ge=0)
    kl_estimator: KlEstimator = key(
        RL + "kl_penalty", "low_var_kl", "The KL term's estimator; with `+`, the gradient is k2's"
    )
    reward_kl_weight: float = key(RL + "reward_kl_coef", 0.0, "Weight of a sample's summed KL in its reward", ge=0)
    reward_kl_estimator: KlEstimator = key(RL + "reward_kl_penalty", "kl", "The estimator of the KL in the reward")
    skip_zero_advantage: bool = key(
        RL + "skip_zero_advantage", True, "Without KL and entropy terms, run no pass on samples that have no advantage"
    )
    rollout_as_old: bool = key(
        RL + "use_engine_logprobs", False, "Take the rollout log-probs as the old ones, which saves their pass"
    )
    importance_cap: float | None = key(
        RL + "importance_weight_cap",
        None,
        "Cap of the importance weight, actor over rollout probability; default: 2 if stale or `use_engine_logprobs`",
        ge=1,
    )
    importance_level: Literal["token", "sequence", "none"] | None = key(
        RL + "importance_weight_level",
        None,
        "Weigh by each token's ratio, by a sample's product of them, or not at all; default: `token` if any is needed",
    )
    importance_bounds: tuple[float, float] | None = key(
        RL + "importance_weight_bounds", None, "`[low, high]`, in place of the cap: a weight outside them becomes 0"
    )
    importance_normalized: bool = key(
        RL + "importance_weight_normalize", False, "Divide the importance weights by their mean over the iteration"
    )
    rejection_masks: dict[str, tuple[float, ...]] = key(
        RL + "rejection_masks", {}, "Drop tokens or samples whose mismatch is out of bounds, as `{seq_mean_k3: 0.01}`"
    )
    mismatch_limit: PositiveFloat | None = key(
        RL + "logprob_gap_limit",
        None,
        "Greatest train-rollout mismatch, as a mean over log-probs; default: by precision",
    )

    @field_validator("algorithm", mode="before")
    @classmethod
    def _algorithm(cls, typed: Any) -> Any:
        for field, names in (("estimator", ESTIMATOR_NAMES), ("policy_loss", LOSS_NAMES)):
            if plain_name(typed) in set(names) - {"grpo", "gspo"}:
                raise ValueError(f"that is a value of {cls.key_of(field)}; this key takes dapo, grpo or gspo")
        return typed

    @field_validator("estimator", mode="before")
    @classmethod
    def _estimator(cls, typed: Any) -> str:
        return name_or_function(typed, ESTIMATOR_NAMES)

    @field_validator("policy_loss", mode="before")
    @classmethod
    def _policy_loss(cls, typed: Any) -> str:
        return name_or_function(typed, LOSS_NAMES)

    @field_validator("importance_level", mode="before")
    @classmethod
    def _level(cls, typed: Any) -> str | None:
        return None if typed is None else plain_name(typed)

    @field_validator("importance_bounds", mode="before")
    @classmethod
    def _bounds(cls, typed: Any) -> tuple[float, float] | None:
        return None if typed is None else ratio_bounds(typed)

    @field_validator("rejection_masks", mode="before")
    @classmethod
    def _masks(cls, typed: Any) -> dict[str, tuple[float, ...]]:
        if not isinstance(typed, dict):
            raise ValueError("give each mask its bounds, as in {seq_mean_k1: [0.999, 1.001], token_k3: 0.5}")
        named = {known_name(name, MASK_NAMES): bounds for name, bounds in typed.items()}
        return {name: mask_bounds(name, bounds) for name, bounds in named.items()}

    @property
    def aggregation(self) -> Aggregation:
        return self.chosen_aggregation or ("token-mean" if self.token_level else "seq-mean-token-mean")

    @property
    def needs_critic(self) -> bool:
        return self.estimator == "gae"

    @property
    def needs_reference(self) -> bool:
        return bool(self.kl_weight or self.reward_kl_weight or self.reference)

    @property
    def clips(self) -> tuple[float, float]:
        return (self.clip_low, self.clip_high) if self.clip_higher else (self.clip, self.clip)

    @property
    def ratio_range(self) -> tuple[float, float]:
        return 1 - self.clips[0], 1 + self.clips[1]

    @property
    def gdpo_parts(self) -> dict[str, float]:
        """The weight of each part of the reward. It is empty for other estimators."""
        weights = self.gdpo_weights or (1.0,) * len(self.gdpo_keys)
        return dict(zip(self.gdpo_keys, weights, strict=True)) if self.estimator == "gdpo" else {}

    @property
    def uses_groups(self) -> bool:
        """Whether the estimator is known to compare a sample with its group."""
        return self.estimator in ("grpo", "rloo", "reinforce_plus_plus_baseline", "gdpo")

    @property
    def whitens(self) -> bool:
        default = self.estimator in ("reinforce_plus_plus", "reinforce_plus_plus_baseline", "gdpo", "gae")
        return default if self.chosen_whitening is None else self.chosen_whitening

    @property
    def weight_cap(self) -> float:
        return self.importance_cap or _DEFAULT_IMPORTANCE_CAP

    def weighs_tokens(self, stale: bool = False) -> bool:
        """Whether importance weights apply. `stale` says that samples may come from older weights than the actor's."""
        if self.importance_level == "none":
            return False
        if self.importance_level or self.importance_cap or self.importance_bounds or self.importance_normalized:
            return True
        # The other losses bound the ratio in their own ways.
        return self.policy_loss in ("vanilla", "gspo", "reinforce") if self.rollout_as_old else stale

    @property
    def needs_old_first(self) -> bool:
        """Whether all old log-probs must be known before the first training pass."""
        return bool(self.reward_kl_weight or self.importance_normalized or self.rejection_masks)

    @property
    def needs_all_rewards(self) -> bool:
        """Whether each rank of the actor reads the whole batch's rewards, and not only its own advantages."""
        per_token = self.estimator in ("reinforce_plus_plus", "gae")
        return bool(self.reward_kl_weight or self.rejection_masks or self.whitens or per_token)

    @property
    def skips_zero_advantage(self) -> bool:
        """Whether a sample without advantage changes nothing in the update, so that no pass need run on it."""
        counts_anyway = self.needs_reference or self.entropy_weight or self.needs_all_rewards or self.needs_old_first
        return self.skip_zero_advantage and self.policy_loss in LOSS_NAMES and not counts_anyway


class OptimizerSettings(Settings):
    """Optimizer"""

    lr: float = key(ACTOR + "lr", 1e-6, "Peak learning rate of AdamW", ge=0)
    min_lr: float = key(ACTOR + "min_lr", 0.0, "Learning rate at the end of the decay", ge=0)
    decay: Literal["constant", "linear", "cosine", "inverse-square-root"] = key(
        ACTOR + "lr_decay_style", "constant", "The schedule, advanced at each optimizer step"
    )
    decay_iterations: PositiveInt | None = key(
        ACTOR + "lr_decay_iters", None, "Iterations that the schedule spans, warm-up included; default: the run's"
    )
    warmup_share: float = key(ACTOR + "lr_warmup_fraction", 0.0, "Fraction of the schedule that warms up", ge=0, lt=1)
    warmup_iterations: NonNegativeInt = key(
        ACTOR + "lr_warmup_iters", 0, "Iterations that warm up, in place of `lr_warmup_fraction`"
    )
    weight_decay: float = key(ACTOR + "weight_decay", 0.01, "Decay of matrices; norms and biases have none", ge=0)
    max_grad_norm: float = key(ACTOR + "clip_grad", 1.0, "Limit of the gradient's global norm; 0 is none", ge=0)
    beta1: float = key(ACTOR + "adam_beta1", 0.9, "Adam's first moment decay", ge=0, lt=1)
    beta2: float = key(ACTOR + "adam_beta2", 0.999, "Adam's second moment decay", ge=0, lt=1)
    eps: PositiveFloat = key(ACTOR + "adam_eps", 1e-8, "Adam's epsilon")
    distributed: bool = key(MEGATRON + "use_distributed_optimizer", True, "Shard optimizer state over the DP ranks")
    on_host: bool = key(
        MEGATRON + "optimizer_cpu_offload", False, "Keep the optimizer's state on the host, and step there"
    )
    host_fraction: float = key(
        MEGATRON + "optimizer_offload_fraction",
        1.0,
        "With `optimizer_cpu_offload`: the share of the parameters",
        ge=0,
        le=1,
    )

    @property
    def host_share(self) -> float:
        return self.host_fraction * self.on_host
