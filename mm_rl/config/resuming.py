"""Which settings may differ between a checkpoint and the command that resumes it."""

from collections.abc import Mapping
from typing import Any

from mm_rl.config.inert import keys_without_effect
from mm_rl.config.schema import GROUPS, PYTHON_KEYS, Config, keys_of
from mm_rl.errors import InputError

# The learning rate, the length of the run, the data, and the machinery that results do not depend on.
CHANGEABLE = {
    *(key for group in ("disaggregation", "servers", "data", "layout", "validation") for key in keys_of(group)),
    *keys_of("optimizer", "lr min_lr decay decay_iterations warmup_share warmup_iterations distributed"),
    *keys_of("optimizer", "on_host host_fraction"),
    *keys_of("lora", "adapter"),
    *keys_of("critic", "weights lr min_lr decay decay_iterations warmup_share warmup_iterations"),
    *keys_of("run", but="seed stage"),
    *keys_of("agent", "tool_timeout episode_timeout parallel_calls environment_timeout parallel_episodes"),
    *PYTHON_KEYS,
    *keys_of("reward", "judge_url judge_key_variable judge_timeout timeout max_failure_share cores concurrency"),
    *keys_of("engine", but="dtype"),
    *keys_of("model", but="bf16 freeze_tower freeze_projector routing_replay balancing balancing_weight z_loss_weight"),
    *keys_of("batch", "share_prompt longest_samples_per_pass token_budgets"),
    *keys_of("batch", "update_tokens logprob_tokens reference_tokens"),
    *keys_of("filter", "streaming"),
    *keys_of("loss", "mismatch_limit"),
}
# The changeable keys that affect how much memory a device needs.
_MEMORY_KEYS = (
    *keys_of("layout", but="automatic"),
    *keys_of("disaggregation", "colocated"),
    *keys_of("optimizer", "distributed on_host host_fraction"),
    *keys_of("model", "recompute recompute_method recompute_layers"),
    *keys_of("data", "max_prompt_tokens multimodal"),
    *keys_of("batch", "share_prompt"),
    *keys_of("engine", "memory_share offload_optimizer offload_gradients offload_parameters"),
)


def needs_other_memory(config: Config, saved: Mapping[str, Any]) -> bool:
    """Whether the planner's choice for the saved recipe may not suit this one."""
    now = config.by_key()
    return any(saved.get(key, now[key]) != now[key] for key in _MEMORY_KEYS if not config.planned.chose(key))


# A checkpoint that lacks a key was trained as by its default.
_DEFAULTS = {
    name: value for group in GROUPS.values() for name, value in group().model_dump(mode="json", by_alias=True).items()
}


def with_later_keys(saved: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """A stored recipe, with the keys that did not exist when it was written."""
    # A key such as `gamma` was accepted without effect, and not stored, before it became a setting.
    inert = keys_without_effect(config)
    return _DEFAULTS | {name: value for name, value in config.by_key().items() if name in inert} | dict(saved)


def _added_teachers(config: Config, saved: Mapping[str, Any]) -> set[str]:
    """The keys that only add teachers to a run with routes, as rows of another data source need."""
    settings = config.distillation
    routes, others = settings.key_of("routes"), settings.key_of("weights")
    if not (saved[routes] and saved[routes].items() <= settings.routes.items()):
        return set()
    return {routes} if saved[others] else {routes, others}


def check_resumable(config: Config, saved: Mapping[str, Any]) -> None:
    saved = with_later_keys(saved, config)
    # With a KL term, `load` is read again for the reference model.
    changeable = CHANGEABLE - ({config.model.key_of("weights")} if config.builds_reference else set())
    changeable |= set() if config.loss.needs_critic else set(keys_of("critic"))
    changeable |= _added_teachers(config, saved)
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
