"""All settings together, and what follows from several of them."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from mm_rl.config.placement import EngineLayout, Placement, TrainLayout
from mm_rl.config.settings.agent import AgentSettings
from mm_rl.config.settings.critic import CriticSettings
from mm_rl.config.settings.data import DataSettings
from mm_rl.config.settings.declaration import Settings
from mm_rl.config.settings.distillation import DistillationSettings
from mm_rl.config.settings.layout import DisaggregationSettings, LayoutSettings
from mm_rl.config.settings.learning import BatchSettings, FilterSettings, LossSettings, OptimizerSettings
from mm_rl.config.settings.model import LoraSettings, ModelSettings
from mm_rl.config.settings.reward import RewardSettings
from mm_rl.config.settings.rollout import EngineSettings, SamplingSettings, ServerSettings
from mm_rl.config.settings.run import Planned, RunSettings
from mm_rl.config.settings.validation import ValidationSettings
from mm_rl.platform.detect import platform_name
from mm_rl.platform.memory import CHUNK_LOGITS, SLEEP_LEVELS

Purpose = Literal["update", "logprob", "reference"]
"""What one of the actor's passes computes."""
Changes = dict[tuple[str, str], object]
"""New values by group of settings and field."""


class Config(BaseModel):
    """A checked recipe, as `load_config` returns it. Pass it to `train`; its attributes are internal."""

    model_config = ConfigDict(frozen=True)

    model: ModelSettings
    lora: LoraSettings
    data: DataSettings
    layout: LayoutSettings
    disaggregation: DisaggregationSettings
    batch: BatchSettings
    filter: FilterSettings
    reward: RewardSettings
    loss: LossSettings
    optimizer: OptimizerSettings
    engine: EngineSettings
    sampling: SamplingSettings
    validation: ValidationSettings
    agent: AgentSettings
    servers: ServerSettings
    run: RunSettings
    critic: CriticSettings
    distillation: DistillationSettings
    given: dict[str, Any]
    """The dotted keys that the recipe and its overrides set."""
    planned: Planned = Planned()
    user_sources: dict[str, str] = {}
    """The text of the files of a user's estimator and loss, once they are checked."""
    earlier_exports: dict[str, str] = {}
    """For a stage: the absolute path of each earlier stage's export, and a model with the same config and tokenizer."""
    stages: dict[str, "Config"] = {}
    """The runs that the recipe chains, in order."""

    def changed(self, changes: Changes) -> "Config":
        """A copy with other values, which are not checked again."""
        groups: dict[str, dict[str, object]] = {}
        for (group, field), value in changes.items():
            groups.setdefault(group, {})[field] = value
        return self.model_copy(update={name: getattr(self, name).model_copy(update=groups[name]) for name in groups})

    def with_defaults(self, keys: Iterable[str]) -> "Config":
        """A copy in which these recipe keys have their defaults."""
        fields = map(FIELD_OF.__getitem__, keys)
        return self.changed({(group, field): GROUPS[group].model_fields[field].default for group, field in fields})

    def by_key(self) -> Mapping[str, Any]:
        """Every setting under its dotted recipe key, as plain JSON values."""
        dumps = (getattr(self, name).model_dump(mode="json", by_alias=True) for name in GROUPS)
        return {name: value for dump in dumps for name, value in dump.items()}

    @property
    def groups_per_iteration(self) -> int:
        return (self.filter.enabled and self.filter.groups) or self.batch.prompts_per_round

    @property
    def groups_per_step(self) -> int:
        return self.batch.prompts_per_step or self.groups_per_iteration

    @property
    def steps_per_iteration(self) -> int:
        return -(-self.groups_per_iteration // self.groups_per_step) * self.batch.epochs

    @property
    def samples_per_group(self) -> int:
        return self.batch.samples_per_prompt if self.placement.actor and self.placement.rollout else 1

    @property
    def placement(self) -> Placement:
        keys, mode, served = self.layout, self.disaggregation, bool(self.servers.addresses)
        actor = TrainLayout(keys.ranks, keys.tp, keys.pp, keys.cp, keys.ep, keys.sequence_parallel, keys.stage_layers)
        ranks = 1 if served else keys.ranks if mode.colocated else keys.engine_ranks
        rollout = EngineLayout(ranks, keys.engine_tp, keys.engine_ep, served)
        trains, generates = self.run.stage != "eval", self.run.stage != "sft"
        return Placement(
            actor if trains else None,
            rollout if generates else None,
            colocated=trains and generates and mode.colocated and not served,
            staleness=0 if mode.colocated and not mode.partial_rollout else mode.max_staleness,
            partial_rollout=mode.partial_rollout,
        )

    @property
    def builds_reference(self) -> bool:
        """Whether a separate reference model is needed. With LoRA, it is the actor without its adapters."""
        return self.loss.needs_reference and not self.lora.rank

    @property
    def has_frozen_pass(self) -> bool:
        """Whether a reference or a teacher scores the samples. They have one token budget."""
        return self.loss.needs_reference or bool(self.distillation.teachers)

    @property
    def longest_sample(self) -> int:
        return self.data.max_prompt_tokens + self.sampling.max_tokens

    @property
    def engine_dtype(self) -> str:
        return self.engine.dtype or ("bfloat16" if self.model.bf16 or platform_name() == "ascend" else "float32")

    @property
    def chunk_logits(self) -> int:
        """The platform's logits chunk, for the trainer and the planner alike."""
        return CHUNK_LOGITS[platform_name()]

    @property
    def platform(self) -> str:
        return platform_name()

    def sleep_level_on(self, platform: str) -> int:
        return self.engine.sleep_level or SLEEP_LEVELS[platform]

    @property
    def engine_eager(self) -> bool:
        return platform_name() != "cuda" if self.engine.eager is None else self.engine.eager

    @property
    def filter_verifier(self) -> str:
        return self.filter.verifier or self.reward.verifiers[0]

    def mismatch_limit(self, has_experts: bool = False) -> float:
        """The limit of the train-rollout mismatch. Its default grows, as rounding errors do, at low temperature.

        With experts, rounding also flips a route now and then.
        """
        exact = not self.model.bf16 and self.engine_dtype == "float32"
        default = (1e-3 if exact else 0.1) * (3 if has_experts else 1)
        return self.loss.mismatch_limit or default / min(1.0, self.sampling.temperature)

    def token_budget(self, purpose: Purpose) -> int:
        """Tokens that one micro-batch may hold."""
        if self.batch.token_budgets:
            return int(getattr(self.batch, f"{purpose}_tokens"))
        return self.batch.longest_samples_per_pass * self.longest_sample


GROUPS: dict[str, type[Settings]] = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Settings)
}
FIELD_OF = {group.key_of(field): (name, field) for name, group in GROUPS.items() for field in group.model_fields}
SETTING_KEYS = tuple(FIELD_OF)


def keys_of(group: str, fields: str = "", but: str = "") -> list[str]:
    """The recipe keys of a group's fields, or of all its fields. Both lists of fields are separated by spaces."""
    settings = GROUPS[group]
    return [settings.key_of(field) for field in fields.split() or settings.model_fields if field not in but.split()]


PYTHON_KEYS = [key for key in keys_of("agent") if ".python_" in key]
