"""Recipe keys that are accepted without acting, and values that are refused."""

from collections.abc import Iterator
from typing import Any

from mm_rl.config.implied import ALIASES, TEMPLATES
from mm_rl.config.schema import PYTHON_KEYS, Config, keys_of
from mm_rl.config.settings.declaration import ACTOR, AGENT, CRITIC, DISTILLATION, GENERATE, MEGATRON, RL, SAMPLING
from mm_rl.config.settings.names import ESTIMATOR_NAMES, LOSS_NAMES
from mm_rl.config.stages import RL_KEYS

# By reason: a section and the names in it.
_INERT_BY_REASON = {
    "label: it only names something": {MEGATRON: "model tokenizer_type"},
    "label: metrics and profiles go to the run folder, and trackers read their own variables": {
        "": "profiler_config msprobe_config",
        MEGATRON: "log_interval log_throughput",
        RL: "log_max_throughput wandb_project wandb_exp_name wandb_save_dir swanlab_mode swanlab_project "
        "swanlab_exp_name swanlab_save_dir",
    },
    "architecture: the HF config decides it": {
        "": TEMPLATES,
        MEGATRON: "normalization swiglu position_embedding_type use_mcore_models init_method_std "
        "use_rotary_position_embeddings make_vocab_size_divisible_by",
    },
    "architecture: the HF config decides it, and stages need no empty layers": {MEGATRON: "num_layers noop_layers"},
    "kernel: `use_fused_weight_gradient` switches this fusion": {MEGATRON: "no_gradient_accumulation_fusion"},
    "kernel: the platform chooses its kernels": {
        MEGATRON: "use_flash_attn attention_softmax_in_fp32 no_masked_softmax_fusion no_bias_dropout_fusion "
        "gemm_gradient_accumulation_fusion lora_fusion transformer_impl "
        "moe_permutation_async_comm moe_token_dispatcher_type moe_alltoall_overlap_comm moe_tp_extend_ep "
        "use_fused_moe_token_permute_and_unpermute context_parallel_algo use_cp_send_recv_overlap "
        "use_fused_ring_attention_update use_ascend_coc coc_mode coc_parallel_num coc_fused_kernel "
        "recompute_activation_function accumulate_allreduce_grads_in_fp32"
    },
    "kernel: sequences are always packed, and attend only to themselves": {
        MEGATRON: "shape_order variable_seq_lengths no_pad_to_seq_lengths pad_to_multiple_of reset_attention_mask "
        "reset_position_ids tokenizer_padding_side",
        RL: "use_remove_padding",
    },
    "kernel: mm_rl sets up the engine itself": {
        GENERATE: "torchair_graph ascend_scheduler_config_enabled num_scheduler_steps enable_prefix_caching "
        "expert_map_path eplb_token_collects eplb_token_save_path limit_mm_image_per_prompt limit_mm_video_per_prompt"
    },
    "transport: the platform's own collective back end is used": {MEGATRON: "distributed_backend"},
    "transport: a group carries all that it needs": {MEGATRON: "dataset_additional_keys"},
    "transport: whole groups travel by reference": {
        RL: "reward_dispatch_size adv_dispatch_size actor_rollout_dispatch_size actor_update_dispatch_size "
        "actor_logprob_dispatch_size ref_dispatch_size dynamic_sampling_dispatch_size kl_dispatch_size "
        "actor_image_embeds_dispatch_size use_dp_batch_balance zmq_communication hccl_buffersize data_strategy "
        "transfer_queue_data_shard_num transfer_queue_data_shard_port_base async_engine "
        "num_cpus_for_placement_group reuse_image_embeds"
    },
    "transport: `max_staleness` says what waits for what": {RL: "blocking"},
    "transport: the engine always returns ids and their log-probs": {SAMPLING: "logprobs detokenize"},
    "transport: it only moves tensors, which `mm-rl plan` counts as mm_rl holds them": {
        MEGATRON: "swap_optimizer swap_attention reuse_fp32_param overlap_param_gather "
        "num_layers_per_virtual_pipeline_stage"
    },
    "transport: a checkpoint always holds what is trained, with its optimizer and random state": {
        MEGATRON: "no_save_optim no_save_rng lora_ckpt_filter"
    },
    "transport: the token budget limits every kind of pass": {
        RL: "actor_forward_micro_batch_size ref_forward_micro_batch_size vit_forward_micro_batch_size "
        "dynamic_max_batch_size ref_dynamic_max_batch_size actor_dynamic_max_batch_size update_dynamic_max_batch_size"
    },
    "transport: `num_cpus_for_local_task` counts the reward processes": {RL: "verifier_parallel"},
    "transport: with LoRA, the reference is always the actor without its adapters": {RL: "share_backbone"},
    "feature off: only fp16 uses it": {MEGATRON: "initial_loss_scale"},
    "transport: the critic has the actor's devices, layout, budgets and run folder": {
        RL: "critic_update_dispatch_size critic_value_dispatch_size",
        CRITIC: "model tensor_model_parallel_size pipeline_model_parallel_size micro_batch_size save finetune "
        "no_load_optim no_load_rng",
    },
    "feature off: kl_ctrl_type is fixed": {RL: "kl_horizon kl_target"},
    "feature off: partial_rollout_max_split is 1": {RL: "require_max_age_all_finished"},
    "feature off: multi_turn_enable is false": {
        RL: "tool_config_path max_tool_calls max_parallel_calls max_total_response_length max_tool_response_length "
        "tool_response_truncate_side tool_parser_format"
    },
}
ALWAYS_INERT = {
    section + name: reason
    for reason, sections in _INERT_BY_REASON.items()
    for section, names in sections.items()
    for name in names.split()
}

