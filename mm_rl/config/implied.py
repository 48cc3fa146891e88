"""Values that follow from other keys: MindSpeed-RL's aliases, each algorithm's defaults, and a PEFT adapter's."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from mm_rl.config.files import user_path
from mm_rl.config.settings.declaration import ACTOR, AGENT, DISTILLATION, GENERATE, MEGATRON, RL
from mm_rl.config.settings.model import LoraSettings
from mm_rl.config.settings.names import plain_name
from mm_rl.config.settings.reward import ENVIRONMENT, JUDGE, NO_VERIFIER
from mm_rl.errors import InputError
from mm_rl.runtime.functions import is_async

TEMPLATES = "defaults"
"""Hydra's list of further files, with which a MindSpeed-RL recipe begins."""
HF_MODULES = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}
"""The HF modules that each of Megatron's layers holds."""
_RANK, _STAGES, _TOKENS = ACTOR + "lora_r", ACTOR + "num_layer_list", RL + "max_packing_token_size"
_EXPERTS, _TARGETS = GENERATE + "enable_expert_parallel", ACTOR + "lora_target_modules"
ALIASES = {
    _RANK: (ACTOR + "lora_rank",),
    _STAGES: (ACTOR + "pipeline_num_layers",),
    _TOKENS: tuple(f"{RL}{purpose}_max_packing_token_size" for purpose in ("update", "actor", "ref")),
    _EXPERTS: (GENERATE + "infer_expert_parallel_size",),
}
"""Each alias sets its native keys, unless the recipe sets them itself."""


def with_native_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    values, implied = dict(values), dict[str, Any]()
    if TEMPLATES in values:
        _check_templates(values[TEMPLATES])
        implied[RL + "is_multimodal"] = False
    if MEGATRON + "num_layers" in values and MEGATRON + "noop_layers" not in values:
        raise InputError("num_layers is not supported: the HF config gives the model's depth. Remove it.")
    if _TOKENS in values:
        implied |= dict.fromkeys(ALIASES[_TOKENS], values[_TOKENS])
    if _STAGES in values:
        implied[ALIASES[_STAGES][0]] = _layers_per_stage(values)
    if (spread := str(values.get(_EXPERTS, False)).lower()) not in ("true", "false"):
        raise InputError(f"{_EXPERTS} is {values[_EXPERTS]!r}. Give true or false.")
    if spread == "true" and str(values.get(size := ALIASES[_EXPERTS][0], 1)) == "1":
        values[size] = values.get(GENERATE + "infer_tensor_parallel_size", 1)
    targets = values.get(_TARGETS, [])
    names = [str(name).strip() for name in (targets if isinstance(targets, list) else str(targets).split(","))]
    # In MindSpeed the targets switch LoRA on, and rank and alpha have defaults.
    if HF_MODULES.keys() & names or (names and _RANK in values):
        values[_TARGETS] = [module for name in names for module in HF_MODULES.get(name, [name])]
        if _RANK in values or ACTOR + "lora_rank" not in values:
            implied |= {ACTOR + "lora_rank": values.get(_RANK, 8), ACTOR + "lora_alpha": 16}
    elif _RANK in values and ACTOR + "lora_rank" not in values:
        raise InputError(f"{_RANK} switches LoRA on only with lora_target_modules. Add those, or write lora_rank.")
    return implied | values


def _check_templates(entries: Any) -> None:
    for entry in entries if isinstance(entries, list) else [entries]:
        if entry != "_self_" and not (isinstance(entry, dict) and list(entry) == ["model"]):
            raise InputError(
                f"{TEMPLATES} names {entry!r}, but no other file is merged. Copy its keys into the recipe."
            )


def _layers_per_stage(values: Mapping[str, Any]) -> list[int]:
    """The layers of each stage, without the empty ones with which MindSpeed pads its stages."""
    empty, counts, start = set(_numbers(values, MEGATRON + "noop_layers")), [], 0
    for count in _numbers(values, _STAGES):
        counts.append(count - sum(start <= layer < start + count for layer in empty))
        start += count
    return counts


def _numbers(values: Mapping[str, Any], key: str) -> list[int]:
    try:
        return [int(part) for part in str(values.get(key, "")).strip("[]").split(",") if part.strip()]
    except ValueError:
        raise InputError(f"{key} is {values[key]!r}. Give whole numbers with commas between them.") from None


_WITHOUT_DAPO = {RL + "filter_groups_enable": False, RL + "token_level_loss": False}
_ALGORITHMS = {
    "grpo": _WITHOUT_DAPO | {RL + "clip_ratio_high": 0.2},
    "gspo": _WITHOUT_DAPO | {RL + "clip_ratio_low": 3e-4, RL + "clip_ratio_high": 4e-4},
}
_LOSSES: dict[str, dict[str, Any]] = {
    "gspo": {name: value for name, value in _ALGORITHMS["gspo"].items() if "filter" not in name},
    "cispo": {RL + "clip_ratio_low": 1.0},
    "sapo": {RL + "token_level_loss": False},
    "dppo_tv": {RL + "clip_ratio_low": 0.15, RL + "clip_ratio_high": 0.15},
    "dppo_kl": {RL + "clip_ratio_low": 0.05, RL + "clip_ratio_high": 0.05},
}


