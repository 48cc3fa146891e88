"""What a run keeps of each iteration: a line in `metrics.jsonl`, and a few groups with thumbnails in `rollouts/`."""

import base64
import contextlib
import io
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from PIL import Image
from pydantic import BaseModel, Field, PositiveInt

from mm_rl.files import remove_partials, write_atomically

METRICS_FILE, REPORT_FILE, FOLDER = "metrics.jsonl", "report.html", "rollouts"
VALIDATION_FOLDER = "validation"
FORMAT_VERSION = 1
THUMBNAIL_SIDE, THUMBNAILS = 448, 8
"""The longer side of a thumbnail, and how many a group or a turn may have."""
FRAME_SIDE, VIDEO_FRAMES, VIDEOS = 224, 4, 2
"""The longer side of a frame's thumbnail, how many a video has, and how many of a group's videos have any."""


@dataclass(frozen=True)
class LoggedTurn:
    speaker: Literal["model", "tool"]
    text: str
    images: list[Image.Image]
    reward: float | None = None
    """What an environment gave for the model's turn."""


@dataclass(frozen=True)
class LoggedSample:
    response: str
    """The response's text, with its special tokens."""
    length: int
    score: float
    reward: float
    correct: bool
    failure: str | None
    outcome: str | None = None
    turns: Sequence[LoggedTurn] = ()
    """The turns of an episode."""


@dataclass(frozen=True)
class LoggedVideo:
    size: tuple[int, int]
    resized_size: tuple[int, int]
    frame_count: int
    """How many frames the model got."""
    frames: Sequence[tuple[float, Image.Image]]
    """A few of them, each with its time in seconds."""


@dataclass(frozen=True)
class LoggedGroup:
    origin: str
    data_source: str
    prompt: str
    answer: Any
    kept: bool
    images: list[Image.Image]
    """The prompt's images, at their original size."""
    resized_sizes: list[tuple[int, int]]
    """(width, height) of each image as the model saw it."""
    samples: list[LoggedSample]
    weight_version: int | None = None
    videos: Sequence[LoggedVideo] = ()


# The report puts these in links, so a run folder from elsewhere must not be able to name an address.
Thumbnail = Annotated[str, Field(pattern=r"^data:image/(png|jpeg);base64,[A-Za-z0-9+/=]+$")]


class StoredImage(BaseModel):
    size: tuple[PositiveInt, PositiveInt]
    resized_size: tuple[PositiveInt, PositiveInt]
    thumbnail: Thumbnail | None


class StoredFrame(BaseModel):
    seconds: float
    thumbnail: Thumbnail


class StoredVideo(BaseModel):
    size: tuple[PositiveInt, PositiveInt]
    resized_size: tuple[PositiveInt, PositiveInt]
    frame_count: PositiveInt
    frames: list[StoredFrame]


class StoredTurn(BaseModel):
    speaker: Literal["model", "tool"]
    text: str
    thumbnails: list[Thumbnail]
    reward: float | None = None


class StoredSample(BaseModel):
    response: str
    length: int
    score: float | None
    reward: float | None
    correct: bool
    failure: str | None
    outcome: str | None = None
    turns: list[StoredTurn] = []


class StoredGroup(BaseModel):
    origin: str
    data_source: str
    prompt: str
    answer: Any
    kept: bool | None = None
    """None for a validation row."""
    images: list[StoredImage]
    samples: list[StoredSample]
    videos: list[StoredVideo] = []


def rollout_files(run_folder: Path) -> dict[int, Path]:
    """The run's rollout files by iteration, in order."""
    return _by_iteration(run_folder / FOLDER, "json")


def validation_files(run_folder: Path) -> dict[int, Path]:
    return _by_iteration(run_folder / VALIDATION_FOLDER, "jsonl")


def validation_file(run_folder: Path, iteration: int) -> Path:
    return run_folder / VALIDATION_FOLDER / f"iter_{iteration:07d}.jsonl"


def _by_iteration(folder: Path, extension: str) -> dict[int, Path]:
    paths, name = folder.iterdir() if folder.is_dir() else (), re.compile(rf"iter_([0-9]{{7,}})\.{extension}")
    return dict(sorted((int(match[1]), path) for path in paths if (match := name.fullmatch(path.name))))


def write_rollouts(run_folder: Path, iteration: int, groups: Sequence[LoggedGroup]) -> None:
    record = {
        "format_version": FORMAT_VERSION,
        "iteration": iteration,
        "groups": [stored_group(group) for group in groups],
    }
    text = json.dumps(as_json(record), ensure_ascii=False, allow_nan=False, indent=1)
    (run_folder / FOLDER).mkdir(exist_ok=True)
    write_atomically(run_folder / FOLDER / f"iter_{iteration:07d}.json", text.encode(errors="replace"))


def read_rollouts(path: Path) -> list[StoredGroup]:
    """The groups in a rollout file. Raises ValueError where the file is damaged or of another format."""
    record = json.loads(path.read_bytes())
    if not isinstance(record, dict) or not isinstance(record.get("groups"), list):
        raise ValueError("it has no list of groups")
    if record.get("format_version") != FORMAT_VERSION:
        raise ValueError(f"its format_version is not {FORMAT_VERSION}")
    return [StoredGroup.model_validate(group) for group in record["groups"]]


