"""What a recipe will do, from the model's config alone."""

from dataclasses import asdict
from typing import Any

from mm_rl.config.inert import keys_without_effect
from mm_rl.config.loading import resolved_recipe
from mm_rl.config.model_file import read_model_file
from mm_rl.config.schema import Config
from mm_rl.envs.processes import check_name
from mm_rl.errors import InputError
from mm_rl.models.architecture import Architecture
from mm_rl.models.assets import find_assets
from mm_rl.models.critic_weights import critic_weights
from mm_rl.planning.auxiliary import critic_view, teacher_views
from mm_rl.planning.defaults import choose_defaults, describe_choice
from mm_rl.planning.fullest import splitting, whole_group_tokens
from mm_rl.planning.layout import check_layout, stage_layers, with_unadapted_parts_frozen
from mm_rl.planning.memory import (
    cache_per_sample,
    device_phases,
    device_size,
    host_memory,
    pinned_memory,
    reserve,
    shortages,
)
from mm_rl.planning.search import least_devices, nearest_fit, settle_layout
from mm_rl.planning.state import trained_parameters
from mm_rl.rewards.registry import check_verifiers
from mm_rl.tools.calls import tool_names


def summarize(config: Config, device_gib: float | None = None) -> dict[str, Any]:
    """`device_gib` replaces the recipe's size of a device."""
    if not config.stages:
        return _one_run(config, find_assets(config.model, weights_may_be_absent=True).architecture, device_gib)
    plans = {}
    for name, stage in config.stages.items():
        try:
            plans[name] = summarize(stage, device_gib)
        except InputError as error:
            raise InputError(f"In the stage {name}: {error}") from None
    return _whole_chain(config, plans)


def _whole_chain(config: Config, plans: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The last training stage's plan, with the worst of each phase and the first fit that fails."""
    trained = [plans[name] for name, stage in config.stages.items() if stage.placement.actor]
    last, every = (trained or list(plans.values()))[-1], list(plans.values())
    phases = sorted(
        (item for plan in every for item in plan["memory_parts"].items()), key=lambda item: sum(item[1].values())
    )
    return last | {
        "config": resolved_recipe(config),
        "no_effect": {
            key: why for key, why in last["no_effect"].items() if all(key in one["no_effect"] for one in every)
        },
        "memory": {name: sum(parts.values()) for name, parts in phases},
        "memory_parts": dict(phases),
        "fit": next((plan["fit"] for plan in every if plan["fit"] and not plan["fit"]["fits"]), last["fit"]),
        "stages": plans,
    }


def _one_run(given: Config, model: Architecture, device_gib: float | None) -> dict[str, Any]:
    sized = given.changed({("run", "device_gib"): device_gib or given.run.device_gib})
    device = device_size(sized, reported=())
    settled = settle_layout(with_unadapted_parts_frozen(sized, model), model, device)
    check_layout(settled, model)
    config = choose_defaults(settled, model, device)
    check_verifiers(config.reward)
    tool_names(config.agent)
    check_name(config.agent)
    no_effect = keys_without_effect(config)
    if config.model.file:
        inert = read_model_file(config.model.file).inert
        no_effect |= {f"model:{name}": "architecture: the HF config or the recipe decides it" for name in inert}
    phases, trains, run = device_phases(config, model, device), bool(config.placement.actor), config.run
    critic = critic_view(config, model)
    by_epochs = run.epochs and "iterations" not in run.model_fields_set
    return {
        "config": resolved_recipe(config),
        "iterations": None if by_epochs or not trains else run.iterations,
        "epochs": run.epochs if by_epochs and trains else None,
        "samples_per_iteration": config.groups_per_iteration * config.samples_per_group * trains,
        "optimizer_steps_per_iteration": config.steps_per_iteration * trains,
        "layout": _layout(config),
        "automatic": _chosen(given, config) if given.layout.automatic else None,
        "platform": config.platform,
        "chosen": {key: value for key, value in config.by_key().items() if config.planned.chose(key)},
        "choice": describe_choice(config) if config.planned.keys else None,
        "data_parallel_size": config.layout.dp,
        "rollout_replicas": config.placement.engine_ranks // config.layout.engine_tp,
        "pipeline_layers": list(stage_layers(config.layout, model)),
        "parameters": model.parameters,
        "trained_parameters": trained_parameters(config, model) * trains,
        "critic_parameters": sum(weight.size for weight in critic_weights(critic.model)) if critic else 0,
        "teacher_parameters": [teacher.model.parameters for teacher in teacher_views(config, model)],
        "no_effect": no_effect,
        "memory": {name: usage.total for name, usage in phases.items()},
        "memory_parts": {name: asdict(usage) for name, usage in phases.items()},
        "host_memory": host_memory(config, model),
        "pinned_host_memory": {name: sum(pinned_memory(config, model, name).values()) for name in ("cuda", "ascend")},
        "reserve": reserve(config),
        "cached_samples": phases["rollout"].kv_cache // cache_per_sample(config, model) if "rollout" in phases else 0,
        "token_budget": config.token_budget("update"),
        "whole_group_tokens": whole_group_tokens(config, model.decoder),
        "group_splits": [asdict(row) for row in splitting(config, model.decoder)],
        "fit": _fit(config, settled, model, device) if device else None,
    }


def _layout(config: Config) -> dict[str, int]:
    sizes = {name: getattr(config.layout, name) for name in ("tp", "pp", "cp", "ep", "dp", "engine_tp", "engine_ep")}
    apart = config.placement.rollout_only_ranks
    return sizes | {"ranks": config.layout.ranks, "rollout_ranks": apart}


def _chosen(given: Config, settled: Config) -> dict[str, Any]:
    """The keys that `auto_layout` moved from their defaults."""
    keys = (*map(given.layout.key_of, type(given.layout).model_fields), given.model.key_of("recompute"))
    keys += (given.optimizer.key_of("on_host"), given.optimizer.key_of("host_fraction"))
    before, after = given.by_key(), settled.by_key()
    return {key: after[key] for key in keys if after[key] != before[key]}


def _fit(planned: Config, config: Config, model: Architecture, device: int) -> dict[str, Any]:
    """Whether the plan fits, with proposals. Those start from `config`, whose planned keys need the least memory."""
    reasons = shortages(planned, model, device_phases(planned, model, device), device)
    least, least_overrides = least_devices(config, model, device) or (None, None)
    return {
        "device_memory": device,
        "fits": not reasons,
        "shortages": reasons,
        "overrides": nearest_fit(config, model, device) if reasons else [],
        "least_devices": least,
        "least_devices_overrides": least_overrides,
    }
