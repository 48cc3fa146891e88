"""The interface of an environment, and what its steps give."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

from mm_rl.data.row import IMAGE_MARKER, VIDEO_MARKER, PixelLimits, Row
from mm_rl.errors import RowError
from mm_rl.tools.calls import ToolResult

VALIDATION_SEEDS = 2**30
"""Training's seeds are below this. A validation row's seed is this plus its index."""
_ZERO_WIDTH_SPACE = "\u200b"


@dataclass(frozen=True)
class Observation:
    """What a user's environment shows. The model reads it as a user message."""

    parts: tuple[str | bytes, ...] = ()
    """Texts and PNG files, in order."""
    seconds: float = field(default=0.0, compare=False)

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def images(self) -> tuple[bytes, ...]:
        return tuple(part for part in self.parts if isinstance(part, bytes))

    def added_to(self, row: Row, special_tokens: Iterable[str] = ()) -> Row:
        """The row with this first observation at the end of its last user message."""
        if not self.parts:
            return row
        if row.prompt_ids is not None:
            raise RowError(f"{row.origin} holds token ids, to which no observation can be added. Give it as text.")
        # A prompt's text is parsed for markers and special tokens, so those in an observation are broken up.
        parsed = re.compile(
            "|".join(map(re.escape, [IMAGE_MARKER, *[VIDEO_MARKER] * bool(row.videos), *special_tokens]))
        )
        shown = "".join(
            parsed.sub(lambda found: found[0][0] + _ZERO_WIDTH_SPACE + found[0][1:], part)
            if isinstance(part, str)
            else IMAGE_MARKER
            for part in self.parts
        )
        messages = [dict(message) for message in row.messages]
        last = max(number for number, message in enumerate(messages) if message["role"] == "user")
        place = sum(message["content"].count(IMAGE_MARKER) for message in messages[: last + 1])
        messages[last]["content"] += f"\n{shown}"
        images, limits = list(row.images), list(row.image_limits)
        images[place:place] = self.images
        limits[place:place] = [PixelLimits()] * len(self.images) if limits else []
        return replace(row, messages=messages, images=tuple(images), image_limits=tuple(limits))


@dataclass(frozen=True)
class Failure:
    kind: Literal["error", "timeout"]
    detail: str


@dataclass(frozen=True)
class Step:
    observation: Observation | list[ToolResult]
    """The model reads each of the tools' results as one tool message."""
    reward: float = 0.0
    done: bool = False
    info: dict[str, float] = field(default_factory=dict)
    failure: Failure | None = None
    """Set where the environment raised, hung or crashed. The episode then has no reward."""


class Environment(Protocol):
    """Answers the turns of one episode. It runs beside the driver, so all ranks of a replica get the same steps."""

    async def reset(self, row: Row, seed: int) -> Observation | Failure:
        """The first observation, which is added to the row's prompt. A group's episodes get the same seed."""

    async def step(self, action: str) -> Step:
        """`action` is the text of the model's turn, with its special tokens."""

    async def close(self) -> None: ...
