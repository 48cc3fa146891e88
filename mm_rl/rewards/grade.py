"""What a verifier is given, and what grading returns."""

from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mm_rl.data.row import ImageSource


@dataclass(frozen=True)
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
    """In tokens."""
    step: int = 0
    """The iterations that the run has finished."""
    max_steps: int = 1
    is_chat: bool = False
    """The row held chat messages, not a bare text."""
    cut_off_in_thinking: bool = False
    """The chat template opened `<think>`, and the response reached its length limit before `</think>`."""
    # The optional fields. They can be large, so they travel only to a verifier that reads them.
    token_ids: list[int] = field(default_factory=list)
    images: tuple[ImageSource, ...] = ()
    messages: list[dict[str, str]] = field(default_factory=list)
    columns: dict[str, Any] = field(default_factory=dict)

    @property
    def chat(self) -> list[dict[str, str]]:
        return self.messages or [{"role": "user", "content": self.prompt}]

    def keeping(self, needs: Container[str]) -> "RewardInput":
        """Without the optional fields that are not among `needs`."""
        unread = [name for name in ("token_ids", "images", "messages", "columns") if name not in needs]
        emptied = {name: type(value)() for name in unread if (value := getattr(self, name))}
        return replace(self, **emptied) if emptied else self


@dataclass(frozen=True)
class Reward:
    score: float
    """The weighted sum over the verifiers, before any length penalty."""
    correct: bool
    """The verdict of the first verifier that did not abstain."""
    scores: dict[str, float | None]
    """Each verifier's raw score, by its name in the recipe; None where it abstained."""
    extras: dict[str, float] = field(default_factory=dict)
    """Further numbers that a user's function returned, for the metrics."""
    failure: Literal["timeout", "error"] | None = None
    """Set where a verifier gave no score; it then counts as that verifier's wrong answer."""
    failure_detail: str = ""

    @property
    def is_scored(self) -> bool:
        return any(score is not None for score in self.scores.values())
