"""An EasyR1 launch: its YAML file, the overrides of its command, and the defaults where both are silent."""

import re
from collections.abc import Sequence
from pathlib import Path

from mm_rl.config.files import read_mapping, user_path
from mm_rl.config.settings.declaration import CRITIC
from mm_rl.errors import InputError
from mm_rl.importers import hydra
from mm_rl.importers.draft import Draft
from mm_rl.importers.foreign import Foreign, Secrets
from mm_rl.importers.shell import unknowns
from mm_rl.importers.verl import RunKeys, carry_validation, translate_run
from mm_rl.importers.verl_actor import carry_betas, carry_ranks, excludes_image_encoder
from mm_rl.importers.verl_algorithm import carry_estimator

_ACTOR, _MODEL, _OPTIM = "worker.actor.", "worker.actor.model.", "worker.actor.optim."
_ROLLOUT, _REWARD = "worker.rollout.", "worker.reward."
_RUN = RunKeys(
    steps="trainer.max_steps",
    epochs=15,
    validation_interval="trainer.val_freq",
    kept="trainer.save_limit",
    folder="trainer.save_checkpoint_path",
    names=("easy_r1", "demo"),
)
_WITHOUT_EFFECT = {
    "layout: replaced by auto_layout": (
        "worker.actor.strategy worker.*.ulysses_size worker.ref.strategy worker.critic.strategy worker.*.offload.* "
        "worker.*.fsdp.enable_* worker.*.fsdp.use_orig_params worker.*.fsdp.fsdp_size"
    ),
    "memory: a token budget limits each pass, and the update does not depend on it": (
        "worker.*.micro_batch_size_per_device_* worker.*.dynamic_batching worker.critic.model.enable_*"
    ),
    "kernel: sequences are always packed, and kernels chosen by the platform": (
        "worker.*.padding_free worker.actor.use_torch_compile"
    ),
    "engine: mm_rl runs vLLM, sets it up itself and fills it from the trainer": (
        "worker.rollout.name worker.rollout.limit_images worker.rollout.enable_chunked_prefill worker.rollout.disable_*"
    ),
    "transport: each rank reads its own rows": "data.val_batch_size data.filter_overlong_prompts_workers",
    "checkpoints: they always hold weights, optimizer and position": "trainer.save_model_only",
    "logging: samples and profiles go to the run folder": "trainer.val_generations_to_log trainer.ray_timeline",
    "feature off: only the loss `sapo` uses it": "worker.actor.tau_*",
    "feature off: the function's own signature says how it is called": "worker.reward.reward_type",
}


def read_launch(
    settings: Sequence[str], file: Path, is_script: bool, secrets: Secrets, ignored: Sequence[str]
) -> tuple[Foreign, Draft]:
    """`file` is a script, whose `config=` among the `settings` names the YAML, or else the YAML itself."""
    named = [setting.partition("=")[2] for setting in settings if setting.startswith("config=")]
    if named and not is_script:
        raise InputError("it is an EasyR1 config itself, so config= cannot name another. Leave that out.")
    config = _find_config(named[-1], file) if named else None if is_script else file
    values = hydra.flatten(read_mapping(config, "EasyR1 config")) if config else {}
    values = hydra.overridden(values, [setting for setting in settings if not setting.startswith("config=")])
    source, draft = Foreign(hydra.resolved(values), secrets, ignored), Draft()
    for translate in (_data, _batch, _model, _loss, _optimizer, _critic, _rollout, _reward, _run):
        translate(source, draft)
    for reason, names in _WITHOUT_EFFECT.items():
        source.skip(names, reason)
    source.refuse_the_rest()
    if config and named:
        draft.notes.append(f"Read {config}. Relative paths stay as written: train in the folder that EasyR1 ran in.")
    return source, draft


def _find_config(name: str, script: Path) -> Path:
    """Finds the script's YAML file. Its path starts at the repository's root, usually a parent of the script."""
    if why := unknowns.explain(name):
        raise InputError(f"config {why}, or add config=FILE to the command.")
    for folder in (Path(), *user_path(script).resolve().parents):
        if (path := folder / user_path(name)).is_file():
            return path
    raise InputError(f"its config {name} is not found from here or from above the script. Add config=FILE.")


