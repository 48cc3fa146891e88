"""A data row in the one form that training reads, and the size limits that refuse a stray file early."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

MAX_ROW_BYTES = 64 * 2**20
"""One row with its embedded images, and also one image file."""
MAX_NESTING = 32
MAX_IMAGE_PIXELS = 8192 * 8192
MAX_VIDEO_BYTES = 2 * 2**30
MAX_VIDEO_FRAMES = 1_000_000
MAX_VIDEO_SECONDS = 6 * 3600
MAX_TEMPLATE_CHARACTERS = 2**22
"""A template file, and the text that a Jinja template makes of one row."""
MAX_TEMPLATE_LOOPS = 100_000

ROW_TOO_LARGE = (
    f"the row is over the limit of {MAX_ROW_BYTES // 2**20} MiB. Shrink its images, or store them as files beside it."
)
ROW_TOO_DEEP = f"lists and objects nest deeper than the limit of {MAX_NESTING} levels. Flatten the row."

IMAGE_MARKER = "<image>"
VIDEO_MARKER = "<video>"
"""Plain text in a row without videos, which may be a question about HTML."""

ImageSource = Path | bytes
"""An image that is not decoded yet: its file, or that file's content."""


class PixelLimits(NamedTuple):
    """How one image is to be scaled, under the keys that verl and `qwen_vl_utils` read."""

    min_pixels: int | None = None
    max_pixels: int | None = None
    resized_width: int | None = None
    resized_height: int | None = None


class VideoOptions(NamedTuple):
    """Which of one video's frames to take, under the keys that verl and `qwen_vl_utils` read."""

    fps: float | None = None
    nframes: int | None = None
    min_frames: int | None = None
    max_frames: int | None = None
    video_start: float | None = None
    video_end: float | None = None
    sample_fps: float | None = None
    """The rate of a list of frames."""
    total_pixels: int | None = None


@dataclass(frozen=True)
class Video:
    """A video that is not decoded yet."""

    source: Path | bytes | tuple[ImageSource, ...]
    """Its file or the folder of its frames, that file's content, or its frames."""
    options: VideoOptions = field(default_factory=VideoOptions)
    limits: PixelLimits = field(default_factory=PixelLimits)


@dataclass(frozen=True)
class Row:
    origin: str
    """File and row, for messages."""
    messages: list[dict[str, str]]
    """`role` and `content` each. Together the contents hold one `IMAGE_MARKER` per image, in order."""
    answer: Any
    """Text, or a list or object of JSON values."""
    images: tuple[ImageSource, ...] = ()
    data_source: str = ""
    extra_info: dict[str, Any] = field(default_factory=dict)
    prompt_ids: list[int] | None = None
    """The finished prompt, where the file holds token ids; no chat template is applied to it."""
    response: str = ""
    """What SFT learns to write."""
    columns: dict[str, Any] = field(default_factory=dict)
    """Every column of the source row under its own name, as JSON values. An embedded image is `None`."""
    is_chat: bool = False
    """The source held chat messages, not a bare text."""
    image_limits: tuple[PixelLimits, ...] = ()
    """One per image, or none."""
    warnings: tuple[str, ...] = ()
    """What the source row holds but the prompt does not, and what may be misread. They do not name the row."""
    videos: tuple[Video, ...] = ()
    """The messages hold one `VIDEO_MARKER` for each, in order."""

    @property
    def question(self) -> str:
        return next((turn["content"] for turn in reversed(self.messages) if turn["role"] == "user"), "")


class Rows(Protocol):
    """Random access to rows. Reading a bad one raises `RowError`. Safe to read from several threads."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Row: ...
