"""The small records that pass between the driver and a replica."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mm_rl.config.placement import EngineLayout
from mm_rl.config.settings.rollout import SamplingSettings
from mm_rl.data.group import GroupShape, SampledVideo
from mm_rl.data.row import Row
from mm_rl.data.sampler import derive_seed
from mm_rl.data.skips import Skip
from mm_rl.envs.environment import VALIDATION_SEEDS, Observation, Step
from mm_rl.rewards.verifier import RewardInput
from mm_rl.tools.calls import ToolResult

ToolOutcome = Literal["answered", "turn_limit", "turn_too_long", "context_limit", "tool_timeout", "episode_timeout"]
EnvironmentOutcome = Literal[
    "done", "turn_limit", "context_limit", "environment_error", "environment_timeout", "episode_timeout"
]
EpisodeOutcome = ToolOutcome | EnvironmentOutcome


@dataclass(frozen=True)
class GroupRequest:
    """Asks for a group of responses to one row. `number` counts the run's prompts."""

    number: int
    row: int
    samples: int
    seed: int | None
    """None for a greedy response."""
    validation: bool = False
    weight_version: int = 0
    """With partial rollout, the engines' weight version when the group was submitted."""
    given_row: Row | None = field(default=None, compare=False)
    """A row to use in place of the data's, for the service."""
    sampling: SamplingSettings | None = field(default=None, compare=False)
    """In place of the training's, for validation."""

    @property
    def environment_seed(self) -> int:
        """A validation row has its own, so that every validation and every run plays the same episodes."""
        if self.validation and self.given_row is None:
            return VALIDATION_SEEDS + self.row
        return derive_seed("environment", self.seed or 0) % VALIDATION_SEEDS

    def replica(self, layout: EngineLayout) -> int:
        return self.number % layout.replicas


@dataclass(frozen=True)
class Transcript:
    """An episode as text, for metrics and the report."""

    outcome: EpisodeOutcome
    turns: list[str | ToolResult | Observation]
    """The model's texts, and between them the tools' results or the environment's observations."""
    rewards: tuple[float, ...] = ()
    """The environment's reward for each of the model's turns, before its weight. Empty with tools."""
    turn_lengths: tuple[int, ...] = ()
    """The tokens that the model sampled in each turn."""


@dataclass(frozen=True)
class Sampled:
    """A finished group, as the driver sees it."""

    request: GroupRequest
    shape: GroupShape
    reward_inputs: list[RewardInput]
    truncated: list[bool]
    group: Any
    """A reference to the `Group`, which stays with the workers."""
    weight_version: int = 0
    transcripts: list[Transcript] = field(default_factory=list)
    """With tools or an environment, one for each sample."""
    observation: Observation = field(default_factory=Observation)
    """The environment's first, which is part of the prompt."""
    warnings: list[tuple[str, str]] = field(default_factory=list)
    """Of the row, each with its origin. The driver does not read rows."""
    videos: tuple[SampledVideo, ...] = ()


@dataclass(frozen=True)
class Action:
    """A turn for which an episode awaits its environment's step."""

    request: GroupRequest
    sample: int
    text: str
    age: float
    """Seconds since the episode began."""


@dataclass(frozen=True)
class StepInput:
    """What a replica is to do before its next steps."""

    submit: list[GroupRequest] = field(default_factory=list)
    abort: list[GroupRequest] = field(default_factory=list)
    replies: dict[tuple[GroupRequest, int], Step | None] = field(default_factory=dict)
    """The environments' steps by group and sample; None where the episode's time ran out."""
    needs: frozenset[str] = frozenset()
    """The optional fields of `RewardInput` that the verifiers read."""
    observations: dict[GroupRequest, Observation] = field(default_factory=dict)
    """With an environment, the first observation of each group in `submit`."""

    def by_replica(self, layout: EngineLayout) -> dict[int, "StepInput"]:
        """The parts of the replicas that have any."""
        parts = defaultdict[int, StepInput](lambda: StepInput(needs=self.needs))
        for request in self.submit:
            parts[request.replica(layout)].submit.append(request)
        for request, observation in self.observations.items():
            parts[request.replica(layout)].observations[request] = observation
        for request in self.abort:
            parts[request.replica(layout)].abort.append(request)
        for (request, sample), step in self.replies.items():
            parts[request.replica(layout)].replies[request, sample] = step
        return dict(parts)

    def by_rank(self, layout: EngineLayout) -> list["StepInput"]:
        """Each engine rank's part. The ranks of one replica get the same."""
        parts, nothing = self.by_replica(layout), StepInput(needs=self.needs)
        return [parts.get(rank // layout.ranks_per_replica, nothing) for rank in range(layout.ranks)]

    def followed_by(self, later: "StepInput") -> "StepInput":
        """Both as one. A replica aborts first, so what `later` aborts is not submitted."""
        aborted = set(later.abort)
        submit = [request for request in self.submit if request not in aborted] + later.submit
        replies, observations = self.replies | later.replies, self.observations | later.observations
        return replace(later, submit=submit, abort=self.abort + later.abort, replies=replies, observations=observations)


@dataclass(frozen=True)
class StepOutput:
    """What came of a few engine steps."""

    finished: list[tuple[GroupRequest, Sampled | Skip]] = field(default_factory=list)
    actions: list[Action] = field(default_factory=list)
    idle: bool = True
    """The engine has nothing left to do."""
