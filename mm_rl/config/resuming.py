"""Which settings may differ between a checkpoint and the command that resumes it."""

from collections.abc import Mapping
from typing import Any

from mm_rl.config import schema
from mm_rl.config.schema import Config
from mm_rl.errors import InputError


def _keys(group: type[schema.Settings], *fields: str, but: tuple[str, ...] = ()) -> list[str]:
    return [group.key_of(field) for field in fields or group.model_fields if field not in but]


# The learning rate, the length of the run, the data, and the machinery that results do not depend on.
CHANGEABLE = frozenset(
    [
        *_keys(schema.OptimizerSettings, "lr", "min_lr", "decay", "warmup_share", "distributed"),
        *_keys(schema.RunSettings, but=("seed",)),
        *_keys(schema.DataSettings),
        *_keys(schema.LayoutSettings),
        *_keys(schema.EngineSettings, but=("dtype",)),
        *_keys(schema.ModelSettings, but=("bf16", "freeze_tower", "freeze_projector")),
        *_keys(schema.BatchSettings, "share_prompt", "longest_samples_per_pass", "token_budgets"),
        *_keys(schema.BatchSettings, "update_tokens", "logprob_tokens", "reference_tokens"),
        *_keys(schema.RewardSettings, "timeout", "max_failure_share", "cores"),
        *_keys(schema.FilterSettings, "streaming"),
        *_keys(schema.LossSettings, "gap_limit"),
    ]
)


def check_resumable(config: Config, saved: Mapping[str, Any]) -> None:
    # With a KL term, `load` is read again for the reference model.
    changeable = CHANGEABLE - ({config.model.key_of("weights")} if config.loss.kl_weight else set())
    changed = [
        f"  {name}: {saved[name]} then, {value} now"
        for name, value in config.by_key().items()
        if name not in changeable and saved.get(name, value) != value
    ]
    if changed:
        raise InputError(
            f"The run in {config.run.folder} was started with other settings, which cannot change on resume:\n"
            + "\n".join(changed)
            + "\nRestore them, or branch: set actor_config.load to one of its iter_* folders and save to a new folder."
        )
