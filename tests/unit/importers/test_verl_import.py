import pytest
from support.importing import imported, values_of
from support.material import reference

from mm_rl.errors import InputError

A, M, R = "actor_rollout_ref.actor.", "actor_rollout_ref.model.", "actor_rollout_ref.rollout."
LEAST = f"python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo {M}path=/m {R}n=4"
C, D, T = "algorithm.rollout_correction.", "distillation.distillation_loss.", "+distillation.teacher_models."
V = "generate_config.val_sampling_config."
TEACHERS = f"distillation.enabled=True {T}a.key=geo {T}a.model_path=/a {T}b.key=gsm {T}b.model_path=/b"


def test_the_magistral_script(tmp_path):
    result, config = imported(reference("recipes/verl_magistral_grpo_lora.sh"), tmp_path)
    wanted = {
        "load": "/path/to/Magistral-Small-2509", "save": "/path/to/mistral_out", "algorithm": "grpo",
        "data_path": [{"path": "/path/to/gsm8k/train.parquet", "weight": None}],
        "val_data_path": {"val": "/path/to/gsm8k/test.parquet"}, "max_prompt_length": 4096, "max_tokens": 4096,
        "truncation": "left", "global_batch_size": 8, "n_samples_per_prompt": 2, "mini_batch_size": 4, "lr": 1e-5,
        "lora_rank": 16, "lora_alpha": 16, "lora_target_modules": ["all-linear"], "freeze_vision_tower": False,
        "init_kl_coef": 0.01, "kl_penalty": "low_var_kl", "reward_kl_coef": 0, "clip_ratio_c": 3, "weight_decay": 0.01,
        "filter_groups_enable": False, "recompute_granularity": "full", "auto_layout": True, "train_epochs": 10,
        "infer_tensor_parallel_size": 8, "gpu_memory_utilization": 0.3, "save_interval": 20, "eval_interval": 1,
        "val_before_train": False, "use_wandb": False, "trust_remote_code": True,
    }  # fmt: skip
    assert values_of(config, wanted) == wanted
    assert (config.loss.ratio_range, config.loss.aggregation, config.layout.ranks) == ((0.8, 1.2), "token-mean", 8)
    assert "auto_layout" in result.without_effect[A + "fsdp_config.wrap_policy.transformer_layer_cls_to_wrap"]
    assert {"VLLM_MAX_NUM_SEQS", R + "free_cache_engine", "trainer.project_name"} <= set(result.without_effect)
    assert not {"TP", A + "optim.lr"} & set(result.without_effect)
    assert any("FSDP" in note and "automatic" in note for note in result.notes)
    assert len(result.recipe.splitlines()) < 55


def test_a_silent_script_gets_verls_defaults(tmp_path):
    _, config = imported(LEAST, tmp_path)
    wanted = {
        "global_batch_size": 1024, "mini_batch_size": 256, "max_prompt_length": 512, "max_tokens": 512, "lr": 1e-6,
        "truncation": "error", "clip_ratio_c": 3, "train_epochs": 30, "freeze_vision_tower": False, "init_kl_coef": 0,
        "freeze_projector": False, "keep_last_checkpoints": 0, "save": "checkpoints/verl_examples/gsm8k",
        "filter_groups_enable": False, "verifier_function": ["by_data_source"], "use_wandb": False,
    }  # fmt: skip
    assert values_of(config, wanted) == wanted
    assert (config.loss.ratio_range, config.loss.aggregation) == ((0.8, 1.2), "token-mean")


