"""The recipe that comes with the weights that a user names for scoring."""

import json
from pathlib import Path
from typing import Any

from mm_rl.checkpoint.run_folder import recipe_of
from mm_rl.config.files import user_path
from mm_rl.config.schema import SETTING_KEYS
from mm_rl.config.settings.agent import AgentSettings
from mm_rl.config.settings.model import ModelSettings
from mm_rl.config.settings.reward import RewardSettings
from mm_rl.config.settings.run import RunSettings
from mm_rl.errors import InputError

_NEED_TRUST = (
    ModelSettings.key_of("trust_remote_code"),
    AgentSettings.key_of("python_unisolated"),
    RewardSettings.key_of("judge_url"),
    RunSettings.key_of("environment_file"),
)


def inherited_recipe(model: str, weights: Path) -> dict[str, Any]:
    """That of a download is a stranger's, so it may run no code and name no address."""
    recipe = recipe_of(weights)
    if not user_path(model).is_dir():
        for key, value in recipe.items():
            # A key that is no setting's could be a section with any of these in it.
            if key not in SETTING_KEYS or (key in _NEED_TRUST and value) or ".py:" in json.dumps(value):
                raise InputError(
                    f"The recipe that came with {model} sets {key}, which needs your trust. Give your own."
                )
    return recipe
