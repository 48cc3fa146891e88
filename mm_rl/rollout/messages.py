"""The small records that pass between the driver and a replica."""

from dataclasses import dataclass, field
from typing import Any, Literal

from mm_rl.config.settings.layout import LayoutSettings
from mm_rl.data.group import GroupShape
from mm_rl.data.row import Row
from mm_rl.data.skips import Skip
from mm_rl.rewards.grade import Attempt
from mm_rl.tools.calls import ToolCall
from mm_rl.tools.result import ToolResult

EpisodeOutcome = Literal["answered", "turn_limit", "turn_too_long", "context_limit", "tool_timeout", "episode_timeout"]


@dataclass(frozen=True)
class Draw:
    number: int
    row: int
    samples: int
    seed: int | None
    """None for a greedy response."""
    held_out: bool = False
    admitted_at: int = 0
    """The iterations that the engine's weights then had behind them."""
    given_row: Row | None = field(default=None, compare=False)
    """In place of a row of the data."""

    def replica(self, layout: LayoutSettings) -> int:
        return self.number % layout.replicas


@dataclass(frozen=True)
class Transcript:
    """An episode, for reading."""

    outcome: EpisodeOutcome
    turns: list[str | ToolResult]
    """The model's texts, and between them the tools' results."""


@dataclass(frozen=True)
class Sampled:
    draw: Draw
    shape: GroupShape
    attempts: list[Attempt]
    truncated: list[bool]
    group: Any
    """A reference to the `Group`, which stays with the workers."""
    weight_version: int = 0
    transcripts: list[Transcript] = field(default_factory=list)
    """With tools, one for each sample."""


@dataclass(frozen=True)
class ToolRequest:
    draw: Draw
    sample: int
    calls: list[ToolCall]
    age: float
    """Seconds since the episode began."""


@dataclass(frozen=True)
class ToolReply:
    draw: Draw
    sample: int
    results: list[ToolResult] | None
    """None where the episode's time ran out."""


@dataclass(frozen=True)
class Orders:
    """What a replica is to do before its next steps."""

    admit: list[Draw] = field(default_factory=list)
    abort: list[Draw] = field(default_factory=list)
    replies: list[ToolReply] = field(default_factory=list)
    needs: frozenset[str] = frozenset()
    """The optional fields of `Attempt` that the verifiers read."""

    def by_rank(self, layout: LayoutSettings) -> list["Orders"]:
        """Each engine rank's share. The ranks of one replica get the same."""
        shares = [Orders(needs=self.needs) for _ in range(layout.replicas)]
        for draw in self.admit:
            shares[draw.replica(layout)].admit.append(draw)
        for draw in self.abort:
            shares[draw.replica(layout)].abort.append(draw)
        for reply in self.replies:
            shares[reply.draw.replica(layout)].replies.append(reply)
        return [share for share in shares for _ in range(layout.engine_tp)]


@dataclass(frozen=True)
class Tick:
    """What came of a few engine steps."""

    finished: list[tuple[Draw, Sampled | Skip]] = field(default_factory=list)
    requests: list[ToolRequest] = field(default_factory=list)
    idle: bool = True
    """The engine has nothing left to do."""
