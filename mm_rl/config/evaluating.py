"""A training recipe, turned into the settings for scoring some weights."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mm_rl.config.loading import build_config
from mm_rl.config.schema import Config
from mm_rl.config.settings.data import DataSettings
from mm_rl.config.settings.declaration import Settings
from mm_rl.config.settings.layout import DisaggregationSettings, LayoutSettings
from mm_rl.config.settings.learning import FilterSettings
from mm_rl.config.settings.model import LoraSettings, ModelSettings
from mm_rl.config.settings.reward import RewardSettings
from mm_rl.config.settings.rollout import ServerSettings
from mm_rl.config.settings.run import RunSettings
from mm_rl.config.stages import STAGES
from mm_rl.runtime.functions import split_name


def evaluation_config(
    recipe: Mapping[str, Any], weights: Path, files: Sequence[str], verifier: str | None, overrides: Sequence[str]
) -> Config:
    changes: dict[str, Any] = {ModelSettings.key_of("weights"): str(weights)}

    def reset(group: type[Settings], *fields: str) -> None:
        changes.update(dict.fromkeys(map(group.key_of, fields)))

    # There is no trainer, so its layout must not stand in the way.
    reset(LayoutSettings, "tp", "pp", "cp", "ep", "stage_layers")
    reset(ModelSettings, "file", *(["tokenizer"] if (weights / "tokenizer_config.json").exists() else []))
    reset(LoraSettings, "adapter")
    changes[RunSettings.key_of("stage")] = "eval"
    if files:
        reset(DataSettings, "files", "split")
        changes[DataSettings.key_of("validation_sets")] = {path: path for path in files}
    if verifier:
        reset(RewardSettings, "weights", *([] if verifier == "by_data_source" else ["routes"]))
        if not split_name(verifier) and verifier != "by_data_source":
            reset(RewardSettings, "function_kwargs")
        reset(FilterSettings, "verifier")
        changes[RewardSettings.key_of("verifiers")] = [verifier]
    config = build_config({name: value for name, value in recipe.items() if name != STAGES}, overrides, changes=changes)
    return for_scoring(config)


def for_scoring(config: Config) -> Config:
    """With nothing of a trainer. The training files are opened only where held-out rows are cut from them."""
    layout = {"ranks": config.layout.engine_ranks, "rollout_ranks": None, "stage_layers": None}
    layout |= {"tp": 1, "pp": 1, "cp": 1, "ep": 1, **({"engine_tp": 1} if config.servers.addresses else {})}
    changes = {
        "layout": config.layout.model_copy(update=layout),
        "model": config.model.model_copy(update={"file": None, "recompute": None, "routing_replay": "none"}),
        "data": config.data if config.data.split_shares[1] else config.data.model_copy(update={"files": ()}),
    }
    return config.model_copy(
        update=changes
        | {"lora": LoraSettings(), "disaggregation": DisaggregationSettings(), "servers": ServerSettings()}
    )
