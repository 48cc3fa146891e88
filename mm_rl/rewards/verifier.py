"""What a verifier is given and what it returns, and the reward that a response gets."""

import math
import reprlib
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, Literal

from mm_rl.data.row import ImageSource

_ANSWER_KEYS = ("answer", "answers", "ground_truth", "target", "text", "value", "label")


@dataclass
class RewardInput:
    response: str
    """The response without special tokens."""
    answer: Any
    raw_response: str = ""
    """The response with its special tokens."""
    data_source: str = ""
    extra_info: dict[str, Any] = field(default_factory=dict)
    image_sizes: tuple[tuple[int, int], ...] = ()
    """(width, height) of each image in the file."""
    resized_image_sizes: tuple[tuple[int, int], ...] = ()
    """(width, height) of each image as the model saw it."""
    prompt: str = ""
    """The text of the row's last user message."""
    num_turns: int = 1
    response_length: int = 0
    """The response's length in tokens."""
    step: int = 0
    """The iterations that the run has finished."""
    max_steps: int = 1
    is_chat: bool = False
    """The row held chat messages, not a bare text."""
    starts_in_thinking: bool = False
    """The chat template opened `<think>`."""
    cut_off_in_thinking: bool = False
    """The chat template opened `<think>`, and the response reached its length limit before `</think>`."""
    environment: "Result | None" = None
    """With a user's environment, the sum of its rewards, or how it failed."""
    # The optional fields. They can be large, so they travel only to a verifier that reads them.
    token_ids: list[int] = field(default_factory=list)
    images: tuple[ImageSource, ...] = ()
    messages: list[dict[str, str]] = field(default_factory=list)
    columns: dict[str, Any] = field(default_factory=dict)

    @property
    def whole_turn(self) -> str:
        """The response behind the `<think>` that the chat template wrote for it, if any."""
        return "<think>" * self.starts_in_thinking + self.response

    @property
    def chat(self) -> list[dict[str, str]]:
        return self.messages or [{"role": "user", "content": self.prompt}]

    def keeping(self, needs: Container[str]) -> "RewardInput":
        """A copy without the optional fields that are not among `needs`."""
        if not (self.token_ids or self.images or self.messages or self.columns):
            return self
        unread = [name for name in ("token_ids", "images", "messages", "columns") if name not in needs]
        emptied = {name: type(value)() for name in unread if (value := getattr(self, name))}
        return replace(self, **emptied) if emptied else self


@dataclass(frozen=True)
class Reward:
    score: float
    """The weighted sum over the verifiers, before any length penalty."""
    correct: bool
    """Whether the first verifier that did not abstain finds the response correct."""
    scores: dict[str, float | None]
    """Each verifier's raw score, by its name in the recipe; None where it abstained."""
    extras: dict[str, float] = field(default_factory=dict)
    """Further numbers that a user's function returned, for the metrics."""
    failure: Literal["timeout", "error"] | None = None
    """Set where a verifier gave no score, which counts as its wrong answer, or where the episode failed."""
    failure_detail: str = ""
    pred: str | None = None
    """The answer that the verifier which decides `correct` has read, if it says."""

    @property
    def is_scored(self) -> bool:
        return list(self.scores.values()).count(None) < len(self.scores)


def parts_of(group: Sequence[Reward]) -> dict[str, list[float]]:
    """Each named number of a group's rewards, with NaN where a response lacks it.

    A failed reward has the group's lowest value instead, so that breaking a verifier never pays.
    """
    named = [{"score": own.score, "correct": float(own.correct)} | own.extras | own.scores for own in group]
    parts = {}
    for name in dict.fromkeys(name for own in named for name in own):
        values = [own.get(name) for own in named]
        lowest = min((value for value in values if value is not None), default=math.nan)
        absent = (lowest if own.failure else math.nan for own in group)
        parts[name] = [other if value is None else value for value, other in zip(values, absent, strict=True)]
    return parts


@dataclass(frozen=True)
class VerifierResult:
    score: float | None
    """None where a user's function abstains."""
    correct: bool
    extras: dict[str, float] = field(default_factory=dict)
    pred: str | None = None
    """The answer as the verifier read it, for maj@k; empty if it found none."""

    @classmethod
    def of(cls, correct: bool, wrong_score: float = 0.0, pred: str | None = None) -> "VerifierResult":
        return cls(1.0 if correct else wrong_score, correct, pred=pred)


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
    """What the pool must know of a verifier that a reward process has loaded."""

    wrong_score: float
    concurrent: bool = False
    """The verifier waits rather than computes, so many calls may run at once."""
    grouped: bool = False
    """One call takes a whole group."""
    divisible: bool = False
    """The verifier takes a group, but may have been written for a list of one."""
    needs: list[str] = field(default_factory=list)
    """The optional fields of `RewardInput` that the verifier reads."""
    keywords: list[str] = field(default_factory=list)
    """The keys of `reward_kwargs` that the verifier takes."""


@dataclass(frozen=True)
class Verifier:
    judge: Callable[[RewardInput], VerifierResult]
    wrong_score: float = 0.0
    """The score after a time-out or an error, so that breaking the verifier never pays."""
    symbolic: bool = False
    """Whether the verifier may need sympy, which is then loaded before any deadline runs."""


def references(answer: Any, *, allow_empty: bool = False) -> list[str]:
    """The accepted answers: a list holds alternatives, and an object holds them under a known key."""
    if hasattr(answer, "tolist"):
        answer = answer.tolist()
    if isinstance(answer, Mapping):
        for key in _ANSWER_KEYS:
            if answer.get(key) is not None:
                return references(answer[key], allow_empty=allow_empty)
        raise ValueError(f"the row's answer {reprlib.repr(answer)} needs one of the keys {', '.join(_ANSWER_KEYS)}")
    if isinstance(answer, list | tuple) and answer:
        return [text for item in answer for text in references(item, allow_empty=allow_empty)]
    if isinstance(answer, float) and math.isfinite(answer):
        return [format(Decimal(repr(answer)), "f").removesuffix(".0")]
    if isinstance(answer, str | int | Decimal) and (allow_empty or str(answer).strip()):
        return [str(answer)]
    raise ValueError(f"the row's answer is {reprlib.repr(answer)}; this verifier needs text or a number")
