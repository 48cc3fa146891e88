"""What a verifier is."""

from collections.abc import Callable
from dataclasses import dataclass, field

from mm_rl.rewards.grade import Attempt


@dataclass(frozen=True)
class Verdict:
    score: float
    correct: bool
    extras: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, correct: bool, wrong_score: float = 0.0) -> "Verdict":
        return cls(1.0 if correct else wrong_score, correct)


@dataclass(frozen=True)
class Verifier:
    judge: Callable[[Attempt], Verdict]
    wrong_score: float = 0.0
    """The score after a time-out or an error, so that breaking the grader never pays."""
    symbolic: bool = False
    """Whether it may need sympy, which is then loaded before any deadline runs."""