OVERLONG = "+reward_model.reward_kwargs.overlong_buffer_cfg."
TRANSLATIONS = {
    "dapo": (
        "algorithm.filter_groups.enable=True algorithm.filter_groups.max_num_gen_batches=10 data.gen_batch_size=1536 "
        f"data.train_batch_size=512 {A}clip_ratio_high=0.28 {A}clip_ratio_c=10.0 reward_model.reward_manager=dapo "
        f"{OVERLONG}enable=True {OVERLONG}len=128 {OVERLONG}penalty_factor=0.5 {A}optim.lr_warmup_steps=10",
        {"filter_groups_enable": True, "filter_groups_train_batch_size": 512, "global_batch_size": 1536,
         "filter_groups_max_batches": 10, "clip_ratio_high": 0.28, "clip_ratio_c": 10, "overlong_buffer_enable": True,
         "overlong_buffer": 128, "overlong_buffer_penalty_factor": 0.5, "lr_warmup_iters": 10},
    ),
    "the naive manager has no penalty": (f"{OVERLONG}enable=True", {"overlong_buffer_enable": False}),
    "gspo": (
        f"{A}policy_loss.loss_mode=gspo {A}clip_ratio_low=3e-4 {A}clip_ratio_high=0.0004 {A}clip_ratio_c=10",
        {"algorithm": "gspo", "clip_ratio_low": 3e-4, "clip_ratio_high": 4e-4, "clip_ratio_c": None},
    ),
    "gspo keeps verl's clips": (f"{A}policy_loss.loss_mode=gspo", {"clip_ratio_low": 0.2, "clip_ratio_high": 0.2}),
    "clip_ratio counts for a null side": (
        f"{A}clip_ratio=0.1 {A}clip_ratio_low=null", {"clip_ratio_low": 0.1, "clip_ratio_high": 0.2}
    ),
    "dr grpo": (
        f"algorithm.norm_adv_by_std_in_grpo=False {A}loss_agg_mode=seq-mean-token-sum-norm {A}entropy_coeff=0.01",
        {"norm_adv_by_std": False, "loss_agg_mode": "seq-mean-token-sum-norm", "entropy_coeff": 0.01},
    ),
    "kl": (
        f"algorithm.use_kl_in_reward=true algorithm.kl_penalty=abs {A}kl_loss_coef=0.5",
        {"reward_kl_coef": 0.001, "reward_kl_penalty": "abs", "init_kl_coef": 0},
    ),
    "corrections": (
        "algorithm.rollout_correction.rollout_is=token",
        {"importance_weight_cap": 2, "use_engine_logprobs": False},
    ),
    "schedule": (
        f"{A}optim.lr=1e-5 {A}optim.warmup_style=cosine {A}optim.min_lr_ratio=0.5 {A}optim.betas=[0.8,0.95] "
        "trainer.total_training_steps=7 trainer.total_epochs=2",
        {"lr_decay_style": "cosine", "min_lr": 5e-6, "adam_beta1": 0.8, "adam_beta2": 0.95, "train_iters": 7},
    ),
    "megatron": (
        f"--config-path=config --config-name ppo_megatron_trainer.yaml {A}megatron.tensor_model_parallel_size=2 "
        f"{A}megatron.context_parallel_size=2 {A}use_dynamic_bsz=True {A}ppo_max_token_len_per_gpu=3000 {M}lora.rank=4 "
        f"{M}lora.target_modules=[linear_fc1] {A}router_replay.mode=R3",
        {"tensor_model_parallel_size": 2, "update_max_packing_token_size": 6000, "actor_max_packing_token_size": 6000,
         "lora_alpha": 32, "lora_target_modules": ["gate_proj", "up_proj"], "routing_replay": "engine"},
    ),
    "lora off the tower": (
        f"{M}lora_rank=64 {M}exclude_modules='.*visual.*'",
        {"lora_alpha": 16, "freeze_vision_tower": True, "freeze_projector": True},
    ),
    "data": (
        "data.val_files=\"['/a/test.parquet', '/b/test.parquet']\" data.prompt_key=q data.filter_overlong_prompts=True "
        "data.truncation=error data.shuffle=False +data.apply_chat_template_kwargs={enable_thinking:false}",
        {"val_data_path": {"a": "/a/test.parquet", "b": "/b/test.parquet"}, "data_columns": {"prompt": "q"},
         "truncation": "drop", "no_shuffle": True, "chat_template_kwargs": {"enable_thinking": False}},
    ),
    "own reward": (
        "custom_reward_function.path=r.py trainer.logger=['console','tensorboard']",
        {"verifier_function": ["r.py:compute_score"], "use_tensorboard": True},
    ),
    "a shorter schedule": (f"{A}optim.lr_decay_steps=40 {A}optim.lr_decay_style=cosine", {"lr_decay_iters": 40}),
    "a starting adapter, with or without a rank": (
        f"{M}lora_adapter_path=/absent/a {M}lora_rank=8", {"lora_adapter_path": "/absent/a"}
    ),
    "the reward's arguments keep their types": (
        "custom_reward_function.path=r.py +custom_reward_function.reward_kwargs.w=0.5 "
        "\"+custom_reward_function.reward_kwargs={n:3,id:'3',on:true,inner:{tags:[a,1]},code:007}\" "
        "data.seed=9 '+custom_reward_function.reward_kwargs.seed=${data.seed}'",
        {"reward_kwargs": {"w": 0.5, "n": 3, "id": "3", "on": True, "inner": {"tags": ["a", 1]}, "code": "007",
                           "seed": 9}},
    ),
    "further arguments of vLLM": (
        f"+{R}engine_kwargs.vllm={{block_size:32,max_num_seqs:9,swap_space:4}}",
        {"engine_kwargs": {"block_size": 32}, "max_num_seqs": 9},
    ),
    "sampling": (
        f"{R}val_kwargs.temperature=0.6 {R}val_kwargs.n=4 {R}top_k=20",
        {"temperature": 1, "top_k": 20, f"{V}n": 4, f"{V}temperature": 0.6, f"{V}top_k": -1},
    ),
    "greedy validation": (f"{R}val_kwargs.n=4 {R}val_kwargs.do_sample=True", {f"{V}n": 0}),
    "the optimizer on the host": (
        f"+{A}optim.override_optimizer_config={{optimizer_cpu_offload:true,optimizer_offload_fraction:0.5}}",
        {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 0.5},
    ),
    "video": ("data.video_key=clips", {"data_columns": {"videos": "clips"}}),
    "RLOO": ("algorithm.adv_estimator=rloo_vectorized algorithm.gamma=0.9", {"adv_estimator": "rloo", "gamma": 1}),
    "REINFORCE++": (f"algorithm.adv_estimator=reinforce_plus_plus algorithm.gamma=0.9 {R}n=1", {"gamma": 0.9}),
    "GDPO": (
        "algorithm.adv_estimator=gdpo +algorithm.gdpo_reward_keys=[a,b] +algorithm.gdpo_reward_weights=[1,2]",
        {"gdpo_reward_keys": ["a", "b"], "gdpo_reward_weights": [1, 2]},
    ),
    "CISPO keeps verl's lower clip": (
        f"{A}policy_loss.loss_mode=cispo", {"policy_loss": "cispo", "clip_ratio_low": 0.2, "clip_ratio_c": None}
    ),
    "SAPO reads the actor's temperatures": (
        f"{A}policy_loss.loss_mode=sapo {A}tau_neg=2 +{A}policy_loss.tau_pos=3",
        {"policy_loss": "sapo", "tau_pos": 1, "tau_neg": 2, "loss_agg_mode": "seq-mean-token-mean"},
    ),
    "DPPO": (f"{A}policy_loss.loss_mode=dppo_kl", {"clip_ratio_high": 0.2, "clip_ratio_c": 3}),
    "bounds are no number": (
        f"{C}rollout_is=sequence {C}rollout_is_threshold=0.5_2 {C}rollout_is_batch_normalize=true",
        {"importance_weight_level": "sequence", "importance_weight_bounds": [0.5, 2], "importance_weight_cap": None,
         "importance_weight_normalize": True},
    ),
    "masks": (
        f"\"{C}rollout_rs='token_k1,seq_max_k2'\" \"{C}rollout_rs_threshold='0.6_1.6,2.5'\"",
        {"rejection_masks": {"token_k1": [0.6, 1.6], "seq_max_k2": [2.5]}},
    ),
    "bypass with the clipped loss has no weights": (
        f"{C}bypass_mode=true {C}rollout_is=token", {"use_engine_logprobs": True, "importance_weight_level": "none"}
    ),
    "bypass with REINFORCE": (
        f"{C}bypass_mode=true {C}rollout_is=sequence {C}loss_type=reinforce",
        {"policy_loss": "reinforce", "importance_weight_level": "sequence", "importance_weight_cap": 2},
    ),
    "PPO, which is verl's default": (
        f"'~algorithm.adv_estimator' {R}n=1 algorithm.lam=0.9 trainer.critic_warmup=3 critic.model.path=/c "
        f"{A}optim.lr=2e-6 {A}grad_clip=5 {A}optim.betas=[0.8,0.9] critic.optim.lr_warmup_steps=4",
        {"adv_estimator": "gae", "lam": 0.9, "critic_warmup": 3, "load": "/m", "lr": 2e-6, "critic_config.load": "/c",
         "critic_config.lr": 1e-5, "critic_config.clip_grad": 1, "critic_config.adam_beta2": 0.999,
         "critic_config.lr_warmup_iters": 4, "lr_warmup_iters": 0},
    ),
    "a teacher alone": (
        f"distillation.enabled=True {T}teacher_model.model_path=/t {D}use_task_rewards=False {R}n=1 "
        f"{D}loss_mode=k1 {D}use_policy_gradient=True {A}use_kl_loss=True {A}entropy_coeff=0.1 "
        "algorithm.use_kl_in_reward=True algorithm.kl_ctrl.kl_coef=0.1",
        {"distillation_config.load": "/t", "load": "/m", "loss_mode": "k1", "use_task_rewards": False,
         "init_kl_coef": 0, "entropy_coeff": 0, "reward_kl_coef": 0},
    ),
    "teachers by data source": (TEACHERS, {"teacher_routes": {"geo": "/a", "gsm": "/b"}}),
    "the routers' losses, and another back end": (
        f"+{A}megatron.override_transformer_config.moe_aux_loss_coeff=0.01 {A}veomni.expert_parallel_size=8 "
        f"{A}veomni.router_replay.mode=R3",
        {"moe_aux_loss_coeff": 0.01, "routing_replay": "engine", "auto_layout": True},
    ),
    "one step off": (
        "actor_rollout_ref.hybrid_engine=False rollout.nnodes=2 rollout.n_gpus_per_node=2",
        {"use_integrated_worker": False, "rl_config.rollout_resource.num_npus": 4, "max_staleness": 1},
    ),
    "later settings, removal and references": (
        r"data.max_prompt_length=1 ++data.max_prompt_length=300 data.max_response_length='${data.max_prompt_length}' "
        f"{A}ppo_epochs=3 '~{A}ppo_epochs' trainer.default_local_dir=\"out: #1/a_$(date +%s)\"",
        {"max_prompt_length": 300, "max_tokens": 300, "epochs": 1, "save": "out: #1/a"},
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", TRANSLATIONS)
def test_translations(name, tmp_path):
    settings, wanted = TRANSLATIONS[name]
    assert values_of(imported(f"{LEAST} {settings}", tmp_path)[1], wanted) == wanted


def test_the_fully_asynchronous_trainer_counts_prompts(tmp_path):
    script = LEAST.replace("trainer.main_ppo", "experimental.fully_async_policy.fully_async_main")
    settings = f"data.train_batch_size=0 {A}ppo_mini_batch_size=32 rollout.total_rollout_steps=$((128 * 50))"
    wanted = {"global_batch_size": 128, "train_iters": 50, "use_integrated_worker": False, "partial_rollout": True}
    assert values_of(imported(f"{script} {settings}", tmp_path)[1], wanted) == wanted


def test_the_script_takes_its_arguments_and_environment_and_is_not_run(tmp_path):
    script = f"""
        touch {tmp_path}/ran; STAMP=$(touch {tmp_path}/ran)
        ray job submit --no-wait -- {LEAST} trainer.nnodes=${{NNODES:-1}} {A}optim.lr=${{1:-1e-6}} \\
            trainer.experiment_name=$STAMP $@ 2>&1 | tee {tmp_path}/ran
    """
    result, config = imported(script, tmp_path, "3e-6", f"{R}n=5", NNODES="2")
    assert (config.layout.ranks, config.optimizer.lr, config.batch.samples_per_prompt) == (16, 3e-6, 5)
    assert not (tmp_path / "ran").exists()
    assert "Read from this shell's environment: NNODES." in result.notes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("algorithm.adv_estimator=remax", "'remax', which is not supported. Use grpo or rloo"),
        ("algorithm.adv_estimator=gae critic.ppo_mini_batch_size=8", "the critic takes the actor's mini-batches"),
        ("algorithm.adv_estimator=gae critic.model.lora_rank=8", "all of the critic is trained"),
        ("algorithm.adv_estimator=gae critic.optim.other=1", "critic.optim.other is not a key"),
        ("critic.enable=True", "gae has a critic, and no other"),
        ("distillation.enabled=True", "teacher_model.model_path is not set"),
        (f"{TEACHERS} distillation.teacher_key=topic", "must be data_source"),
        (f"{TEACHERS} {D}new_option=1", "new_option cannot be honoured"),
        (f"{C}rollout_rs=token_k1,token_k2,token_k3 {C}rollout_rs_threshold=2,3", "one for each of the 3 masks"),
        (f"{R}n=1", "must be at least 2.*In your file: n_samples_per_prompt: rollout.n"),
        (f"{A}policy_loss.loss_mode=clip_cov", "'clip_cov', which is not supported. Use vanilla or gspo or cispo"),
        ("reward_model.enable=True", "reward_model.enable cannot be honoured: there is no reward model"),
        (f"{R}multi_turn.enable=True", "multi_turn.enable cannot be honoured"),
        (f"{M}lora_rank=8 {M}exclude_modules=.*mlp.*", "can leave out only the vision tower"),
        (f"{C}rollout_is=geometric", "Use token or sequence or null"),
        ("trainer.resume_mode=resume_path", "Use auto or disable"),
        (f"{R}agent.agent_loop_config_path=loops.yaml", "agent_loop_config_path cannot be honoured"),
        (f"{R}multi_turn.tool_config_path=tools.yaml", "tool_config_path cannot be honoured"),
        (f"{M}lora.adapter_path=a", "Megatron's adapter files are not read"),
        (f"{R}name=sglang +{R}engine_kwargs.sglang.quantization=fp8", "quantization cannot be honoured"),
        (f"+{A}fsdp_config.mixed_precision.param_dtype=fp16", "training is in bf16 or fp32"),
        ("algorithm.filter_groups.enable=True algorithm.filter_groups.metric=style", "only the verifier's score"),
        ("trainer.logger=[mlflow]", "names mlflow"),
        (f"+{R}engine_kwargs.vllm.quantization=fp8", "quantization would defeat the verified weight sync"),
        ("data.train_batchsize=8", "Did you mean data.train_batch_size"),
        ("data.train_batch_size=8.5", "is '8.5'. Give a whole number"),
        ("data.train_batch_size=8", "mini_batch_size: the default of actor.ppo_mini_batch_size"),
        (f"{M}path=$MODELS/q", r"needs \$MODELS, which is not set"),
        ("trainer.n_gpus_per_node=$(nproc)", r"depends on \$\(nproc"),
        ("data.seed='${data.none}'", "data.seed has a reference that leads to no value"),
        ("data.train_files=[a,b", "broken list"),
        ("--config-name=mine", "mine is a file of settings that the script does not show"),
        ("\\\n# a comment\n data.seed=1", "line 3 holds a setting outside any command"),
        ("data.seed=1 \\ \n data.shuffle=false", "line 2 holds a setting outside any command"),
        (f"data.seed=1\n{LEAST} data.seed=2", r"several different settings \(line 1, 2\)"),
    ],
)
def test_refusals(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        imported(f"{LEAST} {settings}", tmp_path)


@pytest.mark.parametrize(
    ("settings", "note"),
    [
        (f"{R}multi_turn.enable=False {R}multi_turn.tool_config_path=tools.yaml", "No tool is called"),
        (f"{A}megatron.use_dist_checkpointing=True {A}megatron.dist_checkpointing_path=m", "come from model.path"),
    ],
)
def test_a_path_that_is_not_read_gets_a_note(settings, note, tmp_path):
    result, config = imported(f"{LEAST} {settings} {R}multi_turn.max_assistant_turns=6", tmp_path)
    assert note in " ".join(result.notes)
    assert config.by_key() == imported(LEAST, tmp_path)[1].by_key()


@pytest.mark.parametrize(
    "settings",
    ["data.return_multi_modal_inputs=False", f"{R}name=sglang +{R}engine_kwargs.sglang.mem_fraction_static=0.5"],
)
def test_a_key_that_trains_the_same_is_without_effect(settings, tmp_path):
    assert (
        settings.split()[-1].lstrip("+").partition("=")[0]
        in imported(f"{LEAST} {settings}", tmp_path)[0].without_effect
    )


def test_variables_that_a_sourced_file_may_set_are_named(tmp_path):
    result, _ = imported(
        f'source site.sh\nN=2\n{LEAST} {A}optim.lr=${{LR:-1e-6}} "${{MORE[@]}}" data.seed=$N', tmp_path
    )
    assert any(note.startswith("Taken as unset: LR, MORE.") for note in result.notes)


def test_a_refused_key_can_be_left_out_by_name(tmp_path):
    result, _ = imported(f"{LEAST} reward_model.enable=True", tmp_path, ignored=["reward_model"])
    assert result.without_effect["reward_model.enable"] == "left out with --ignore"
    with pytest.raises(InputError, match="--ignore critic matches no key"):
        imported(LEAST, tmp_path, ignored=["critic"])


def test_a_scripts_secrets_stay_in_it(tmp_path):
    start = f"export WANDB_API_KEY=0123abcd4567\nwandb login $WANDB_API_KEY\n{LEAST}"
    assert "0123abcd" not in repr(imported(start, tmp_path)[0])
    for settings in (
        "data.seed=$WANDB_API_KEY",
        "trainer.experiment_name=$WANDB_API_KEY",
        f"{M}path=/$HF_TOKEN",
        "$HF_TOKEN",
    ):
        with pytest.raises(InputError) as refusal:
            imported(f"{start} {settings}", tmp_path, HF_TOKEN="0123abcd9999")
        assert "0123abcd" not in str(refusal.value)