NO_DROPOUT = "dropout would make the trainer's policy differ from the engine's"
# Keys with one supported value, and what to tell those who ask for another.
ONLY_VALUE: dict[str, tuple[Any, str]] = {
    **dict.fromkeys((MEGATRON + "attention_dropout", MEGATRON + "hidden_dropout"), (0, NO_DROPOUT)),
    RL + "kl_ctrl_type": ("fixed", "the KL weight is constant"),
    RL + "rule_reward": (True, "there is no reward model"),
    GENERATE + "infer_pipeline_parallel_size": (1, "the engine has no pipeline stages"),
    MEGATRON + "optimizer": ("adam", "the optimizer is AdamW"),
    MEGATRON + "attention_mask_type": ("causal", "the decoder is causal"),
    MEGATRON + "full_shuffle_instruction_dataset": (False, "rows are shuffled within each pass, not across passes"),
    MEGATRON + "is_pairwise_dataset": (False, "rows hold a prompt and an answer"),
    MEGATRON + "prompt_type": (None, "prompts get the tokenizer's own chat template"),
    RL + "use_kl_in_reward": (False, "`reward_kl_coef` puts the KL into the reward"),
    RL + "multi_turn_enable": (False, "MindSpeed's tool classes do not run here; see `agent_config.tools`"),
    RL + "partial_rollout_max_split": (1, "responses are not cut into rounds; see `partial_rollout`"),
    RL + "colocate_actor_and_vit": (False, "the tower is always a part of the actor"),
    RL + "reward_resource": (None, "there is no reward model"),
    RL + "critic_resource": (None, "the critic runs on the actor's devices"),
    **dict.fromkeys((RL + "reference_resource", RL + "vit_resource"), (None, "it runs on the actor's devices")),
}


def _auxiliary_switches(config: Config) -> Iterator[tuple[bool, str, str, str]]:
    """For the critic and distillation: whether some keys are off, their section and names, and why."""
    critic, distillation = config.critic, config.distillation
    yield critic.decay == "constant", CRITIC, "min_lr", "lr_decay_style is constant"
    yield not config.loss.needs_critic, "", " ".join(keys_of("critic")), "only `gae` uses it"
    yield not distillation.candidates, DISTILLATION, "topk log_prob_min_clamp", f"loss_mode is {distillation.mode}"
    yield not distillation.as_advantage, DISTILLATION, "clip_ratio_low clip_ratio_high", "use_policy_gradient is false"
    of_rewards = keys_of("loss", "estimator policy_loss divide_by_std clip clip_low clip_high clip_higher")
    of_rewards += keys_of("distillation", "weight")
    yield distillation.alone, "", " ".join(of_rewards), "use_task_rewards is false"
    weights = keys_of("loss", "importance_cap importance_level importance_bounds importance_normalized")
    yield distillation.alone and not distillation.as_advantage, "", " ".join(weights), "there is no policy gradient"
    yield not distillation.teachers, "", " ".join(keys_of("distillation")), "there is no teacher"


