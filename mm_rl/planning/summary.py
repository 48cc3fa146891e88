"""What a recipe will do, from the model's config alone."""

from typing import Any

from mm_rl.config.inert import keys_without_effect
from mm_rl.config.loading import resolved_recipe
from mm_rl.config.model_file import read_model_file
from mm_rl.config.schema import Config
from mm_rl.models.assets import find_assets
from mm_rl.planning.layout import check_layout, stage_layers
from mm_rl.rewards.registry import check_verifiers


def summarize(config: Config) -> dict[str, Any]:
    model = find_assets(config.model, weights_may_be_absent=True).architecture
    check_layout(config, model)
    check_verifiers(config.reward)
    no_effect = keys_without_effect(config)
    if config.model.file:
        inert = read_model_file(config.model.file).inert
        no_effect |= {f"model:{name}": "architecture: the HF config or the recipe decides it" for name in inert}
    return {
        "config": resolved_recipe(config),
        "samples_per_iteration": config.groups_per_iteration * config.batch.samples_per_prompt,
        "optimizer_steps_per_iteration": config.steps_per_iteration,
        "data_parallel_size": config.layout.dp,
        "rollout_replicas": config.layout.replicas,
        "pipeline_layers": list(stage_layers(config, model)),
        "parameters": model.parameters,
        "no_effect": no_effect,
    }