def stored_group(group: LoggedGroup) -> dict[str, Any]:
    images = [
        {"size": image.size, "resized_size": resized, "thumbnail": _thumbnail(image) if index < THUMBNAILS else None}
        for index, (image, resized) in enumerate(zip(group.images, group.resized_sizes, strict=True))
    ]
    stored = vars(group) | {"images": images, "samples": list(map(_stored_sample, group.samples))}
    stored["videos"] = list(map(_stored_video, group.videos))
    left_out = ["resized_sizes", *["weight_version"] * (group.weight_version is None), *["videos"] * (not group.videos)]
    return {name: value for name, value in stored.items() if name not in left_out} | {"kept": bool(group.kept)}


def _stored_video(video: LoggedVideo) -> dict[str, Any]:
    frames = [{"seconds": seconds, "thumbnail": _thumbnail(frame, FRAME_SIDE)} for seconds, frame in video.frames]
    return vars(video) | {"frames": frames}


def _stored_sample(sample: LoggedSample) -> dict[str, Any]:
    turns = [
        {"speaker": turn.speaker, "text": turn.text, "thumbnails": list(map(_thumbnail, turn.images[:THUMBNAILS]))}
        | ({} if turn.reward is None else {"reward": turn.reward})
        for turn in sample.turns
    ]
    stored = vars(sample) | {"turns": turns, "correct": bool(sample.correct)}
    return {name: value for name, value in stored.items() if sample.outcome or name not in ("outcome", "turns")}


def _thumbnail(image: Image.Image, side: int = THUMBNAIL_SIDE) -> str:
    small = image.convert("RGB")
    small.thumbnail((side, side))
    small.info.clear()  # Colour profiles and comments can outweigh the pixels.
    # Diagrams are smaller and sharper as PNG, photographs as JPEG.
    kind = "png" if small.getcolors(256) else "jpeg"
    buffer = io.BytesIO()
    small.save(buffer, kind, quality=80)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def as_json(value: Any) -> Any:
    """The value in strict JSON's terms. An answer is whatever a data file held: a date, bytes, an array."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return as_json(value.tolist()) if hasattr(value, "tolist") else str(value)


class RunHistory:
    """Records each iteration exactly once, however often the run is killed and resumed.

    Construction forgets every iteration after `resume_after`, or all of them for None.
    """

    def __init__(self, folder: Path, resume_after: int | None) -> None:
        self._folder = folder
        self._path = folder / METRICS_FILE
        self._pending: dict[int, bytes] = {}
        self._size, self._last = 0, -1  # The length of the whole lines on disk, and the latest iteration among them.
        last = -1 if resume_after is None else resume_after
        folder.mkdir(parents=True, exist_ok=True)
        for name in (METRICS_FILE, REPORT_FILE):
            remove_partials(folder, name)
        for name in (FOLDER, VALIDATION_FOLDER):
            remove_partials(folder / name, "iter_*")
        self._rewrite({iteration: line for iteration, line, _ in _whole_lines(self._path) if iteration <= last})
        for iteration, path in (*rollout_files(folder).items(), *validation_files(folder).items()):
            if iteration > last:
                path.unlink()

    def append(self, metrics: Mapping[str, float], groups: Sequence[LoggedGroup] = ()) -> None:
        """Record an iteration. After an OSError its line waits for the next `append` or `flush`; its groups do not."""
        iteration = int(metrics["iteration"])
        values = {name: as_json(value) for name, value in metrics.items() if name != "iteration"}
        self._pending[iteration] = json.dumps({"iteration": iteration, **values}, allow_nan=False).encode() + b"\n"
        self.flush()
        if groups:
            write_rollouts(self._folder, iteration, groups)

    def flush(self) -> None:
        """Write the lines that an OSError held back."""
        if not self._pending:
            return
        if min(self._pending) > self._last:
            self._extend(b"".join(line for _, line in sorted(self._pending.items())))
            self._last = max(self._pending)
        else:
            self._rewrite({iteration: line for iteration, line, _ in _whole_lines(self._path)} | self._pending)
        self._pending.clear()

    def _rewrite(self, lines: dict[int, bytes]) -> None:
        content = b"".join(line for _, line in sorted(lines.items()))
        if not self._path.exists() or self._path.read_bytes() != content:
            write_atomically(self._path, content)
        self._size = len(content)
        self._last = max(lines, default=-1)

    def _extend(self, content: bytes) -> None:
        # Unbuffered, so that closing the file cannot write the rest of a line that was taken back.
        with self._path.open("ab", buffering=0) as file:
            start = min(self._size, file.seek(0, os.SEEK_END))
            try:
                if file.tell() > start:  # An earlier failure could not take its bytes back.
                    file.truncate(start)
                written = 0
                while written < len(content):
                    written += file.write(content[written:])
                os.fsync(file.fileno())
            except OSError:
                with contextlib.suppress(OSError):
                    file.truncate(start)
                raise
        self._size = start + len(content)


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """A dict for each iteration, in order. A value that was not finite is None; torn lines are left out."""
    records = {iteration: record for iteration, _, record in _whole_lines(folder / METRICS_FILE)}
    return [records[iteration] for iteration in sorted(records)]


def _whole_lines(path: Path) -> Iterator[tuple[int, bytes, dict[str, Any]]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                record = json.loads(line)
                iteration = record["iteration"] = int(record["iteration"])
            except (ValueError, TypeError, KeyError, OverflowError):
                continue
            yield iteration, line.rstrip() + b"\n", record