def keys_without_effect(config: Config) -> dict[str, str]:
    """The given keys that change nothing in this recipe, each with its reason."""
    reasons = dict(ALWAYS_INERT)
    budgets = "update_max_packing_token_size actor_max_packing_token_size ref_max_packing_token_size"
    overlong_keys = "rollout_max_tokens overlong_buffer overlong_buffer_penalty_factor"
    offload_keys = "offload_train_optimizer offload_train_grad offload_train_param"
    environment_keys = "environment_kwargs environment_timeout max_parallel_episodes"
    flat_schedule = config.optimizer.decay == "constant" and not config.optimizer.warmup_share
    supervised = config.run.stage == "sft"
    on_policy = config.disaggregation.colocated and not config.disaggregation.partial_rollout
    estimator, loss = config.loss.estimator, config.loss.policy_loss
    clips, unclipped = "clip_higher_enable clip_ratio clip_ratio_low clip_ratio_high", ("reinforce", "sapo")
    for off, section, names, switch in (
        (estimator not in ("reinforce_plus_plus", "gae"), RL, "gamma", f"adv_estimator is {estimator}"),
        (estimator != "gdpo", RL, "gdpo_reward_keys gdpo_reward_weights", f"adv_estimator is {estimator}"),
        (estimator not in ("grpo", "gdpo"), RL, "norm_adv_by_std", f"adv_estimator is {estimator}"),
        (estimator in ESTIMATOR_NAMES, RL, "adv_estimator_kwargs", f"adv_estimator is {estimator}"),
        (config.filter.enabled and estimator == "gdpo", RL, "filter_groups_metric", "the filter looks at GDPO's parts"),
        (loss in LOSS_NAMES, RL, "policy_loss_kwargs", f"policy_loss is {loss}"),
        (loss != "sapo", RL, "tau_pos tau_neg", f"policy_loss is {loss}"),
        (loss in unclipped or loss not in LOSS_NAMES, RL, f"{clips} clip_ratio_c", f"policy_loss is {loss}"),
        (loss == "cispo", RL, "clip_ratio_c", f"policy_loss is {loss}"),
        (not config.validation.samples, "", " ".join(keys_of("validation", but="samples logged_rows")), "its n is 0"),
        (not config.batch.token_budgets, RL, budgets, "use_dynamic_bsz is false"),
        (config.batch.token_budgets, ACTOR, "micro_batch_size", "use_dynamic_bsz is true"),
        (not config.loss.kl_weight, RL, "kl_penalty kl_ctrl_type", "init_kl_coef is 0"),
        (not config.has_frozen_pass, RL, "ref_max_packing_token_size", "init_kl_coef is 0"),
        (not config.loss.reward_kl_weight, RL, "reward_kl_penalty", "reward_kl_coef is 0"),
        (config.loss.chosen_aggregation, RL, "token_level_loss", "loss_agg_mode is set"),
        (config.loss.aggregation != "seq-mean-token-sum-norm", RL, "loss_scale_factor", "loss_agg_mode is another"),
        (not config.lora.rank, ACTOR, "lora_alpha lora_dropout lora_target_modules", "lora_rank is 0"),
        (config.lora.rank and not supervised, ACTOR, "lora_dropout", "RL has no dropout"),
        (not supervised, MEGATRON, "response_template", "stage is not sft"),
        (MEGATRON + "train_iters" in config.given, MEGATRON, "train_epochs", "train_iters is set"),
        (on_policy, RL, "max_staleness", "use_integrated_worker is true and partial_rollout is false"),
        (config.servers.addresses, RL, "rollout_resource.num_npus", "the servers do the rollout"),
        (not config.disaggregation.colocated, GENERATE, offload_keys, "use_integrated_worker is false"),
        (not config.servers.addresses, "", " ".join(keys_of("servers", but="addresses")), "there are no servers"),
        (not config.agent.has_episodes, "", " ".join(keys_of("agent", but="tools environment")), "there are no tools"),
        (not config.agent.tools, AGENT, "describe_tools tool_timeout max_parallel_calls", "there are no tools"),
        (not config.agent.environment, AGENT, environment_keys, "there is no environment"),
        ("python" not in config.agent.tools, "", " ".join(PYTHON_KEYS), "python is not among the tools"),
        *_auxiliary_switches(config),
        (supervised, "", " ".join(RL_KEYS), "stage is sft"),
        (config.loss.clip_higher, RL, "clip_ratio", "clip_higher_enable is true"),
        (not config.loss.clip_higher, RL, "clip_ratio_low clip_ratio_high", "clip_higher_enable is false"),
        (not config.filter.enabled, "", " ".join(keys_of("filter", but="enabled")), "filter_groups_enable is false"),
        (not config.reward.overlong_enabled, RL, overlong_keys, "overlong_buffer_enable is false"),
        (config.data.multimodal, MEGATRON, "seq_length", "it cuts prompts only when is_multimodal is false"),
        (config.optimizer.decay == "constant", ACTOR, "min_lr", "lr_decay_style is constant"),
        (flat_schedule, ACTOR, "lr_decay_iters", "lr_decay_style is constant"),
        (not config.optimizer.on_host, MEGATRON, "optimizer_offload_fraction", "optimizer_cpu_offload is false"),
        (config.layout.tp == 1, MEGATRON, "sequence_parallel", "tensor_model_parallel_size is 1"),
        (config.model.recompute != "full", ACTOR, "recompute_method recompute_num_layers", "recompute is not full"),
    ):
        if off:
            reasons |= {section + name: f"feature off: {switch}" for name in names.split()}
    for alias, native in ALIASES.items():
        if native[0] in reasons:
            reasons[alias] = reasons[native[0]]
        elif "expert" not in alias and all(config.given.get(name) is not None for name in native):
            reasons[alias] = f"feature off: {native[0].rpartition('.')[2]} is set"
    return {name: reasons[name] for name in config.given if name in reasons}
