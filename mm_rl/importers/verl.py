"""verl's keys, and the defaults that apply where a script is silent."""

import math
import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from mm_rl.config.settings.validation import VALIDATION
from mm_rl.importers.draft import NEVER, Draft
from mm_rl.importers.foreign import Foreign
from mm_rl.importers.shell import unknowns
from mm_rl.importers.verl_actor import translate_actor
from mm_rl.importers.verl_tables import ROLLOUT, account_for_the_rest

BUILT_IN_CONFIG = re.compile(r"(?:(?:one_step_off_|fully_async_)?ppo|dapo)(?:_megatron)?_trainer(?:\.yaml)?")
_VLLM = ROLLOUT + "engine_kwargs.vllm"
_CUSTOM = ("reward.custom_reward_function.", "custom_reward_function.")
_OVERLONG = (
    "reward.reward_kwargs.overlong_buffer_cfg.",
    "reward_model.reward_kwargs.overlong_buffer_cfg.",
    "reward_model.overlong_buffer.",
    "custom_reward_function.overlong_buffer.",
)


@dataclass(frozen=True)
class RunKeys:
    """The names and defaults of the run's settings, in which verl's forks differ from it."""

    steps: str = "trainer.total_training_steps"
    epochs: int = 30
    validation_interval: str = "trainer.test_freq rollout.test_freq"
    kept: str = "trainer.max_actor_ckpt_to_keep"
    folder: str = "trainer.default_local_dir"
    names: tuple[str, str] = ("verl_examples", "gsm8k")
    """The default names of the project and the experiment."""


def translate_verl(source: Foreign, draft: Draft, entry: str) -> None:
    """`entry` names the trainer's module and its config, which bring defaults of their own."""
    _data(source, draft)
    _batch(source, draft, streams="fully_async" in entry)
    translate_actor(source, draft)
    _rewards(source, draft, "dapo" if "dapo" in entry else "naive")
    _sampling(source, draft)
    _engine(source, draft)
    _placement(source, draft, entry)
    translate_verl_run(source, draft)
    account_for_the_rest(source, draft)
    # Last, so that the arguments which mm_rl sets itself are not passed on.
    draft.set("engine_kwargs", source.mapping(_VLLM) or None, "rollout.engine_kwargs.vllm")


def _spellings(sections: tuple[str, ...], leaf: str) -> str:
    return " ".join(section + leaf for section in sections)


def _data(source: Foreign, draft: Draft) -> None:
    files = source.get("data.train_files", list[str], ["~/data/rlhf/gsm8k/train.parquet"])
    draft.set("data_path", files[0] if len(files) == 1 else files, "data.train_files")
    validation = source.get("data.val_files", list[str], [])
    draft.set("val_data_path", validation[0] if len(validation) == 1 else _named(validation) or None, "data.val_files")
    usual = {"prompt": ("prompt_key", "prompt"), "images": ("image_key", "images"), "videos": ("video_key", "videos")}
    columns = {
        part: column
        for part, (key, default) in (usual | {"data_source": ("reward_fn_key", "data_source")}).items()
        if (column := source.get(f"data.{key}", str, default)) != default
    }
    draft.set("data_columns", columns or None, "data.*_key")
    for name, key in (("max_samples", "data.train_max_samples"), ("max_val_samples", "data.val_max_samples")):
        if (count := source.get(key, int, -1)) > 0:
            draft.set(name, count, f"{key}; the first rows of each file, where verl picks them at random")
    if not source.get("data.shuffle", bool, True):
        draft.set("no_shuffle", True, "data.shuffle")
    draft.carry("seed", source, "data.seed", int)
    template = "data.apply_chat_template_kwargs"
    draft.set("chat_template_kwargs", source.mapping(template) or None, template)
    draft.carry("max_prompt_length", source, f"data.max_prompt_length {ROLLOUT}prompt_length", int, 512)
    if source.get("data.filter_overlong_prompts", bool, False):
        draft.set("truncation", "drop", "data.filter_overlong_prompts")
        source.skip("data.truncation", "feature off: rows that are too long are dropped first")
    else:
        draft.carry("truncation", source, "data.truncation", str, "error")


def _named(paths: list[str]) -> dict[str, str]:
    """The paths, each named by the part that tells it from the others."""
    files = list(map(PurePosixPath, paths))
    for names in ([file.stem for file in files], [file.parent.name for file in files]):
        if len(set(names)) == len(paths) and all(names):
            return dict(zip(names, paths, strict=True))
    return {f"{file.stem}_{number}": path for number, (file, path) in enumerate(zip(files, paths, strict=True), 1)}


