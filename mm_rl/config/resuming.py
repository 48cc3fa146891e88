"""Which settings may differ between a checkpoint and the command that resumes it."""

from collections.abc import Mapping
from typing import Any

from mm_rl.config.schema import GROUPS, Config
from mm_rl.config.settings.agent import AgentSettings
from mm_rl.config.settings.data import DataSettings
from mm_rl.config.settings.declaration import Settings
from mm_rl.config.settings.layout import DisaggregationSettings, LayoutSettings
from mm_rl.config.settings.learning import BatchSettings, FilterSettings, LossSettings, OptimizerSettings
from mm_rl.config.settings.model import LoraSettings, ModelSettings
from mm_rl.config.settings.reward import RewardSettings
from mm_rl.config.settings.rollout import EngineSettings, ServerSettings
from mm_rl.config.settings.run import RunSettings
from mm_rl.errors import InputError


def _keys(group: type[Settings], *fields: str, but: tuple[str, ...] = ()) -> list[str]:
    return [group.key_of(field) for field in fields or group.model_fields if field not in but]


# The learning rate, the length of the run, the data, and the machinery that results do not depend on.
CHANGEABLE = frozenset(
    [
        *_keys(OptimizerSettings, "lr", "min_lr", "decay", "warmup_share", "warmup_iterations", "distributed"),
        *_keys(OptimizerSettings, "decay_iterations"),
        *_keys(LoraSettings, "adapter"),
        *_keys(RunSettings, but=("seed", "stage")),
        *_keys(DisaggregationSettings),
        *_keys(ServerSettings),
        *_keys(AgentSettings, "tool_timeout", "episode_timeout", "parallel_calls"),
        *(key for key in _keys(AgentSettings) if ".python_" in key),
        *_keys(RewardSettings, "judge_url", "judge_key_variable", "judge_timeout"),
        *_keys(DataSettings),
        *_keys(LayoutSettings),
        *_keys(EngineSettings, but=("dtype",)),
        *_keys(ModelSettings, but=("bf16", "freeze_tower", "freeze_projector", "routing_replay")),
        *_keys(BatchSettings, "share_prompt", "longest_samples_per_pass", "token_budgets"),
        *_keys(BatchSettings, "update_tokens", "logprob_tokens", "reference_tokens"),
        *_keys(RewardSettings, "timeout", "max_failure_share", "cores", "concurrency"),
        *_keys(FilterSettings, "streaming"),
        *_keys(LossSettings, "mismatch_limit"),
    ]
)


# Those of them that change how much memory a device needs.
_MEMORY_KEYS = (
    *_keys(LayoutSettings, but=("automatic",)),
    *_keys(DisaggregationSettings, "colocated"),
    *_keys(OptimizerSettings, "distributed"),
    *_keys(ModelSettings, "recompute", "recompute_method", "recompute_layers"),
    *_keys(DataSettings, "max_prompt_tokens", "multimodal"),
    *_keys(BatchSettings, "share_prompt"),
    *_keys(EngineSettings, "memory_share", "offload_optimizer", "offload_gradients", "offload_parameters"),
)


def needs_other_memory(config: Config, saved: Mapping[str, Any]) -> bool:
    """Whether the planner's choice for the saved recipe may not suit this one."""
    now = config.by_key()
    return any(saved.get(key, now[key]) != now[key] for key in _MEMORY_KEYS if not config.planned.chose(key))


# A checkpoint that lacks a key was trained as by its default.
_DEFAULTS = {
    name: value for group in GROUPS.values() for name, value in group().model_dump(mode="json", by_alias=True).items()
}


def check_resumable(config: Config, saved: Mapping[str, Any]) -> None:
    saved = _DEFAULTS | dict(saved)
    # With a KL term, `load` is read again for the reference model.
    changeable = CHANGEABLE - ({config.model.key_of("weights")} if config.builds_reference else set())
    changed = [
        f"  {name}: {saved[name]} then, {value} now"
        for name, value in config.by_key().items()
        if name not in changeable and saved[name] != value
    ]
    if changed:
        raise InputError(
            f"The run in {config.run.folder} was started with other settings, which cannot change on resume:\n"
            + "\n".join(changed)
            + "\nRestore them, or branch: set actor_config.load to one of its iter_* folders and save to a new folder."
        )
