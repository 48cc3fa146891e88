"""The small records that pass between the driver and a replica."""

from dataclasses import dataclass, field
from typing import Any, Literal

from mm_rl.config.placement import EngineLayout
from mm_rl.data.group import GroupShape
from mm_rl.data.row import Row
from mm_rl.data.skips import Skip
from mm_rl.rewards.verifier import RewardInput
from mm_rl.tools.calls import ToolCall
from mm_rl.tools.result import ToolResult

EpisodeOutcome = Literal["answered", "turn_limit", "turn_too_long", "context_limit", "tool_timeout", "episode_timeout"]


@dataclass(frozen=True)
class GroupRequest:
    number: int
    row: int
    samples: int
    seed: int | None
    """None for a greedy response."""
    validation: bool = False
    weight_version: int = 0
    """The engines' when the group was submitted, with partial rollout."""
    given_row: Row | None = field(default=None, compare=False)
    """In place of a row of the data."""

    def replica(self, layout: EngineLayout) -> int:
        return self.number % layout.replicas


@dataclass(frozen=True)
class Transcript:
    """An episode, for reading."""

    outcome: EpisodeOutcome
    turns: list[str | ToolResult]
    """The model's texts, and between them the tools' results."""


@dataclass(frozen=True)
class Sampled:
    draw: GroupRequest
    shape: GroupShape
    attempts: list[RewardInput]
    truncated: list[bool]
    group: Any
    """A reference to the `Group`, which stays with the workers."""
    weight_version: int = 0
    transcripts: list[Transcript] = field(default_factory=list)
    """With tools, one for each sample."""


@dataclass(frozen=True)
class ToolRequest:
    draw: GroupRequest
    sample: int
    calls: list[ToolCall]
    age: float
    """Seconds since the episode began."""


@dataclass(frozen=True)
class ToolReply:
    draw: GroupRequest
    sample: int
    results: list[ToolResult] | None
    """None where the episode's time ran out."""


@dataclass(frozen=True)
class StepInput:
    """What a replica is to do before its next steps."""

    submit: list[GroupRequest] = field(default_factory=list)
    abort: list[GroupRequest] = field(default_factory=list)
    replies: list[ToolReply] = field(default_factory=list)
    needs: frozenset[str] = frozenset()
    """The optional fields of `RewardInput` that the verifiers read."""

    def by_rank(self, layout: EngineLayout) -> list["StepInput"]:
        """Each engine rank's share. The ranks of one replica get the same."""
        shares = [StepInput(needs=self.needs) for _ in range(layout.replicas)]
        for draw in self.submit:
            shares[draw.replica(layout)].submit.append(draw)
        for draw in self.abort:
            shares[draw.replica(layout)].abort.append(draw)
        for reply in self.replies:
            shares[reply.draw.replica(layout)].replies.append(reply)
        return [share for share in shares for _ in range(layout.ranks_per_replica)]


@dataclass(frozen=True)
class StepOutput:
    """What came of a few engine steps."""

    finished: list[tuple[GroupRequest, Sampled | Skip]] = field(default_factory=list)
    requests: list[ToolRequest] = field(default_factory=list)
    idle: bool = True
    """The engine has nothing left to do."""
