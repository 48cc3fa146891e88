"""verl's model, loss, optimizer and layout. AgentSDK's trainer has the same keys."""

import re

from mm_rl.config.implied import HF_MODULES
from mm_rl.importers.draft import Draft, short
from mm_rl.importers.foreign import Foreign
from mm_rl.importers.verl_tables import ACTOR, MODEL, REFERENCE, ROLLOUT

_MEGATRON = ACTOR + "megatron."
_PRECISIONS = ("bf16", "bfloat16", "fp32", "float32")
_IMAGE_ENCODER = re.compile(r"[.*^]*(visual|vision_tower|vision_model)[\\.*$]*")


def translate_actor(source: Foreign, draft: Draft) -> None:
    """Call this after the batch's keys are read, since the group filter decides which algorithm this is."""
    _model(source, draft)
    _policy_loss(source, draft)
    _kl_terms(source, draft)
    _corrections(source, draft)
    _optimizer(source, draft)
    _layout(source, draft)
    _passes(source, draft)


def _model(source: Foreign, draft: Draft) -> None:
    if not draft.carry("load", source, MODEL + "path", str) and not source.given(MODEL + "path"):
        source.fault(MODEL + "path", "is not set. Name the model to train")
    draft.carry("tokenizer_name_or_path", source, f"{MODEL}tokenizer_path data.tokenizer", str)
    draft.carry("trust_remote_code", source, f"{MODEL}trust_remote_code data.trust_remote_code", bool)
    frozen = source.get(ACTOR + "freeze_vision_tower", bool, False)
    origin = "actor.freeze_vision_tower" if frozen else "verl trains all of a model with images"
    source.refuse(
        MODEL + "lora.adapter_path", "Megatron's adapter files are not read; give PEFT's as lora_adapter_path"
    )
    if adapter := source.get(MODEL + "lora_adapter_path", str):
        draft.set("lora_adapter_path", adapter, "model.lora_adapter_path; it gives rank, alpha and targets")
        shape = f"{MODEL}lora_rank {MODEL}lora_alpha {MODEL}target_modules {MODEL}exclude_modules"
        source.skip(shape, "in verl too, the adapter's own settings decide")
    elif source.get(MODEL + "lora_rank", int, 0) > 0:
        draft.carry("lora_rank", source, MODEL + "lora_rank", int)
        draft.carry("lora_alpha", source, MODEL + "lora_alpha", float, 16)
        draft.carry("lora_target_modules", source, MODEL + "target_modules", list[str], ["all-linear"])
        if excludes_image_encoder(source, MODEL + "exclude_modules"):
            frozen, origin = True, "model.exclude_modules"
    elif source.get(MODEL + "lora.rank", int, 0) > 0:
        draft.carry("lora_rank", source, MODEL + "lora.rank", int)
        draft.carry("lora_alpha", source, MODEL + "lora.alpha", float, 32)
        fused = source.get(MODEL + "lora.target_modules", list[str], list(HF_MODULES))
        targets = [target for name in fused for target in HF_MODULES.get(name, [name])]
        draft.set("lora_target_modules", targets, "model.lora.target_modules, by their HF names")
        frozen, origin = True, "Megatron's LoRA adapts the decoder alone"
    if frozen or not (adapter or draft.value("lora_rank")):
        draft.set("freeze_vision_tower", frozen, origin)
        draft.set("freeze_projector", frozen)
    # Each of verl's two back ends reads only its own LoRA keys.
    if not (adapter or source.get(MODEL + "lora_rank", int, 0) > 0):
        source.skip(f"{MODEL}lora_alpha {MODEL}target_modules {MODEL}exclude_modules", "feature off: lora_rank is 0")
    if source.get(MODEL + "lora.rank", int, 0) <= 0:
        source.skip(MODEL + "lora.*", "feature off: lora.rank is 0")
    if True in [source.get(f"{role}megatron.use_dist_checkpointing", bool) for role in (ACTOR, REFERENCE)]:
        source.skip("*.megatron.dist_checkpointing_path", "weights: taken for a conversion of model.path")
        draft.notes.append(
            "The weights come from model.path. If dist_checkpointing_path holds other weights than a conversion "
            "of those, export them with verl's model_merger and set actor_config.load to the result."
        )
    modes = f"{ACTOR}router_replay.mode {_MEGATRON}router_replay.mode"
    replay = source.choice(modes, {"disabled": None, "R2": "trainer", "R3": "engine"}, "disabled")
    draft.set("routing_replay", replay, "router_replay.mode")


def excludes_image_encoder(source: Foreign, key: str) -> bool:
    patterns = source.get(key, list[str], [])
    if not all(map(_IMAGE_ENCODER.fullmatch, patterns)):
        source.fault(key, "can leave out only the vision tower. List target_modules instead")
    return bool(patterns)


