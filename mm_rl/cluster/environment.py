"""The environment variables of a worker process."""

from collections.abc import Callable
from pathlib import Path

from mm_rl.config.files import read_mapping
from mm_rl.config.schema import Config
from mm_rl.errors import InputError
from mm_rl.platform.base import Platform

_REQUIRED = {
    # The engine must live in the worker's own process.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Set order and request ids must not vary between two runs.
    "PYTHONHASHSEED": "0",
    "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_HARMFUL = {
    "it belongs to an older vLLM": (
        "VLLM_VERSION",
        "VLLM_USE_V1",
        "VLLM_DP_SIZE",
        "VLLM_ENABLE_",
        "USE_OPTIMIZED_MODEL",
    ),
    "each worker is given its own rank and device": (
        "RANK",
        "LOCAL_RANK",
        "WORLD_SIZE",
        "MASTER_",
        "RAY_EXPERIMENTAL_NOSET_",
    ),
}


def _harm(name: str, value: str) -> str | None:
    if name.endswith("ALLOC_CONF") and "expandable_segments:true" in value.lower():
        return "expandable segments defeat the engine's sleep"
    if _REQUIRED.get(name, value) != value:
        return f"it must be {_REQUIRED[name]}"
    for reason, names in _HARMFUL.items():
        if name not in _REQUIRED and any(name == n or (n.endswith("_") and name.startswith(n)) for n in names):
            return reason
    return None


def worker_environment(config: Config, platform: Platform, warn: Callable[[str], None]) -> dict[str, str]:
    variables = platform.environment(eager=config.engine.eager, deterministic=config.run.deterministic)
    path = config.run.environment_file
    if path and not Path(path).is_file():
        warn(f"{config.run.key_of('environment_file')}: {path} does not exist, so no variables are taken from it.")
    elif path:
        listed = read_mapping(path, "environment file").get("env_vars") or {}
        if not isinstance(listed, dict):
            raise InputError(f"env_vars in {path} must hold `NAME: value` lines.")
        for name, value in listed.items():
            if harm := _harm(str(name), str(value)):
                warn(f"Dropping {name} of {path}: {harm}.")
            else:
                variables[str(name)] = str(value)
    return variables | _REQUIRED