def _batch(source: Foreign, draft: Draft, streams: bool) -> None:
    if streams:
        source.skip("data.train_batch_size data.gen_batch_size", "the fully asynchronous trainer does not read it")
        factors = (
            source.get("actor_rollout_ref.actor.ppo_mini_batch_size", int, 256),
            source.get("async_training.require_batches", int, 1),
            source.get("async_training.trigger_parameter_sync_step", int, 4),
        )
        draft.set("global_batch_size", prompts := math.prod(factors), "the prompts between two syncs")
        if (total := source.get("rollout.total_rollout_steps", int)) and prompts > 0:
            draft.set("train_iters", max(total // prompts, 1), "rollout.total_rollout_steps, which counts prompts")
    elif source.get("algorithm.filter_groups.enable", bool, False):
        draft.set("filter_groups_enable", True, "algorithm.filter_groups.enable")
        groups = draft.carry("filter_groups_train_batch_size", source, "data.train_batch_size", int, 1024)
        draft.carry("global_batch_size", source, "data.gen_batch_size", int, groups)
        draft.carry("filter_groups_max_batches", source, "algorithm.filter_groups.max_num_gen_batches", int)
        key, scores = "algorithm.filter_groups.metric", ("acc", "score", "seq_reward", "seq_final_reward")
        source.only(key, scores, "the filter sees only the verifier's score")
        if (metric := source.raw(key)) in scores and metric != "score":
            draft.notes.append(f"The filter sees the verifier's score before any penalty, in place of {metric}.")
    else:
        prompts = draft.carry("global_batch_size", source, "data.train_batch_size", int, 1024)
        source.only("data.gen_batch_size", (prompts,), "without the group filter, all that is generated is trained on")
    source.skip("algorithm.filter_groups.*", "feature off: the group filter is off, or refills by itself")
    draft.carry("n_samples_per_prompt", source, f"{ROLLOUT}n rollout.n", int, 1)


def _rewards(source: Foreign, draft: Draft, usual_manager: str) -> None:
    if path := source.get(_spellings(_CUSTOM, "path"), str):
        function = source.get(_spellings(_CUSTOM, "name"), str, "compute_score")
        draft.set("verifier_function", [f"{path}:{function}"], "custom_reward_function")
        arguments = source.mapping(_spellings(_CUSTOM, "reward_kwargs"))
        draft.set("reward_kwargs", arguments or None, "custom_reward_function.reward_kwargs")
    else:
        for leaf in ("name", "reward_kwargs.*"):
            source.skip(_spellings(_CUSTOM, leaf), "feature off: custom_reward_function has no path")
        draft.set("verifier_function", ["by_data_source"], "as verl, but math_dapo and aime* are compared by value")
        files = draft.value("data_path")
        if all("gsm8k" in PurePosixPath(file).parts for file in (files if isinstance(files, list) else [files])):
            draft.set("verifier_routes", {"default": "gsm8k"}, "for rows that name no data_source")
    managers = "reward.reward_manager.name reward_manager.name reward_model.reward_manager"
    penalises = source.choice(managers, {"naive": False, "prime": False, "gdpo": False, "dapo": True}, usual_manager)
    limits = "reward.reward_kwargs.max_resp_len reward_model.reward_kwargs.max_resp_len"
    if penalises and draft.carry("overlong_buffer_enable", source, _spellings(_OVERLONG, "enable"), bool):
        draft.carry("overlong_buffer", source, _spellings(_OVERLONG, "len"), int)
        draft.carry("overlong_buffer_penalty_factor", source, _spellings(_OVERLONG, "penalty_factor"), float)
        length = source.get("data.max_response_length", int, 512)
        source.only(limits, (length,), "the penalty ends at the greatest response length")
        source.skip(_spellings(_OVERLONG, "log"), "logging: the penalty is always in the metrics")
    off = "feature off: the overlong penalty is off, or the reward manager is not dapo"
    source.skip(f"{_spellings(_OVERLONG, '*')} {limits}", off)


def _sampling(source: Foreign, draft: Draft) -> None:
    draft.carry("max_tokens", source, f"data.max_response_length {ROLLOUT}response_length", int, 512)
    for name, kind in (("temperature", float), ("top_p", float), ("top_k", int), ("ignore_eos", bool), ("seed", int)):
        draft.carry(f"sampling_config.{name}", source, ROLLOUT + name, kind)
    carry_validation(source, draft, ROLLOUT + "val_kwargs.", {"n": 1, "temperature": 0, "top_p": 1.0, "top_k": -1})


def carry_validation(source: Foreign, draft: Draft, section: str, usual: dict[str, Any]) -> None:
    """`usual` is the other trainer's default of each setting."""
    if source.get(section + "temperature", float, usual["temperature"]):
        for name, kind in (("n", int), ("temperature", float), ("top_p", float), ("top_k", int)):
            draft.carry(VALIDATION + name, source, section + name, kind, usual[name])
        draft.notes.append("val/accuracy is the greedy response's. The sampled ones give avg@n, pass@k and maj@k.")
    source.skip(" ".join(section + name for name in usual), "feature off: at temperature 0 all responses are alike")
    source.skip(section + "do_sample", "in verl too, the temperature decides")


def _engine(source: Foreign, draft: Draft) -> None:
    tp = draft.carry("infer_tensor_parallel_size", source, ROLLOUT + "tensor_model_parallel_size", int)
    if source.get(ROLLOUT + "expert_parallel_size", int, 1) > 1:
        draft.set("infer_expert_parallel_size", tp, "rollout.expert_parallel_size, within one replica")
    sizes = dict.fromkeys(("max_num_seqs", "max_num_batched_tokens", "max_model_len"), int)
    for name, kind in {"gpu_memory_utilization": float, "enforce_eager": bool, **sizes, "dtype": str}.items():
        draft.carry(name, source, f"{_VLLM}.{name} {ROLLOUT}{name}", kind)
    bucket = "update_weights_bucket_megabytes"
    draft.carry("sync_bucket_mib", source, f"{ROLLOUT}checkpoint_engine.{bucket} {ROLLOUT}{bucket}", int)


def _placement(source: Foreign, draft: Draft, entry: str) -> None:
    streams = "fully_async" in entry
    if source.get("actor_rollout_ref.hybrid_engine", bool, not streams and "one_step_off" not in entry):
        return
    draft.set("use_integrated_worker", False, "hybrid_engine")
    nodes = source.get(f"rollout.nnodes {ROLLOUT}nnodes", int, 1)
    devices = source.get(f"rollout.n_gpus_per_node {ROLLOUT}n_gpus_per_node", int, 8)
    draft.set("rollout_resource.num_npus", nodes * devices, "rollout.nnodes x n_gpus_per_node")
    surplus = source.get("async_training.staleness_threshold", float, 1)
    draft.set("max_staleness", math.ceil(surplus), "async_training.staleness_threshold, rounded up to whole batches")
    draft.carry("partial_rollout", source, "async_training.partial_rollout", bool, streams or None)
    as_old = "async_training.use_rollout_log_probs actor_rollout_ref.actor.use_rollout_log_probs"
    draft.carry("use_engine_logprobs", source, as_old, bool, streams or None)
    note_stale_samples(draft)


def note_stale_samples(draft: Draft) -> None:
    corrected = any(map(draft.value, ("importance_weight_cap", "importance_weight_level", "use_engine_logprobs")))
    if draft.value("max_staleness") and not corrected:
        draft.notes.append("Stale samples get importance weights, capped at 2, which the original does not apply.")


def translate_verl_run(source: Foreign, draft: Draft) -> None:
    translate_run(source, draft, RunKeys())
    if not source.choice("trainer.resume_mode", {"auto": True, "disable": False}, "auto"):
        draft.notes.append(
            "resume_mode is disable, but a run found in actor_config.save is always resumed, not replaced."
        )
    source.skip("trainer.resume_from_path", "feature off: resume_mode is not resume_path")


def translate_run(source: Foreign, draft: Draft, keys: RunKeys) -> None:
    if source.get("trainer.val_only", bool, False):
        draft.set("stage", "eval", "trainer.val_only")
    draft.carry("train_iters", source, keys.steps, int)
    if draft.value("train_iters"):
        source.skip("trainer.total_epochs rollout.total_epochs", "the number of steps gives the length of the run")
    else:
        draft.carry("train_epochs", source, "trainer.total_epochs", int, keys.epochs)
    _folder(source, draft, keys)
    for name, spellings in (("save_interval", "trainer.save_freq"), ("eval_interval", keys.validation_interval)):
        if draft.carry(name, source, spellings, int, -1) <= 0:
            draft.set(name, NEVER, f"{spellings.split()[0]} is off: only at the end")
    if draft.carry("keep_last_checkpoints", source, keys.kept, int, 0) < 0:
        draft.set("keep_last_checkpoints", 0, f"{keys.kept} is off: all are kept")
    draft.carry("val_before_train", source, "trainer.val_before_train", bool)
    for logger in source.get("trainer.logger", list[str], []):
        if logger in ("tensorboard", "wandb", "swanlab"):
            draft.set(f"use_{logger}", True, "trainer.logger")
        elif logger not in ("console", "file"):
            cure = "Use tensorboard, wandb or swanlab, or go without: --ignore trainer.logger"
            source.fault("trainer.logger", f"names {logger}, which is not supported. {cure}")


def _folder(source: Foreign, draft: Draft, keys: RunKeys) -> None:
    key, names = keys.folder, "trainer.project_name trainer.experiment_name"
    if not source.given(key):
        parts = [source.raw(name) or usual for name, usual in zip(names.split(), keys.names, strict=True)]
        folder = "/".join(["checkpoints", *map(str, parts)])
        draft.set("save", _without_stamps(folder), "from trainer.project_name and experiment_name")
        source.skip(f"{key} {names}", "label: it only names the run folder")
    elif re.fullmatch("[^\0\1]+(\0[^\0]*\0[^\0\1]*)+", folder := str(source.raw(key))):
        draft.set("save", _without_stamps(folder), key)
        source.skip(key, "its part that only running the script would tell, such as a date, is left out")
    else:
        draft.carry("save", source, key, str)
    source.skip(names, "label: trackers take their names from WANDB_PROJECT, WANDB_NAME and the run folder")


def _without_stamps(folder: str) -> str:
    return re.sub(r"[-_]+(?=/|$)", "", unknowns.known_part(folder))
