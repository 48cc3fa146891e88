"""Environment variables that every worker needs, and those that would break one. Standard library alone."""

import os
import re
from collections.abc import Mapping

REQUIRED = {
    # The engine must live in the worker's own process, and have the runner that the weight sync knows.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_V2_MODEL_RUNNER": "0",
    # It would replace the trainer's matrix products too.
    "VLLM_BATCH_INVARIANT": "0",
    # vllm-ascend cannot wake or reload weights in its tiled format.
    "VLLM_ASCEND_ENABLE_NZ": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Set order and request ids must not vary between two runs.
    "PYTHONHASHSEED": "0",
    "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_OBSOLETE = re.compile(r"VLLM_(VERSION|USE_V1|DP_SIZE|ENABLE_(GRAPH_MODE|MC2))|USE_OPTIMIZED_MODEL")
# vllm-ascend chooses its code paths by this version, which a patched build of vLLM does not report by itself.
VLLM_RELEASE = "0.23.0"
# Cluster schedulers set these for their own ranks.
_RANK_TABLE = ("RANK_TABLE_FILE", "ROOTINFO_SUBCOMM_ENABLE")
# This also matches pin_memory_expandable_segments, as the check in vllm-ascend's sleep allocator does.
_EXPANDABLE = re.compile(r"expandable_segments\s*:\s*true", re.IGNORECASE)


def why_unusable(name: str, value: str, required: Mapping[str, str]) -> str | None:
    """Why a worker must not have this variable."""
    if required.get(name, value) != value:
        return f"it must be {required[name] or 'empty'}"
    if name.endswith("ALLOC_CONF") and _EXPANDABLE.search(value):
        return "expandable segments defeat the engine's sleep"
    return _reason_to_remove(name, value)


def _reason_to_remove(name: str, value: str) -> str | None:
    if name in _RANK_TABLE:
        return "torch_npu would build the process groups from a rank table, whose ranks are not the run's"
    if _OBSOLETE.fullmatch(name) and (name, value) != ("VLLM_VERSION", VLLM_RELEASE):
        return "it belongs to an older vLLM"
    return None


def without_expandable_segments(variables: Mapping[str, str]) -> dict[str, str]:
    """Replacements for the allocator settings among `variables`, which keep their other options."""
    return {
        name: _EXPANDABLE.sub("expandable_segments:False", value)
        for name, value in variables.items()
        if name.endswith("ALLOC_CONF") and _EXPANDABLE.search(value)
    }


def clean_environment() -> None:
    """Removes unusable variables in a worker. Ray cannot remove any, and only a worker knows its node's."""
    os.environ.update(without_expandable_segments(os.environ))
    for name in [name for name, value in os.environ.items() if _reason_to_remove(name, value)]:
        del os.environ[name]
