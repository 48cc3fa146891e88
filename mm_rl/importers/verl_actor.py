"""verl's actor and critic: model, optimizer and layout. AgentSDK's trainer has the same keys."""

import re

from mm_rl.config.implied import HF_MODULES
from mm_rl.config.settings.declaration import CRITIC
from mm_rl.importers.draft import Draft, short
from mm_rl.importers.foreign import Foreign
from mm_rl.importers.verl_algorithm import translate_algorithm
from mm_rl.importers.verl_tables import ACTOR, MODEL, REFERENCE, ROLLOUT

_MEGATRON = ACTOR + "megatron."
_PRECISIONS = ("bf16", "bfloat16", "fp32", "float32")
_IMAGE_ENCODER = re.compile(r"[.*^]*(visual|vision_tower|vision_model)[\\.*$]*")


def translate_actor(source: Foreign, draft: Draft) -> None:
    """Call this after the batch's keys are read, since the group filter decides which algorithm this is."""
    _model(source, draft)
    translate_algorithm(source, draft)
    _optimizer(source, draft, ACTOR, "", 1e-6)
    _critic(source, draft)
    _router(source, draft)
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
    modes = f"{ACTOR}router_replay.mode {_MEGATRON}router_replay.mode {ACTOR}veomni.router_replay.mode"
    replay = source.choice(modes, {"disabled": None, "R2": "trainer", "R3": "engine"}, "disabled")
    draft.set("routing_replay", replay, "router_replay.mode")


def excludes_image_encoder(source: Foreign, key: str) -> bool:
    patterns = source.get(key, list[str], [])
    if not all(map(_IMAGE_ENCODER.fullmatch, patterns)):
        source.fault(key, "can leave out only the vision tower. List target_modules instead")
    return bool(patterns)


def _optimizer(source: Foreign, draft: Draft, role: str, section: str, usual_rate: float) -> None:
    """`role` is the start of verl's keys for the actor or the critic, and `section` that of ours."""
    optim = role + "optim."
    rate = draft.carry(section + "lr", source, optim + "lr", float, usual_rate)
    draft.carry(section + "weight_decay", source, optim + "weight_decay", float, 0.01)
    # The critic's would default to the actor's.
    draft.carry(section + "clip_grad", source, f"{role}grad_clip {optim}clip_grad", float, 1.0 if section else None)
    carry_betas(source, draft, optim + "betas", section)
    if source.get(optim + "lr_decay_steps", int, -1) > 0:
        draft.carry(section + "lr_decay_iters", source, optim + "lr_decay_steps", int)
    if source.get(optim + "lr_warmup_steps", int, -1) > 0:
        draft.carry(section + "lr_warmup_iters", source, optim + "lr_warmup_steps", int)
        source.skip(optim + "lr_warmup_steps_ratio", "lr_warmup_steps decides")
    else:
        draft.carry(section + "lr_warmup_fraction", source, optim + "lr_warmup_steps_ratio", float)
    styles = f"{optim}warmup_style {optim}lr_scheduler_type {optim}lr_decay_style"
    draft.carry(section + "lr_decay_style", source, styles, str)
    draft.carry(section + "min_lr", source, optim + "min_lr", float)
    if ratio := source.get(optim + "min_lr_ratio", float):
        draft.set(section + "min_lr", ratio * rate, f"{short(optim)}min_lr_ratio x lr")


def carry_betas(source: Foreign, draft: Draft, key: str, section: str = "") -> None:
    usual = [0.9, 0.999] if section and draft.value("adam_beta1") is not None else []
    if len(betas := source.get(key, list[float], usual)) == 2:
        draft.set(section + "adam_beta1", betas[0], short(key))
        draft.set(section + "adam_beta2", betas[1])
    elif betas:
        source.fault(key, "must hold two numbers")


def _critic(source: Foreign, draft: Draft) -> None:
    if draft.value("adv_estimator") != "gae":
        source.skip("critic.*", "feature off: only gae has a critic")
        return
    draft.carry(CRITIC + "load", source, "critic.model.path", str)
    draft.carry(CRITIC + "epochs", source, "critic.ppo_epochs", int)
    draft.carry("cliprange_value", source, "critic.cliprange_value", float)
    for part in ("freeze_vision_tower", "freeze_projector"):
        draft.set(CRITIC + part, False, "verl trains all of the critic")
    _optimizer(source, draft, "critic.", CRITIC, 1e-5)
    shared = {
        "ppo_mini_batch_size": "mini_batch_size",
        "loss_agg_mode": "loss_agg_mode",
        "shuffle": "shuffle_mini_batch",
    }
    for name, ours in shared.items():
        source.only(f"critic.{name}", (draft.value(ours) or False,), "the critic takes the actor's mini-batches")
    source.only("critic.model.lora_rank critic.model.lora.rank", (0,), "all of the critic is trained")
    source.skip(
        "critic.fsdp.* critic.megatron.* critic.*micro_batch_size* critic.*_per_gpu critic.checkpoint.* "
        "critic.use_dynamic_bsz critic.model.enable_* critic.model.trust_remote_code critic.model.tokenizer_path",
        "layout: the critic runs on the actor's devices, with its layout, token budgets and tokenizer",
    )


def _router(source: Foreign, draft: Draft) -> None:
    for name, kind in (("aux_loss_coeff", float), ("z_loss_coeff", float), ("router_load_balancing_type", str)):
        draft.carry(f"moe_{name}", source, f"{_MEGATRON}override_transformer_config.moe_{name}", kind)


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
    host = ACTOR + "optim.override_optimizer_config.optimizer_"
    # Megatron's fraction defaults to 0, which offloads nothing.
    if source.get(host + "cpu_offload", bool) and source.get(host + "offload_fraction", float):
        draft.carry("optimizer_cpu_offload", source, host + "cpu_offload", bool)
        draft.carry("optimizer_offload_fraction", source, host + "offload_fraction", float)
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
    source.only("*.veomni.mixed_precision", (True,), "for fp32, set megatron_training.bf16 to false")
    source.refuse("*.veomni.load_checkpoint_path", "VeOmni's checkpoints are not read; export it, and give model.path")
    determinism = f"{ACTOR}fsdp_config.full_determinism {ACTOR}veomni.full_determinism"
    draft.carry("npu_deterministic", source, determinism, bool)
    sharding = source.skip(
        "*.strategy model_engine *.fsdp_config.* *.ulysses_sequence_parallel_size *.deepspeed* *.zero_stage "
        f"{MODEL}enable_activation_offload *.model_engine *.veomni.* *.megatron.use_megatron_fsdp",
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
