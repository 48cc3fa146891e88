"""Recipe keys that are accepted without acting, and values that are refused."""

from collections.abc import Iterator
from typing import Any

from mm_rl.config.schema import GROUPS, Config
from mm_rl.config.settings.declaration import ACTOR, GENERATE, MEGATRON, RL, SAMPLING, Settings
from mm_rl.config.stages import KEPT_IN_SFT, RL_BATCH_FIELDS, RL_GROUPS


def _all(section: str, names: str, reason: str) -> dict[str, str]:
    return {section + name: reason for name in names.split()}


ALWAYS_INERT = {
    **_all(MEGATRON, "model tokenizer_type", "label: it only names something"),
    **_all(
        MEGATRON,
        "normalization swiglu position_embedding_type use_mcore_models init_method_std",
        "architecture: the HF config decides it",
    ),
    **_all(
        MEGATRON,
        "use_flash_attn attention_softmax_in_fp32 no_masked_softmax_fusion no_gradient_accumulation_fusion",
        "kernel: the platform chooses its kernels",
    ),
    MEGATRON + "distributed_backend": "transport: the platform's own collective back end is used",
    MEGATRON + "dataset_additional_keys": "transport: a group carries all that it needs",
    **_all(
        RL,
        "reward_dispatch_size adv_dispatch_size actor_rollout_dispatch_size actor_update_dispatch_size "
        "actor_logprob_dispatch_size",
        "transport: whole groups travel by reference",
    ),
    RL + "blocking": "transport: `max_staleness` says what waits for what",
    **_all(RL, "gamma lam", "feature off: only `gae` uses it"),
    **_all(SAMPLING, "logprobs detokenize", "transport: the engine always returns ids and their log-probs"),
}

# Keys with one supported value, and what to tell those who ask for another.
ONLY_VALUE: dict[str, tuple[Any, str]] = {
    MEGATRON + "attention_dropout": (0, "dropout would make the trainer's policy differ from the engine's"),
    MEGATRON + "hidden_dropout": (0, "dropout would make the trainer's policy differ from the engine's"),
    RL + "adv_estimator": ("group_norm", "there is no critic"),
    RL + "kl_ctrl_type": ("fixed", "the KL weight is constant"),
    RL + "rule_reward": (True, "there is no reward model"),
    GENERATE + "infer_pipeline_parallel_size": (1, "the engine has no pipeline stages"),
}


def _keys(group: Settings, only: str = "", but: str = "") -> str:
    keys = map(group.key_of, type(group).model_fields)
    return " ".join(key for key in keys if (leaf := key.rpartition(".")[2]) != but and leaf.startswith(only))


def _keys_of_rl(config: Config) -> Iterator[str]:
    yield from map(config.batch.key_of, RL_BATCH_FIELDS)
    for name in RL_GROUPS:
        yield from (GROUPS[name].key_of(f) for f in GROUPS[name].model_fields if f not in KEPT_IN_SFT.get(name, ()))


def keys_without_effect(config: Config) -> dict[str, str]:
    """The given keys that change nothing in this recipe, each with its reason."""
    reasons = dict(ALWAYS_INERT)
    budgets = "update_max_packing_token_size actor_max_packing_token_size ref_max_packing_token_size"
    filter_keys = " ".join(f"filter_groups_{name}" for name in ("metric", "min_spread", "train_batch_size"))
    filter_keys += " filter_groups_max_batches filter_groups_streaming"
    overlong_keys = "rollout_max_tokens overlong_buffer overlong_buffer_penalty_factor"
    offload_keys = "offload_train_optimizer offload_train_grad offload_train_param"
    flat_schedule = config.optimizer.decay == "constant" and not config.optimizer.warmup_share
    supervised = config.run.stage == "sft"
    for off, section, names, switch in (
        (not config.batch.token_budgets, RL, budgets, "use_dynamic_bsz is false"),
        (config.batch.token_budgets, ACTOR, "micro_batch_size", "use_dynamic_bsz is true"),
        (not config.loss.kl_weight, RL, "kl_penalty kl_ctrl_type", "init_kl_coef is 0"),
        (not config.loss.needs_reference, RL, "ref_max_packing_token_size", "init_kl_coef is 0"),
        (not config.loss.reward_kl_weight, RL, "reward_kl_penalty", "reward_kl_coef is 0"),
        (config.loss.chosen_aggregation, RL, "token_level_loss", "loss_agg_mode is set"),
        (config.loss.aggregation != "seq-mean-token-sum-norm", RL, "loss_scale_factor", "loss_agg_mode is another"),
        (not config.lora.rank, ACTOR, "lora_alpha lora_dropout lora_target_modules", "lora_rank is 0"),
        (config.lora.rank and not supervised, ACTOR, "lora_dropout", "RL has no dropout"),
        (not supervised, MEGATRON, "response_template", "stage is not sft"),
        (MEGATRON + "train_iters" in config.given, MEGATRON, "train_epochs", "train_iters is set"),
        (config.placement.colocated, RL, "max_staleness partial_rollout", "use_integrated_worker is true"),
        (config.servers.addresses, RL, "rollout_resource.num_npus", "the servers do the rollout"),
        (not config.placement.colocated, GENERATE, offload_keys, "use_integrated_worker is false"),
        (not config.servers.addresses, "", _keys(config.servers, but="servers"), "there are no servers"),
        (not config.agent.tools, "", _keys(config.agent, but="tools"), "there are no tools"),
        ("python" not in config.agent.tools, "", _keys(config.agent, only="python_"), "python is not among the tools"),
        (supervised, "", " ".join(_keys_of_rl(config)), "stage is sft"),
        (config.loss.clip_higher, RL, "clip_ratio", "clip_higher_enable is true"),
        (not config.loss.clip_higher, RL, "clip_ratio_low clip_ratio_high", "clip_higher_enable is false"),
        (not config.filter.enabled, RL, filter_keys, "filter_groups_enable is false"),
        (not config.reward.overlong_enabled, RL, overlong_keys, "overlong_buffer_enable is false"),
        (config.data.multimodal, MEGATRON, "seq_length", "it cuts prompts only when is_multimodal is false"),
        (config.optimizer.decay == "constant", ACTOR, "min_lr", "lr_decay_style is constant"),
        (flat_schedule, ACTOR, "lr_decay_iters", "lr_decay_style is constant"),
        (config.layout.tp == 1, MEGATRON, "sequence_parallel", "tensor_model_parallel_size is 1"),
        (config.model.recompute != "full", ACTOR, "recompute_method recompute_num_layers", "recompute is not full"),
    ):
        if off:
            reasons |= _all(section, names, f"feature off: {switch}")
    return {name: reasons[name] for name in config.given if name in reasons}
