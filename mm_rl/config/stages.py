"""The settings of an SFT stage, and a recipe's `stages`, which chain several runs."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mm_rl.config.limits import MOST_STAGES
from mm_rl.config.schema import Config, keys_of
from mm_rl.errors import InputError

STAGES = "stages"
_RL_GROUPS = (
    "disaggregation",
    "filter",
    "reward",
    "loss",
    "engine",
    "validation",
    "agent",
    "servers",
    "critic",
    "distillation",
)
RL_KEYS = (
    *(key for group in _RL_GROUPS for key in keys_of(group)),
    *keys_of("sampling", but="max_tokens"),
    *keys_of("batch", "samples_per_prompt prompts_per_step epochs shuffle"),
)


def as_supervised(config: Config) -> Config:
    """The config with the RL settings at their defaults, since a chain's SFT stage inherits them."""
    # The reward settings do not act in SFT, but `mm-rl eval` reads them from its run.
    plain = config.with_defaults(set(RL_KEYS) - set(keys_of("reward", but="overlong_enabled")))
    return plain.model_copy(update={"data": config.data.for_supervised_training()})


def sort_overrides(overrides: Iterable[str], stages: Any, origin: str) -> tuple[list[str], dict[str, list[str]]]:
    """Split the overrides into those for all stages and each stage's own."""
    if not isinstance(stages, Mapping) or not all(isinstance(own, Mapping | None) for own in stages.values()):
        raise InputError(f"{STAGES} in {origin} must give each stage a name, and below it the sections that differ.")
    if len(stages) > MOST_STAGES:
        raise InputError(f"{origin} has more than the limit of {MOST_STAGES} stages. Split it.")
    for name in stages:
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w-]*", name)):
            raise InputError(f"The stage {name!r} in {origin} names a folder. Use letters, digits, _ and - for it.")
    common: list[str] = []
    own: dict[str, list[str]] = {name: [] for name in stages}
    for override in overrides:
        section, _, rest = override.lstrip("+").partition(".")
        name, _, rest = rest.partition(".")
        if section != STAGES:
            common.append(override)
        elif name in own:
            own[name].append(rest)
        else:
            raise InputError(f"The override {override!r} names no stage of {origin}, which has {list(own) or 'none'}.")
    return common, own


def chain(whole: Config, names: Sequence[str], build: Callable[[str, Mapping[str, Any]], Config]) -> dict[str, Config]:
    """Each stage's config. A stage has its own folder, and starts from the last training stage's export."""
    if names and whole.lora.adapter:
        raise InputError(f"{whole.lora.key_of('adapter')} would be added in every stage. Set it in one stage alone.")
    stages, start, exports = {}, dict[str, Any](), dict[str, str]()
    for name in names:
        folder = Path(whole.run.folder) / name
        stage = build(name, start | {whole.run.key_of("folder"): str(folder)})
        stages[name] = stage.model_copy(update={"earlier_exports": dict(exports)})
        if stage.run.stage != "eval":
            # The tokenizer stays the first stage's, so that all stages can be checked before any has run.
            tokenizer = stage.model.tokenizer or stage.model.weights
            exports[str(Path(stage.run.folder, "hf").expanduser().resolve())] = str(tokenizer)
            start = {
                whole.model.key_of("weights"): str(Path(stage.run.folder) / "hf"),
                whole.model.key_of("tokenizer"): tokenizer,
            }
    return stages
