"""Defaults that follow from other keys. What the recipe says itself wins."""

from collections.abc import Mapping
from typing import Any

from mm_rl.config.settings.declaration import ACTOR, AGENT, GENERATE, MEGATRON, RL
from mm_rl.config.settings.reward import JUDGE
from mm_rl.runtime.functions import is_async

_WITHOUT_DAPO = {RL + "filter_groups_enable": False, RL + "token_level_loss": False}
_ALGORITHMS = {
    "grpo": _WITHOUT_DAPO | {RL + "clip_ratio_high": 0.2},
    "gspo": _WITHOUT_DAPO | {RL + "clip_ratio_low": 3e-4, RL + "clip_ratio_high": 4e-4},
}


def asks_for_lora(values: Mapping[str, Any]) -> bool:
    """A reference to the environment gives the rank as text."""
    return str(values.get(ACTOR + "lora_rank", 0)).strip() not in ("0", "0.0")


def _has_waiting_verifier(values: Mapping[str, Any]) -> bool:
    """The values are not validated yet."""
    listed, routes = values.get(RL + "verifier_function"), values.get(RL + "verifier_routes")
    names = list(listed) if isinstance(listed, list | tuple) else []
    names += routes.values() if isinstance(routes, dict) else []
    return any(name == JUDGE or is_async(str(name)) for name in names)


def preset_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    stage = values.get(MEGATRON + "stage")
    if stage == "ray_grpo":
        defaults[RL + "algorithm"] = "grpo"
    defaults |= _ALGORITHMS.get(str(values.get(RL + "algorithm") or defaults.get(RL + "algorithm")), {})
    if defaults and RL + "clip_ratio" in values and RL + "clip_ratio_high" not in values:
        defaults[RL + "clip_higher_enable"] = False
    if asks_for_lora(values):
        # The targets say what trains.
        defaults |= {ACTOR + "freeze_vision_tower": False, ACTOR + "freeze_projector": False}
    if values.get(GENERATE + "servers"):
        defaults[RL + "use_integrated_worker"] = False
    if values.get(AGENT + "tools") or values.get(GENERATE + "servers") or _has_waiting_verifier(values):
        # Waiting for a tool or a judge by engine steps would idle the engine, and servers have no steps.
        defaults[RL + "guarantee_order"] = False
    return defaults