def asks_for_lora(values: Mapping[str, Any]) -> bool:
    """Whether `lora_rank` is above 0. A reference to the environment gives it as text."""
    return str(values.get(ACTOR + "lora_rank", 0)).strip() not in ("0", "0.0")


def _is_false(value: Any) -> bool:
    """Whether pydantic will read this as false."""
    return str(value).lower() in ("false", "0", "no", "off", "n", "f")


def _has_waiting_verifier(values: Mapping[str, Any]) -> bool:
    """Whether a verifier is the judge or an `async` function. The values are not validated yet."""
    listed, routes = values.get(RL + "verifier_function"), values.get(RL + "verifier_routes")
    names = list(listed) if isinstance(listed, list | tuple) else []
    names += routes.values() if isinstance(routes, dict) else []
    return any(name == JUDGE or is_async(str(name)) for name in names)


def preset_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Defaults that follow from other keys. What the recipe says itself wins."""
    defaults: dict[str, Any] = {}
    stage = values.get(MEGATRON + "stage")
    if stage == "ray_ppo":
        defaults |= {RL + "adv_estimator": "gae", RL + "clip_ratio_high": 0.2, RL + "filter_groups_enable": False}
    if stage == "ray_grpo":
        defaults[RL + "algorithm"] = "grpo"
    defaults |= _ALGORITHMS.get(str(values.get(RL + "algorithm") or defaults.get(RL + "algorithm")), {})
    defaults |= _LOSSES.get(plain_name(values.get(RL + "policy_loss")), {})
    if defaults and RL + "clip_ratio" in values and RL + "clip_ratio_high" not in values:
        defaults[RL + "clip_higher_enable"] = False
    if plain_name(values.get(RL + "adv_estimator")) == "gae":
        # A critic gives advantages to a group of equal rewards too.
        defaults[RL + "filter_groups_enable"] = False
    if stage != "sft" and _is_false(values.get(DISTILLATION + "use_task_rewards")):
        defaults |= {RL + "filter_groups_enable": False, RL + "verifier_function": [NO_VERIFIER]}
    if asks_for_lora(values):
        # The targets say what trains.
        defaults |= {ACTOR + "freeze_vision_tower": False, ACTOR + "freeze_projector": False}
    if values.get(GENERATE + "servers"):
        defaults[RL + "use_integrated_worker"] = False
    if values.get(AGENT + "environment"):
        defaults[RL + "verifier_function"] = [ENVIRONMENT]
    has_episodes = values.get(AGENT + "tools") or values.get(AGENT + "environment")
    if has_episodes or values.get(GENERATE + "servers") or _has_waiting_verifier(values):
        # Waiting for a tool or a judge by engine steps would idle the engine, and servers have no steps.
        defaults[RL + "guarantee_order"] = False
    return defaults


SETTINGS_FILE, TENSOR_FILE, TENSOR_PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
_FACTOR = re.compile(re.escape(TENSOR_PREFIX) + r"(.+)\.lora_[AB]\.weight")
# PEFT's options that change what an adapter computes.
_VARIANTS = (
    "use_dora", "use_qalora", "rank_pattern", "alpha_pattern", "modules_to_save", "layer_replication", "lora_bias",
    "target_parameters", "trainable_token_indices", "alora_invocation_tokens",
)  # fmt: skip


def adapter_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Rank, alpha and targets by recipe key. An absent folder gives none, and is refused when training needs it."""
    key, name = LoraSettings.key_of("adapter"), values.get(LoraSettings.key_of("adapter"))
    if not name or not (folder := user_path(str(name))).is_dir():
        return {}
    from safetensors import SafetensorError, safe_open

    try:
        settings = json.loads((folder / SETTINGS_FILE).read_bytes())
        rank, alpha = int(settings["r"]), float(settings["lora_alpha"])
        alpha *= math.sqrt(rank) if settings.get("use_rslora") else 1
        with safe_open(folder / TENSOR_FILE, "numpy") as file:
            factors = {tensor: _FACTOR.fullmatch(tensor) for tensor in sorted(file.keys())}
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise InputError(
            f"{key}: {name} is not a LoRA adapter as PEFT saves it, with {SETTINGS_FILE} and {TENSOR_FILE} ({error})."
        ) from None
    variants = [option for option in _VARIANTS if settings.get(option)]
    variants += [tensor for tensor, factor in factors.items() if not factor][:1]
    # These initialisations also change the base weights.
    if re.match("pissa|olora|loftq|corda", start := str(settings.get("init_lora_weights"))):
        variants.append(start)
    if variants:
        raise InputError(
            f"{key}: {name} is not plain LoRA: it has {', '.join(variants)}. Merge it with PEFT, and load the result."
        )
    found = {LoraSettings.key_of("rank"): rank, LoraSettings.key_of("alpha"): alpha}
    for own, value in found.items():
        if str(values.get(own, value)).removesuffix(".0") != str(value).removesuffix(".0"):
            raise InputError(f"{own} is {values[own]}, but the adapter in {name} has {value:g}. Remove that key.")
    modules = dict.fromkeys(factor[1] for factor in factors.values() if factor)
    return found | {LoraSettings.key_of("targets"): list(modules)}
