"""MindSpeed-RL's keys for what has another name or form here."""

from collections.abc import Mapping
from typing import Any

from mm_rl.config.settings.declaration import ACTOR, GENERATE, MEGATRON, RL
from mm_rl.errors import InputError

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
"""Each sets these native keys, unless the recipe sets them itself."""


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
    """Without the empty layers with which MindSpeed pads its stages."""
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
