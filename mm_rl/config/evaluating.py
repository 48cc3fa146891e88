"""A training recipe, turned into the settings for scoring some weights."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mm_rl.config.loading import build_config
from mm_rl.config.schema import Config, keys_of
from mm_rl.config.settings.declaration import ACTOR, MEGATRON, RL
from mm_rl.config.settings.validation import ValidationSettings
from mm_rl.config.stages import STAGES
from mm_rl.runtime.functions import split_name


def evaluation_config(
    recipe: Mapping[str, Any],
    weights: Path,
    files: Sequence[str],
    verifier: str | None,
    overrides: Sequence[str],
    samples: int | None = None,
) -> Config:
    """The config with which `mm-rl eval` and the service's agent run these weights."""
    changes: dict[str, Any] = {ACTOR + "load": str(weights), MEGATRON + "stage": "eval"}
    # There is no actor, so its settings must not fail the recipe's checks.
    unset = [*keys_of("layout", "tp pp cp ep stage_layers"), *keys_of("model", "file"), *keys_of("lora", "adapter")]
    if (weights / "tokenizer_config.json").exists():
        unset += keys_of("model", "tokenizer")
    if files:
        unset += keys_of("data", "files split")
        changes[MEGATRON + "val_data_path"] = {path: path for path in files}
    if verifier:
        unset += keys_of("reward", "weights") + keys_of("filter", "verifier")
        if verifier != "by_data_source":
            unset += keys_of("reward", "routes" if split_name(verifier) else "routes function_kwargs")
        changes[RL + "verifier_function"] = [verifier]
    if samples:
        unset += keys_of("validation", "chosen_ks")
        changes[ValidationSettings.key_of("samples")] = samples
    sections = {name: value for name, value in recipe.items() if name != STAGES}
    config = build_config(sections, overrides, changes=dict.fromkeys(unset) | changes)
    return for_scoring(config)


def for_scoring(config: Config) -> Config:
    """The config for local engines on the rollout's ranks, without the actor's settings that the model could fail."""
    unset = keys_of("layout", "tp pp cp ep stage_layers rollout_ranks") + keys_of("lora")
    unset += keys_of("model", "file recompute routing_replay") + keys_of("disaggregation") + keys_of("servers")
    if config.servers.addresses:
        unset += keys_of("layout", "engine_tp")
    if not config.data.split_shares[1]:  # the training files are needed only where validation rows are cut from them
        unset += keys_of("data", "files")
    return config.with_defaults(unset).changed({("layout", "ranks"): config.layout.engine_ranks})
