"""The environment variables of a worker process."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from mm_rl.config.files import read_mapping
from mm_rl.config.schema import Config
from mm_rl.errors import InputError
from mm_rl.platform.base import Platform
from mm_rl.platform.variables import REQUIRED, harm, without_expandable_segments

# Fine in the launching shell, but not as one value for all workers.
_PER_WORKER = re.compile(r"(LOCAL_)?RANK|WORLD_SIZE|MASTER_.*|RAY_EXPERIMENTAL_NOSET_.*|.*_VISIBLE_DEVICES")


def worker_environment(config: Config, platform: Platform, warn: Callable[[str], None]) -> dict[str, str]:
    """In rising priority: the platform's defaults, this shell, the recipe's file, and what the stack requires."""
    required = REQUIRED | platform.environment(eager=config.engine_eager, deterministic=config.run.deterministic)
    variables = {name: os.environ.get(name, value) for name, value in platform.default_environment.items()}
    variables |= {name: os.environ[name] for name in ("VLLM_API_KEY",) if name in os.environ}
    variables |= without_expandable_segments(os.environ)
    for name, value in _listed(config, warn).items():
        per_worker = _PER_WORKER.fullmatch(name) and "each worker is given its own rank and device"
        if reason := per_worker or harm(name, value, required):
            warn(f"Dropping {name} of {config.run.environment_file}: {reason}.")
        else:
            variables[name] = value
    return variables | required


def _listed(config: Config, warn: Callable[[str], None]) -> dict[str, str]:
    if not (path := config.run.environment_file):
        return {}
    if not Path(path).is_file():
        warn(f"{config.run.key_of('environment_file')}: {path} does not exist, so no variables are taken from it.")
        return {}
    listed = read_mapping(path, "environment file").get("env_vars") or {}
    if not isinstance(listed, dict):
        raise InputError(f"env_vars in {path} must hold `NAME: value` lines.")
    return {str(name): str(value) for name, value in listed.items()}
