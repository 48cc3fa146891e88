"""Megatron-native reinforcement learning for vision-language models.

The names in `__all__` are the Python interface. Every submodule is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mm_rl.errors import InputError, RunError

if TYPE_CHECKING:
    from mm_rl.config.loading import load_config
    from mm_rl.driver.job import train

__all__ = ["InputError", "RunError", "load_config", "train"]

# Imported on first use, so that the command line starts without torch.
_HOMES = {"load_config": "mm_rl.config.loading", "train": "mm_rl.driver.job"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'mm_rl' has no attribute {name!r}")