def _data(source: Foreign, draft: Draft) -> None:
    if not draft.carry("data_path", source, "data.train_files", str) and not source.raw("data.train_files"):
        source.fault("data.train_files", "is not set. Name the training data")
    draft.set("val_data_path", source.get("data.val_files", str) or None, "data.val_files")
    columns = {part: source.get(f"data.{part}_key", str, part) for part in ("prompt", "answer")}
    # Text data has no image or video column, although every config names one.
    for part, key in (("images", "data.image_key"), ("videos", "data.video_key")):
        if (column := source.get(key, str, part)) != part:
            columns[part] = column
    draft.set("data_columns", columns, "data.*_key")
    draft.carry("prompt_template", source, "data.format_prompt", str)
    draft.carry("max_prompt_length", source, "data.max_prompt_length", int, 512)
    dropped = source.get("data.filter_overlong_prompts", bool, True)
    draft.set("truncation", "drop" if dropped else "right", "data.filter_overlong_prompts")
    for name, usual in (("min_pixels", 262144), ("max_pixels", 4194304)):
        draft.carry(name, source, f"data.{name}", int, None if source.is_null(f"data.{name}") else usual)
        draft.set(f"video_{name}", draft.value(name), f"data.{name}, which bounds frames too")
    draft.carry("seed", source, "data.seed", int, 1)
    if not source.get("data.shuffle", bool, True):
        draft.set("no_shuffle", True, "data.shuffle")
    draft.carry("image_dir", source, "data.image_dir", str)
    source.refuse("data.override_chat_template", "the template is the tokenizer's; put it in a copy of that folder")
    draft.carry("video_fps", source, "data.video_fps", float)


def _batch(source: Foreign, draft: Draft) -> None:
    if source.get("algorithm.online_filtering", bool, False):
        draft.set("filter_groups_enable", True, "algorithm.online_filtering")
        groups = draft.carry("filter_groups_train_batch_size", source, "data.rollout_batch_size", int, 512)
        draft.carry("global_batch_size", source, "data.mini_rollout_batch_size", int, groups)
        draft.carry("filter_groups_max_batches", source, "trainer.max_try_make_batch", int, 20)
        why = "the filter keeps a group whose scores differ, whatever their mean"
        source.only("algorithm.filter_low", (0.01, 0.0), why)
        source.only("algorithm.filter_high", (0.99, 1.0), why)
        if not re.match("overall|acc", key := source.get("algorithm.filter_key", str, "overall")):
            source.fault("algorithm.filter_key", "names a score that the filter cannot see. Set it to overall")
        draft.notes.append(
            f"The filter keeps a group whose `overall` scores differ, where EasyR1 keeps one whose mean `{key}` is "
            "between filter_low and filter_high. filter_groups_min_spread drops groups that differ in format alone."
        )
    else:
        draft.carry("global_batch_size", source, "data.rollout_batch_size", int, 512)
        off = "algorithm.filter_* trainer.max_try_make_batch data.mini_rollout_batch_size"
        source.skip(off, "feature off: online_filtering is false")
    draft.carry("mini_batch_size", source, _ACTOR + "global_batch_size", int, 256)
    draft.carry("epochs", source, _ACTOR + "ppo_epochs", int)
    draft.carry("n_samples_per_prompt", source, _ROLLOUT + "n", int, 1)


