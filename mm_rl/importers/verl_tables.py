"""verl's keys that become no setting: those that are refused, and those without effect."""

from typing import Any

from mm_rl.config.inert import NO_DROPOUT
from mm_rl.importers.draft import Draft
from mm_rl.importers.foreign import Foreign

ACTOR, MODEL = "actor_rollout_ref.actor.", "actor_rollout_ref.model."
ROLLOUT, REFERENCE = "actor_rollout_ref.rollout.", "actor_rollout_ref.ref."
_TRANSFORMER = ACTOR + "megatron.override_transformer_config."
_VLLM = ROLLOUT + "engine_kwargs.vllm."


def _under(section: str, names: str) -> str:
    return " ".join(section + name for name in names.split()) + " "


_TOOL_FILES = f"{ROLLOUT}multi_turn.*_path data.tool_config_path"
_NO_CLASSES = "verl's classes do not run here"
_NO_AGENTS = "verl's agent loops and tool classes do not run here; see agent_config.tools"
# Keys, the values that ask for nothing, and why others cannot be honoured.
_ONLY: list[tuple[str, tuple[Any, ...], str]] = [
    ("reward_model.enable reward.reward_model.enable", (False,), "there is no reward model; see llm_judge"),
    ("*sandbox_fusion.url", (), "no built-in verifier runs code; name your own in custom_reward_function"),
    ("*reward_kwargs.*", (), "it goes to verl's reward manager; a function takes custom_reward_function.reward_kwargs"),
    ("*reward_manager.module.path *.reward_loop_module_path", (), "rewards are functions, not classes"),
    ("algorithm.use_pf_ppo", (False,), "samples are not drawn again by their rewards"),
    ("trainer.default_hdfs_dir", (), "checkpoints go to a folder"),
    ("trainer.v1.trainer_mode", ("sync",), "of the asynchronous trainers, fully_async_main and one-step-off are read"),
    (_under("data.", "custom_cls.path sampler.class_path datagen.path"), (), f"{_NO_CLASSES}; write rows to a file"),
    (_under(MODEL, "external_lib hf_config_path custom_chat_template"), (), "the model's folder alone describes it"),
    (MODEL + "lora.type", ("lora",), "only plain LoRA is supported"),
    (MODEL + "lora.exclude_modules", (), "modules are chosen by target_modules alone"),
    (MODEL + "lora.freeze_*", (True,), "with LoRA, only the adapters are trained"),
    (_under(MODEL, "lora.dropout override_config.*drop*") + _TRANSFORMER + "*_dropout", (0.0,), NO_DROPOUT),
    (MODEL + "override_config.*freeze_moe_router", (False,), "the router is always trained"),
    (_TRANSFORMER + "moe_router_enable_expert_bias", (False,), "no supported router has a bias"),
    (MODEL + "lora.lora_A_init_method", ("kaiming",), "A starts as in PEFT"),
    (MODEL + "lora.lora_B_init_method", ("zero",), "B starts at zero"),
    (_under(MODEL, "mtp.enable*") + "*.qat.enable", (False,), "that kind of training is not supported"),
    (REFERENCE + "model.*path", (), "the reference is the model that training starts from"),
    ("*.router_replay.replay_file", (), "routes are replayed from this iteration, not from a file"),
    ("async_training.compute_prox_log_prob", (False,), "the old log-probs come from one version of the weights"),
    ("data.audio_key", ("audios",), "audio is not supported"),
    (ACTOR + "optim.optimizer", ("AdamW", "adam"), "the optimizer is AdamW"),
    (_under(ACTOR, "optim.main_grads_dtype optim.exp_avg*_dtype"), ("fp32",), "gradients and moments are in fp32"),
    ("trainer.checkpoint_callback_class trainer.v1.sampler.custom_sampler.path", (), _NO_CLASSES),
    (ACTOR + "optim.num_cycles", (0.5,), "a cosine schedule falls once"),
    (ACTOR + "optim.lr_warmup_init", (0.0,), "the warm-up starts at 0"),
    (ACTOR + "optim.weight_decay_incr_style", ("constant",), "the weight decay is constant"),
    (ACTOR + "optim.total_training_steps", (-1,), "verl overwrites it; lr_decay_steps shortens the schedule"),
    (f"{ACTOR}load_weight {REFERENCE}load_weight", (True,), "training starts from the model's weights"),
    (ROLLOUT + "do_sample", (True,), "greedy responses would all be alike"),
    (ROLLOUT + "multi_turn.enable", (False,), _NO_AGENTS),
    (_under(ROLLOUT, "agent.agent_loop_config_path agent.custom_async_server.path"), (), _NO_AGENTS),
    (_TOOL_FILES, (), _NO_AGENTS),
    (ROLLOUT + "repetition_penalty", (1.0,), "a penalty would make the engine's policy differ from the trainer's"),
    (ROLLOUT + "agent.default_agent_loop", ("single_turn_agent",), _NO_AGENTS),
    (ROLLOUT + "over_sample_rate", (0.0,), "dropping the slowest responses would favour short ones"),
    (ROLLOUT + "quantization", (), "the engine holds the trainer's own weights"),
    (ROLLOUT + "skip_rollout skip.*.enable", (False,), "every iteration samples anew"),
    (ROLLOUT + "disaggregation.enabled", (False,), "prefill and decode are apart only on servers that you start"),
]