def _policy_loss(source: Foreign, draft: Draft) -> None:
    if (estimator := source.get("algorithm.adv_estimator", str, "gae")) != "grpo":
        named = estimator if source.given("algorithm.adv_estimator") else "not set, which means gae"
        source.fault("algorithm.adv_estimator", f"is {named}, but only group advantages are supported. Set it to grpo")
    by_sample = source.choice(ACTOR + "policy_loss.loss_mode", {"vanilla": False, "gspo": True}, "vanilla")
    draft.set("algorithm", "gspo" if by_sample else "dapo" if draft.value("filter_groups_enable") else "grpo")
    draft.carry("mini_batch_size", source, ACTOR + "ppo_mini_batch_size", int, 256)
    draft.carry("epochs", source, ACTOR + "ppo_epochs", int)
    draft.carry("shuffle_mini_batch", source, ACTOR + "shuffle", bool)
    draft.carry("norm_adv_by_std", source, "algorithm.norm_adv_by_std_in_grpo", bool)
    for side in ("clip_ratio_low", "clip_ratio_high"):
        # Only a side that is set to null falls back on clip_ratio.
        nulled = source.is_null(ACTOR + side)
        draft.carry(side, source, f"{ACTOR}{side} {ACTOR}clip_ratio" if nulled else ACTOR + side, float, 0.2)
    source.skip(ACTOR + "clip_ratio", "in verl too, clip_ratio_low and clip_ratio_high decide, even by their defaults")
    if by_sample:
        source.skip(ACTOR + "clip_ratio_c", "feature off: GSPO has no dual clip")
        if source.get(ACTOR + "loss_agg_mode", str, "token-mean") != "seq-mean-token-mean":
            draft.notes.append("GSPO averages each sample first. Here its KL and entropy terms do too, unlike verl's.")
    else:
        draft.carry("clip_ratio_c", source, ACTOR + "clip_ratio_c", float, 3.0)
        by_token = source.get(ACTOR + "use_token_level_loss", bool, True)
        usual = "token-mean" if by_token else "seq-mean-token-mean"
        draft.carry("loss_agg_mode", source, ACTOR + "loss_agg_mode", str, usual)
    draft.carry("loss_scale_factor", source, ACTOR + "loss_scale_factor", float)
    if source.get(ACTOR + "entropy_coeff", float):
        draft.carry("entropy_coeff", source, ACTOR + "entropy_coeff", float)


def _kl_terms(source: Foreign, draft: Draft) -> None:
    if source.get(ACTOR + "use_kl_loss", bool, False):
        draft.carry("init_kl_coef", source, ACTOR + "kl_loss_coef", float, 0.001)
        draft.carry("kl_penalty", source, ACTOR + "kl_loss_type", str)
    source.skip(ACTOR + "kl_loss_*", "feature off: use_kl_loss is false")
    if source.get("algorithm.use_kl_in_reward", bool, False):
        draft.carry("reward_kl_coef", source, "algorithm.kl_ctrl.kl_coef", float, 0.001)
        draft.carry("reward_kl_penalty", source, "algorithm.kl_penalty", str)
        source.only("algorithm.kl_ctrl.type", ("fixed",), "the KL weight is constant")
        source.skip("algorithm.kl_ctrl.*", "feature off: the KL weight is fixed")
    source.skip("algorithm.kl_ctrl.* algorithm.kl_penalty", "feature off: use_kl_in_reward is false")


def _corrections(source: Foreign, draft: Draft) -> None:
    section = "algorithm.rollout_correction."
    if source.choice(section + "rollout_is", {"token": True, "null": False}, "null"):
        draft.carry("importance_weight_cap", source, section + "rollout_is_threshold", float, 2.0)
    elif source.get(ACTOR + "tis_imp_ratio_cap", float, -1) > 0:
        draft.carry("importance_weight_cap", source, ACTOR + "tis_imp_ratio_cap", float)
    draft.carry("use_engine_logprobs", source, section + "bypass_mode", bool)
    source.only(f"{section}rollout_is_batch_normalize", (False,), "importance weights are not rescaled")
    source.only(f"{section}loss_type", ("ppo_clip",), "the loss is always the clipped one")
    source.refuse(f"{section}rollout_rs {section}rollout_token_veto_threshold", "no sample is rejected by its weight")
    source.skip(section + "*threshold*", "feature off: no correction uses it")


def _optimizer(source: Foreign, draft: Draft) -> None:
    section = ACTOR + "optim."
    rate = draft.carry("lr", source, section + "lr", float, 1e-6)
    draft.carry("weight_decay", source, section + "weight_decay", float, 0.01)
    draft.carry("clip_grad", source, f"{ACTOR}grad_clip {section}clip_grad", float)
    carry_betas(source, draft, section + "betas")
    if source.get(section + "lr_decay_steps", int, -1) > 0:
        draft.carry("lr_decay_iters", source, section + "lr_decay_steps", int)
    if source.get(section + "lr_warmup_steps", int, -1) > 0:
        draft.carry("lr_warmup_iters", source, section + "lr_warmup_steps", int)
        source.skip(section + "lr_warmup_steps_ratio", "lr_warmup_steps decides")
    else:
        draft.carry("lr_warmup_fraction", source, section + "lr_warmup_steps_ratio", float)
    styles = f"{section}warmup_style {section}lr_scheduler_type {section}lr_decay_style"
    draft.carry("lr_decay_style", source, styles, str)
    draft.carry("min_lr", source, section + "min_lr", float)
    if ratio := source.get(section + "min_lr_ratio", float):
        draft.set("min_lr", ratio * rate, "actor.optim.min_lr_ratio x lr")