def _model(source: Foreign, draft: Draft) -> None:
    if not draft.carry("load", source, _MODEL + "model_path", str) and not source.given(_MODEL + "model_path"):
        source.fault(_MODEL + "model_path", "is not set. Name the model to train")
    draft.carry("tokenizer_name_or_path", source, _MODEL + "tokenizer_path", str)
    draft.carry("trust_remote_code", source, _MODEL + "trust_remote_code", bool)
    source.refuse(_MODEL + "override_config*", "the model's folder alone describes it")
    frozen, origin = source.get(_MODEL + "freeze_vision_tower", bool, False), "model.freeze_vision_tower"
    if source.get(_MODEL + "lora.rank", int, 0) > 0:
        draft.carry("lora_rank", source, _MODEL + "lora.rank", int)
        draft.carry("lora_alpha", source, _MODEL + "lora.alpha", float, 64)
        draft.carry("lora_target_modules", source, _MODEL + "lora.target_modules", str, "all-linear")
        if excludes_image_encoder(source, _MODEL + "lora.exclude_modules"):
            frozen, origin = True, "model.lora.exclude_modules"
    else:
        source.skip(f"{_MODEL}lora.alpha {_MODEL}lora.*_modules", "feature off: the LoRA rank is 0")
    draft.set("freeze_vision_tower", frozen, origin)
    draft.set("freeze_projector", frozen)
    if source.get(_MODEL + "enable_gradient_checkpointing", bool, True):
        draft.set("recompute_granularity", "full", "model.enable_gradient_checkpointing")
    if not source.choice(_ACTOR + "fsdp.mp_param_dtype", {"bf16": True, "fp32": False}, "bf16"):
        draft.set("bf16", False, "fsdp.mp_param_dtype")
    stored = "worker.*.fsdp.torch_dtype worker.*.fsdp.mp_*_dtype"
    source.only(stored, ("bf16", "fp32", "bfloat16", "float32"), "training is in bf16 or fp32")
    compact = source.choice(_OPTIM + "strategy", {"adamw": False, "adamw_bf16": True}, "adamw")
    if compact or str(source.raw(_ACTOR + "fsdp.torch_dtype")).startswith("b"):
        draft.notes.append("The master weights and Adam's moments are in fp32, although the launch asks for bf16.")


def _loss(source: Foreign, draft: Draft) -> None:
    carry_estimator(source, draft, {name: name for name in ("grpo", "rloo", "reinforce_plus_plus", "gae")}, "grpo")
    losses = {"default": None, "gspo": "gspo", "gspo_token": "gspo", "cispo": "cispo", "sapo": "sapo"}
    loss = source.choice(_ACTOR + "loss_type", losses, "default")
    draft.set("algorithm", "gspo" if loss == "gspo" else "dapo" if draft.value("filter_groups_enable") else "grpo")
    draft.set("policy_loss", None if loss == "gspo" else loss, _ACTOR + "loss_type")
    modes = {"token": "token-mean", "seq": "seq-mean-token-mean"}
    draft.set("loss_agg_mode", source.choice(_ACTOR + "loss_avg_mode", modes, "token"), _ACTOR + "loss_avg_mode")
    if loss == "sapo":
        draft.carry("tau_pos", source, _ACTOR + "tau_positive", float)
        draft.carry("tau_neg", source, _ACTOR + "tau_negative", float)
    else:
        draft.carry("clip_ratio_low", source, _ACTOR + "clip_ratio_low", float, 0.2)
        draft.carry("clip_ratio_high", source, _ACTOR + "clip_ratio_high", float, 0.3)
    if loss not in ("cispo", "sapo"):
        draft.carry("clip_ratio_c", source, _ACTOR + "clip_ratio_dual", float, 3.0)
    source.skip(_ACTOR + "clip_ratio_*", f"feature off: {loss} has no such clip")
    if source.get("algorithm.disable_kl", bool, False):
        source.skip("algorithm.use_kl_loss algorithm.kl_*", "feature off: disable_kl is true")
        return
    in_loss = source.get("algorithm.use_kl_loss", bool, False)
    draft.carry("init_kl_coef" if in_loss else "reward_kl_coef", source, "algorithm.kl_coef", float, 1e-3)
    draft.carry("kl_penalty" if in_loss else "reward_kl_penalty", source, "algorithm.kl_penalty", str, "kl")
    if not in_loss:
        source.only("algorithm.kl_type", ("fixed",), "the KL weight is constant")
    source.skip("algorithm.kl_type algorithm.kl_horizon algorithm.kl_target", "feature off: the KL weight is fixed")


