"""The settings that each kind of worker gets, with everything that follows from other keys worked out."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, get_args

from mm_rl.config.placement import EngineLayout, TrainLayout
from mm_rl.config.schema import Config, Purpose
from mm_rl.config.settings.agent import AgentSettings
from mm_rl.config.settings.critic import CriticSettings
from mm_rl.config.settings.data import DataSettings
from mm_rl.config.settings.distillation import DistillationSettings
from mm_rl.config.settings.learning import BatchSettings, LossSettings, OptimizerSettings
from mm_rl.config.settings.model import LoraSettings, ModelSettings
from mm_rl.config.settings.rollout import EngineSettings, SamplingSettings, ServerSettings
from mm_rl.platform.memory_tracker import ACTOR_STATE, Resident


@dataclass(frozen=True)
class ActorConfig:
    model: ModelSettings
    lora: LoraSettings
    data: DataSettings
    layout: TrainLayout
    batch: BatchSettings
    loss: LossSettings
    optimizer: OptimizerSettings
    sampling: SamplingSettings
    user_sources: dict[str, str]
    critic: CriticSettings
    distillation: DistillationSettings
    supervised: bool
    builds_reference: bool
    seed: int
    deterministic: bool
    iterations: int
    groups_per_step: int
    steps_per_iteration: int
    token_budgets: dict[Purpose, int]
    chunk_logits: int
    staleness: int
    mismatch_limit: float
    offloaded: tuple[Resident, ...]
    """What leaves the device while a colocated engine generates."""
    sync_bucket_bytes: float
    timeout: float

    @classmethod
    def of(cls, config: Config, has_experts: bool = False) -> Self:
        assert config.placement.actor is not None
        engine, run = config.engine, config.run
        switches = engine.offload_optimizer, engine.offload_gradients, engine.offload_parameters
        return cls(
            *(config.model, config.lora, config.data, config.placement.actor, config.batch, config.loss),
            *(config.optimizer, config.sampling),
            user_sources=config.user_sources,
            critic=config.critic,
            distillation=config.distillation,
            supervised=run.stage == "sft",
            builds_reference=config.builds_reference,
            seed=run.seed,
            deterministic=run.deterministic,
            iterations=run.iterations,
            groups_per_step=config.groups_per_step,
            steps_per_iteration=config.steps_per_iteration,
            token_budgets={purpose: config.token_budget(purpose) for purpose in get_args(Purpose)},
            chunk_logits=config.chunk_logits,
            staleness=config.placement.staleness,
            mismatch_limit=config.mismatch_limit(has_experts),
            offloaded=tuple(part for part, switch in zip(ACTOR_STATE, switches, strict=True) if switch),
            sync_bucket_bytes=engine.sync_bucket_mib * 2**20,
            timeout=run.worker_timeout,
        )

    def for_critic(self) -> Self:
        """These settings with the critic's optimizer and epochs."""
        batch = self.batch.model_copy(update={"epochs": self.critic.epochs or self.batch.epochs})
        steps = self.steps_per_iteration // self.batch.epochs * batch.epochs
        return replace(self, batch=batch, optimizer=self.critic.optimizer(self.optimizer), steps_per_iteration=steps)


@dataclass(frozen=True)
class RolloutConfig:
    model: ModelSettings
    data: DataSettings
    layout: EngineLayout
    engine: EngineSettings
    sampling: SamplingSettings
    agent: AgentSettings
    servers: ServerSettings
    dtype: str
    eager: bool
    colocated: bool
    partial_rollout: bool
    deterministic: bool
    samples_per_prompt: int
    longest_sample: int
    mismatch_limit: float
    run_folder: Path

    @classmethod
    def of(cls, config: Config, has_experts: bool = False) -> Self:
        placement = config.placement
        assert placement.rollout is not None
        return cls(
            *(config.model, config.data, placement.rollout, config.engine, config.sampling, config.agent),
            servers=config.servers,
            dtype=config.engine_dtype,
            eager=config.engine_eager,
            colocated=placement.colocated,
            partial_rollout=placement.partial_rollout,
            deterministic=config.run.deterministic,
            samples_per_prompt=config.batch.samples_per_prompt,
            longest_sample=config.longest_sample,
            mismatch_limit=config.mismatch_limit(has_experts),
            run_folder=Path(config.run.folder).expanduser(),
        )