def carry_betas(source: Foreign, draft: Draft, key: str) -> None:
    if len(betas := source.get(key, list[float], [])) == 2:
        draft.set("adam_beta1", betas[0], short(key))
        draft.set("adam_beta2", betas[1])
    elif betas:
        source.fault(key, "must hold two numbers")


def carry_ranks(source: Foreign, draft: Draft) -> int:
    ranks = source.get("trainer.nnodes", int, 1) * source.get("trainer.n_gpus_per_node", int, 8)
    draft.set("actor_resource.num_npus", ranks, "trainer.nnodes x n_gpus_per_node")
    return int(ranks)


def _layout(source: Foreign, draft: Draft) -> None:
    ranks = carry_ranks(source, draft)
    for name in ("tensor_model", "pipeline_model", "context", "expert_model"):
        draft.carry(f"{name}_parallel_size", source, f"{_MEGATRON}{name}_parallel_size", int)
    draft.carry("sequence_parallel", source, _MEGATRON + "sequence_parallel", bool)
    draft.carry("use_distributed_optimizer", source, _MEGATRON + "use_distributed_optimizer", bool)
    if source.get(MODEL + "enable_gradient_checkpointing", bool, False):
        draft.set("recompute_granularity", "full", "model.enable_gradient_checkpointing")
    for name, kind in (("granularity", str), ("method", str), ("num_layers", int)):
        older = f"{MODEL}gradient_checkpointing_kwargs.activations_checkpoint_{name}"
        draft.carry(
            f"recompute_{name}", source, f"{_MEGATRON}override_transformer_config.recompute_{name} {older}", kind
        )
    source.only("*.fsdp_config.dtype *.megatron.dtype", ("bfloat16", "bf16"), "training is in bf16 or fp32")
    source.only("*.fsdp_config.model_dtype *.fsdp_config.mixed_precision.*", _PRECISIONS, "training is in bf16 or fp32")
    if str(source.raw(ACTOR + "fsdp_config.mixed_precision.param_dtype")) in ("fp32", "float32"):
        draft.set("bf16", False, "actor.fsdp_config.mixed_precision.param_dtype")
    draft.carry("npu_deterministic", source, ACTOR + "fsdp_config.full_determinism", bool)
    sharding = source.skip(
        "*.strategy model_engine *.fsdp_config.* *.ulysses_sequence_parallel_size *.deepspeed* *.zero_stage "
        f"{MODEL}enable_activation_offload",
        "layout: replaced by auto_layout",
    )
    by_megatron = "megatron" in str(source.raw(ACTOR + "strategy")) or draft.value("tensor_model_parallel_size")
    draft.set("auto_layout", True, "the planner chooses the parallel sizes left out; `mm-rl plan` shows them")
    if not by_megatron:
        keys = f" ({len(sharding)} keys)" if sharding else ""
        draft.notes.append(
            f"FSDP's sharding{keys} became an automatic Megatron layout for {ranks} ranks: the planner chooses "
            "the tensor, pipeline, context and expert parallel sizes, and `mm-rl plan` shows them."
        )


def _passes(source: Foreign, draft: Draft) -> None:
    sizes = f"{ACTOR}ppo_micro_batch_size* {ROLLOUT}log_prob_micro_batch_size* {REFERENCE}log_prob_micro_batch_size*"
    budgets = {
        "update": ACTOR + "ppo_max_token_len_per_gpu",
        "actor": ROLLOUT + "log_prob_max_token_len_per_gpu",
        "ref": REFERENCE + "log_prob_max_token_len_per_gpu",
    }
    if draft.carry("use_dynamic_bsz", source, ACTOR + "use_dynamic_bsz", bool):
        prompt = source.get("data.max_prompt_length", int, 512)
        longest = prompt + source.get("data.max_response_length", int, 512)
        usual, cp = source.get(budgets["update"], int, 16384), draft.value("context_parallel_size") or 1
        for purpose, key in budgets.items():
            tokens = source.get(key, int, usual) * cp
            origin = short(key) if tokens >= longest else f"{short(key)}, raised to one longest sample"
            draft.set(f"{purpose}_max_packing_token_size", max(tokens, longest), origin)
        source.skip(sizes, "feature off: use_dynamic_bsz is true")
    else:
        if not draft.carry("micro_batch_size", source, ACTOR + "ppo_micro_batch_size_per_gpu", int):
            ranks = max(draft.value("actor_resource.num_npus"), 1)
            per_rank = source.get(ACTOR + "ppo_micro_batch_size", int, 0) // ranks
            draft.set("micro_batch_size", per_rank or None, "actor.ppo_micro_batch_size over the ranks")
        source.skip(sizes, "micro_batch_size limits every kind of pass")
        source.skip(" ".join(budgets.values()), "feature off: use_dynamic_bsz is false")
    source.skip("*.log_prob_use_dynamic_bsz", "the actor's use_dynamic_bsz decides for every kind of pass")