def _optimizer(source: Foreign, draft: Draft, role: str = _ACTOR, section: str = "") -> None:
    """`role` is the start of EasyR1's keys for the actor or the critic, and `section` that of ours."""
    optim = role + "optim."
    rate = draft.carry(section + "lr", source, optim + "lr", float, 1e-6)
    draft.carry(section + "weight_decay", source, optim + "weight_decay", float, 0.01)
    draft.carry(section + "clip_grad", source, role + "max_grad_norm", float, 1.0 if section else None)
    carry_betas(source, draft, optim + "betas", section)
    if draft.carry(section + "lr_warmup_iters", source, optim + "lr_warmup_steps", int) is None:
        draft.carry(section + "lr_warmup_fraction", source, optim + "lr_warmup_ratio", float)
    source.skip(optim + "lr_warmup_ratio", "lr_warmup_steps decides")
    if source.choice(f"{optim}lr_scheduler_type {optim}warmup_style", {"constant": 0, "cosine": 1}, "constant"):
        draft.set(section + "lr_decay_style", "cosine", "optim.lr_scheduler_type")
        draft.set(section + "min_lr", rate * source.get(optim + "min_lr_ratio", float, 0), "optim.min_lr_ratio x lr")
    source.skip(optim + "min_lr_ratio", "feature off: the learning rate is constant")


def _critic(source: Foreign, draft: Draft) -> None:
    role = "worker.critic."
    if draft.value("adv_estimator") != "gae":
        source.skip(role + "*", "feature off: only gae has a critic")
        return
    draft.carry(CRITIC + "load", source, role + "model.model_path", str)
    draft.carry(CRITIC + "epochs", source, role + "ppo_epochs", int, 1)
    draft.carry("cliprange_value", source, role + "cliprange_value", float)
    for part in ("freeze_vision_tower", "freeze_projector"):
        draft.carry(CRITIC + part, source, role + "model.freeze_vision_tower", bool, False)
    _optimizer(source, draft, role, CRITIC)
    for name, kind, usual in (("global_batch_size", int, 256), ("loss_avg_mode", str, "token")):
        if source.get(role + name, kind, usual) != source.get(_ACTOR + name, kind, usual):
            source.fault(role + name, f"must equal {_ACTOR}{name}, since the critic takes the actor's mini-batches")


def _rollout(source: Foreign, draft: Draft) -> None:
    draft.carry("max_tokens", source, "data.max_response_length", int, 512)
    for name, kind in (("temperature", float), ("top_p", float), ("top_k", int), ("ignore_eos", bool), ("seed", int)):
        draft.carry(f"sampling_config.{name}", source, _ROLLOUT + name, kind)
    for name, kind in (("enforce_eager", bool), ("max_model_len", int), ("max_num_batched_tokens", int)):
        draft.carry(name, source, _ROLLOUT + name, kind)
    draft.carry("gpu_memory_utilization", source, _ROLLOUT + "gpu_memory_utilization", float, 0.6)
    draft.carry("infer_tensor_parallel_size", source, _ROLLOUT + "tensor_parallel_size", int)
    draft.set("dtype", source.choice(_ROLLOUT + "dtype", {"bf16": None, "fp32": "float32"}, "bf16"), "rollout.dtype")
    # What val_override_config leaves out is as in training, except for n.
    usual = {"n": 1, "temperature": source.get(_ROLLOUT + "temperature", float, 1.0), "top_p": None, "top_k": None}
    carry_validation(source, draft, _ROLLOUT + "val_override_config.", usual)


def _reward(source: Foreign, draft: Draft) -> None:
    key = _REWARD + "reward_function"
    if function := source.get(key, str):
        draft.set("verifier_function", [function if ":" in function else f"{function}:main"], key)
    elif not source.raw(key):
        source.fault(key, "is not set. Name it as file.py:function")
    draft.set("reward_kwargs", source.mapping(key + "_kwargs") or None, key + "_kwargs")
    draft.carry("num_cpus_for_local_task", source, _REWARD + "num_cpus", int)
    source.only(_REWARD + "skip_special_tokens", (True,), "a reward function gets the text without special tokens")


def _run(source: Foreign, draft: Draft) -> None:
    carry_ranks(source, draft)
    draft.set("auto_layout", True, "in place of FSDP; `mm-rl plan` shows the layout")
    translate_run(source, draft, _RUN)
    if not source.get("trainer.find_last_checkpoint", bool, True):
        draft.notes.append("find_last_checkpoint is false, but a run found in actor_config.save is always resumed.")
    source.refuse("trainer.load_checkpoint_path", "EasyR1's checkpoints are not read; merge it, and give model_path")
    source.only("worker.hybrid_engine", (True,), "EasyR1 itself has no other placement")
