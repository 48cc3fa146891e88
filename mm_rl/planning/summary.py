"""What a recipe will do, from the model's config alone."""

from dataclasses import asdict
from typing import Any

from mm_rl.config.inert import keys_without_effect
from mm_rl.config.loading import resolved_recipe
from mm_rl.config.model_file import read_model_file
from mm_rl.config.schema import Config
from mm_rl.models.architecture import Architecture
from mm_rl.models.assets import find_assets
from mm_rl.planning.layout import check_layout, stage_layers
from mm_rl.planning.memory import GIB, cache_per_sample, device_phases, host_memory, shortages
from mm_rl.planning.proposal import least_devices, nearest_fit
from mm_rl.planning.splits import splitting, whole_group_tokens
from mm_rl.rewards.registry import check_verifiers


def summarize(config: Config, device_gib: float | None = None) -> dict[str, Any]:
    """`device_gib` replaces the recipe's size of a device."""
    model = find_assets(config.model, weights_may_be_absent=True).architecture
    check_layout(config, model)
    check_verifiers(config.reward)
    no_effect = keys_without_effect(config)
    if config.model.file:
        inert = read_model_file(config.model.file).inert
        no_effect |= {f"model:{name}": "architecture: the HF config or the recipe decides it" for name in inert}
    size = device_gib or config.run.device_gib
    device = max(round(size * GIB), 1) if size else None
    phases = device_phases(config, model, device)
    return {
        "config": resolved_recipe(config),
        "samples_per_iteration": config.groups_per_iteration * config.batch.samples_per_prompt,
        "optimizer_steps_per_iteration": config.steps_per_iteration,
        "data_parallel_size": config.layout.dp,
        "rollout_replicas": config.layout.replicas,
        "pipeline_layers": list(stage_layers(config, model)),
        "parameters": model.parameters,
        "no_effect": no_effect,
        "memory": {name: usage.total for name, usage in phases.items()},
        "memory_parts": {name: asdict(usage) for name, usage in phases.items()},
        "host_memory": host_memory(config, model),
        "cached_samples": phases["rollout"].kv_cache // cache_per_sample(config, model),
        "token_budget": config.token_budget("update"),
        "whole_group_tokens": whole_group_tokens(config, model.decoder),
        "group_splits": [asdict(row) for row in splitting(config, model.decoder)],
        "fit": _fit(config, model, device) if device else None,
    }


def _fit(config: Config, model: Architecture, device: int) -> dict[str, Any]:
    reasons = shortages(config, model, device_phases(config, model, device), device)
    least, least_overrides = least_devices(config, model, device) or (None, None)
    return {
        "device_memory": device,
        "fits": not reasons,
        "shortages": reasons,
        "overrides": nearest_fit(config, model, device) if reasons else [],
        "least_devices": least,
        "least_devices_overrides": least_overrides,
    }