_WITHOUT_EFFECT = {
    "layout: validation runs on the rollout's ranks, and their number is fixed": (
        _under("async_training.", "use_trainer_do_validate *dynamic_* concurrent_samples_per_replica")
    ),
    "platform: the devices are detected": "trainer.device",
    "feature off: there is no reward model": (
        _under("reward_model.", "model.* rollout.* megatron.* *micro_batch* use_dynamic_bsz *_per_gpu max_length")
        + "reward_model.n* reward_model.enable_resource_pool reward.reward_model.*"
    ),
    "feature off: nothing here uses it": (
        _under(ACTOR, "policy_loss.* tau_pos tau_neg router_replay.* megatron.router_replay.* *qat.*")
        + _under(ACTOR, "optim.lr_wsd_* optim.muon_*")
        + _under(ROLLOUT, "agent.custom_async_server.name quantization_config_file")
        + "distillation.* *reward_manager.source *reward_manager.module.name reward_model.reward_loop_* "
        + _under(ROLLOUT, "multi_turn.* skip_dump_dir disaggregation.*")
        + _under("data.", "custom_cls.* sampler.* datagen.*")
        + f"{MODEL}mtp.* algorithm.pf_ppo.* *sandbox_fusion.* skip.*"
    ),
    "layout: the reference shares the actor's layout, and is offloaded between its passes": REFERENCE + "*",
    "layout: experts are not split by TP, and stages are even and not interleaved": (
        _under(ACTOR, "megatron.expert_tensor_parallel_size megatron.virtual_pipeline_model_parallel_size")
        + _under(_TRANSFORMER, "num_layers_in_*_pipeline_stage account_for_*_in_pipeline_split context_parallel*")
        + _under(_TRANSFORMER, "pipeline_model_parallel_layout")
    ),
    "layout: the same key under actor.megatron decides": _under(
        _TRANSFORMER, "sequence_parallel use_distributed_optimizer"
    ),
    "layout: the engine's replicas fill the ranks, without pipeline stages": (
        _under(
            ROLLOUT, "data_parallel_size pipeline_model_parallel_size moe_tensor_parallel_size nnodes n_gpus_per_node"
        )
        + "rollout.nnodes rollout.n_gpus_per_node"
    ),
    "memory: trainer and engine always alternate on a shared device": (
        _under(ACTOR, "megatron.*_offload optim.override_optimizer_config.*offload* optim.*.overlap_cpu_*")
        + _under(ROLLOUT, "free_cache_engine multi_stage_wake_up")
    ),
    "kernel: sequences are always packed, logits chunked, and kernels chosen by the platform": (
        "*.use_remove_padding *.use_fused_kernels *.use_torch_compile *.entropy_checkpointing *.entropy_from_logits_* "
        "*.use_precision_aware_optimizer *.pad_to_length* "
        + _under(MODEL, "use_liger fused_kernel_options.* tiled_mlp.* override_config.*attn_implementation")
        + _under(ACTOR, "optim.optimizer_impl use_prefix_grouper megatron.override_ddp_config.*")
        + _under(_TRANSFORMER, "*_fusion use_fused_* use_flash_attn attention_backend persist_layer_norm *_l2norm")
        + _under(_TRANSFORMER, "deallocate_pipeline_outputs moe_grouped_gemm moe_token_dispatcher_type")
        + _under(_TRANSFORMER, "moe_enable_deepep moe_router_dtype moe_shared_expert_overlap recompute_modules")
    ),
    "engine: mm_rl runs vLLM, sets it up itself and fills it from the trainer": (
        _under(ROLLOUT, "name mode load_format layered_summon enable_chunked_prefill enable_prefix_caching")
        + _under(ROLLOUT, "cudagraph_capture_sizes disable_log_stats skip_tokenizer_init scheduling_policy")
        + _under(ROLLOUT, "calculate_log_probs logprobs_mode enable_rollout_routing_replay layer_name_map.*")
        + _under(_VLLM, "skip_mm_profiling disable_mm_preprocessor_cache mm_processor_cache_gb swap_space")
        + _under(_VLLM, "compilation_config* disable_cascade_attn async_scheduling limit_mm_per_prompt*")
        + _under(ROLLOUT, "engine_kwargs.sglang.* engine_kwargs.trtllm.*")
        + _under(MODEL, "lora.merge")
    ),
    "architecture: the model's config.json decides; for samples beyond its context, raise it there": (
        f"{MODEL}override_config.*max_position_embeddings {_TRANSFORMER}normalization {_TRANSFORMER}swiglu"
    ),
    "transport: each rank reads its own rows, and whole groups travel by reference": (
        _under("data.", "return_* dataloader_num_workers filter_overlong_prompts_workers image_patch_size")
        + _under("data.", "val_batch_size validation_shuffle")
        + _under(ROLLOUT, "agent.num_workers checkpoint_engine.*")
        + _under("trainer.", "balance_batch use_legacy_worker_impl use_v1 v1.* ray_wait_register_center_timeout")
        + _under("reward_model.", "launch_reward_fn_async use_reward_loop")
        + "*.use_shm *nccl_timeout ray_kwargs.* ray_init.* transfer_queue.* reward.num_workers hydra.* "
    ),
    "seeds: data.seed seeds the order of rows and mini-batches": f"{ACTOR}data_loader_seed {ACTOR}megatron.seed",
    "checkpoints: they always hold weights, optimizer and position, and the run ends with an HF export": (
        _under(ACTOR, "checkpoint.* megatron.*dist_c* megatron.*mbridge optim.use_checkpoint_opt_param_scheduler")
        + "trainer.del_local_ckpt_after_load trainer.esi_redundant_time trainer.remove_previous_ckpt_in_save "
        + "trainer.max_critic_ckpt_to_keep"
    ),
    "logging: metrics, samples and profiles go to the run folder": (
        _under("trainer.", "log_val_generations val_generations_to_log_to_wandb rollout_data_dir validation_data_dir")
        + _under(ROLLOUT, "trace.* prometheus.*")
        + f"{ACTOR}calculate_entropy *profiler.* trainer.profile_steps trainer.npu_profile.* "
        + f"{ACTOR}profile.* trainer.*_nsight_options.*"
    ),
}


def account_for_the_rest(source: Foreign, draft: Draft) -> None:
    # A row's agent_name starts verl's tools even by default, so only an explicit switch says that they are unwanted.
    switched_off = str(source.raw(ROLLOUT + "multi_turn.enable")).lower() == "false"
    if switched_off and source.skip(_TOOL_FILES, "feature off: multi_turn.enable is false"):
        draft.notes.append("No tool is called, even for rows whose agent_name would start verl's tool agent.")
    for names, allowed, why in _ONLY:
        source.only(names, allowed, why)
    if (engine := source.raw(ROLLOUT + "name")) in ("sglang", "trtllm"):
        other_model = _under(f"{ROLLOUT}engine_kwargs.{engine}.", "*quant* kv_cache_dtype *override* *sampling_params*")
        source.refuse(other_model, "the engine holds the trainer's own model, and samples from it")
    for reason, names in _WITHOUT_EFFECT.items():
        source.skip(names, reason)
