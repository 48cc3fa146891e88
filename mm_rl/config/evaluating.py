"""A training recipe, turned into the settings for scoring some weights."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mm_rl.config import schema
from mm_rl.config.loading import build_config
from mm_rl.config.schema import Config


def evaluation_config(
    recipe: Mapping[str, Any], weights: Path, files: Sequence[str], verifier: str | None, overrides: Sequence[str]
) -> Config:
    changes: dict[str, Any] = {schema.ModelSettings.key_of("weights"): str(weights)}

    def reset(group: type[schema.Settings], *fields: str) -> None:
        changes.update(dict.fromkeys(map(group.key_of, fields)))

    # There is no trainer, so its layout must not stand in the way.
    reset(schema.LayoutSettings, "tp", "pp", "stage_layers")
    reset(
        schema.ModelSettings,
        "file",
        "recompute",
        *(["tokenizer"] if (weights / "tokenizer_config.json").exists() else []),
    )
    if files:
        reset(schema.DataSettings, "files", "split")
        changes[schema.DataSettings.key_of("validation_sets")] = {path: path for path in files}
    if verifier:
        reset(schema.RewardSettings, "weights", *([] if verifier == "by_data_source" else ["routes"]))
        reset(schema.FilterSettings, "verifier")
        changes[schema.RewardSettings.key_of("verifiers")] = [verifier]
    config = build_config(recipe, overrides, changes=changes)
    # The training files are opened only where held-out rows are cut from them.
    if not config.data.split_shares[1]:
        config = config.model_copy(update={"data": config.data.model_copy(update={"files": ()})})
    return config
