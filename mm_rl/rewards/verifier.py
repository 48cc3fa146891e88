"""What a verifier is."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from mm_rl.rewards.grade import RewardInput


@dataclass(frozen=True)
class VerifierResult:
    score: float | None
    """None where a user's function abstains."""
    correct: bool
    extras: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, correct: bool, wrong_score: float = 0.0) -> "VerifierResult":
        return cls(1.0 if correct else wrong_score, correct)


@dataclass(frozen=True)
class Failure:
    kind: Literal["timeout", "error"]
    detail: str
    retry: Literal["apart", "always_apart"] | None = None
    """Set where a call on a group failed as a whole, and calls on its single responses may succeed."""

    @classmethod
    def late(cls, seconds: float) -> "Failure":
        return cls("timeout", f"no score within {seconds:g} s", "apart")


Result = VerifierResult | Failure


@dataclass(frozen=True)
class Traits:
    """What the pool must know of a verifier that a grading process has loaded."""

    wrong_score: float
    concurrent: bool = False
    """It waits rather than computes, so many calls may run at once."""
    grouped: bool = False
    """One call takes a whole group."""
    divisible: bool = False
    """It takes a group, but may have been written for a list of one."""
    needs: list[str] = field(default_factory=list)
    """The optional fields of `RewardInput` that it reads."""
    keywords: list[str] = field(default_factory=list)
    """The keys of `reward_kwargs` that it takes."""


@dataclass(frozen=True)
class Verifier:
    judge: Callable[[RewardInput], VerifierResult]
    wrong_score: float = 0.0
    """The score after a time-out or an error, so that breaking the grader never pays."""
    symbolic: bool = False
    """Whether it may need sympy, which is then loaded before any deadline runs."""
