"""Which devices hold the actor and the engines. The driver and the planner both read this."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrainLayout:
    ranks: int
    tp: int
    pp: int
    cp: int
    ep: int
    sequence_parallel: bool
    stage_layers: tuple[int, ...] | None

    @property
    def dp(self) -> int:
        return self.ranks // (self.tp * self.pp * self.cp)


@dataclass(frozen=True)
class EngineLayout:
    ranks: int
    tp: int
    ep: int
    served: bool
    """External servers hold the engines, and one worker without a device talks to all of them."""

    @property
    def ranks_per_replica(self) -> int:
        return 1 if self.served else self.tp

    @property
    def replicas(self) -> int:
        return self.ranks // self.ranks_per_replica


@dataclass(frozen=True)
class Placement:
    actor: TrainLayout | None
    """None in an evaluation."""
    rollout: EngineLayout | None
    """None in SFT."""
    colocated: bool
    """The actor and the engines share each device."""
    staleness: int
    """The most iterations by which a sample's weights may lag behind the actor's."""
    partial_rollout: bool

    @property
    def engine_ranks(self) -> int:
        """This job's devices that hold an engine."""
        return self.rollout.ranks if self.rollout and not self.rollout.served else 0

    @property
    def rollout_only_ranks(self) -> int:
        """The devices that hold an engine, in addition to the actor's devices."""
        return self.engine_ranks if self.actor and not self.colocated else 0
