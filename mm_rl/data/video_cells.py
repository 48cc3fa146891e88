"""From a video cell, in any of the forms that data sets use, to videos that are not decoded yet."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mm_rl.data.image_cells import image_sources, is_image_file, is_missing, source_from_text, with_limits
from mm_rl.data.record import CellError, Warn, holds_nothing, is_empty, plain_name, structured
from mm_rl.data.row import MAX_VIDEO_FRAMES, PixelLimits, Video, VideoOptions

# Bytes come first: beside them, `path` is only the name that the file once had.
_CONTENT_KEYS = ("bytes", "path", "video", "video_url", "url", "frames", "base64", "data")
_DESCRIPTIONS = ("type", "id", "index", "cache_control", "width", "height", "duration", "format", "mime_type")
_RATES_AND_TIMES = ("fps", "sample_fps", "video_start", "video_end")


def read_videos(cell: Any, folder: Path, warn: Warn) -> list[Video]:
    """Paths are relative to `folder`. A list of images is one video's frames, and any other list holds videos."""
    cell = structured(cell)
    if holds_nothing(cell) or is_missing(cell):
        return []
    if isinstance(cell, list):
        frames = [_is_frame(item) for item in cell if not holds_nothing(item)]
        if all(frames):
            return [Video(tuple(image_sources(cell, folder)))]
        if any(frames):
            raise CellError("a list holds both videos and frames. Put each video's frames in a list of their own.")
        return [video for item in cell for video in read_videos(item, folder, warn)]
    if isinstance(cell, bytes):
        return [Video(cell)]
    if isinstance(cell, str):
        return [Video(source_from_text(cell.strip(), folder, "video"))]
    if isinstance(cell, dict):
        entries = {plain_name(str(key)): value for key, value in cell.items() if not holds_nothing(value)}
        filled = [key for key in _CONTENT_KEYS if plain_name(key) in entries]
        if filled:
            read = filled[:2] if filled[:2] == ["bytes", "path"] else filled[:1]
            warn_of_unread(cell, read, warn)
            videos = read_videos(entries[plain_name(filled[0])], folder, warn)
            return with_options(videos, lambda key: entries.get(plain_name(key)))
    raise CellError(f"{repr(cell)[:60]} is not a video. Give a path, a list of frames, or {{video: path, fps: 2}}.")


def has_content(part: dict[str, Any]) -> bool:
    """A message's part may only mark the place of a video that a column holds."""
    return any(not holds_nothing(part.get(key)) for key in _CONTENT_KEYS)


def warn_of_unread(entry: dict[str, Any], read: list[str], warn: Warn) -> None:
    known = set(map(plain_name, (*read, *VideoOptions._fields, *PixelLimits._fields, *_DESCRIPTIONS)))
    for key, value in entry.items():
        if plain_name(str(key)) not in known and not holds_nothing(value):
            warn(f"the entry {key!s:.40} of a video is left out. Only its content, rate, times and limits are read.")


def with_options(videos: list[Video], entry: Callable[[str], Any]) -> list[Video]:
    """The videos with the options and pixel limits that `entry` gives by key, where they have none of their own."""
    given = {key: _number(key, value) for key in VideoOptions._fields if videos and not is_empty(value := entry(key))}
    changed = []
    for video in with_limits(videos, entry, "a video"):
        options = VideoOptions(**given | {k: v for k, v in video.options._asdict().items() if v is not None})
        if options.fps and options.nframes:
            raise CellError("a video has both fps and nframes. Give one of them.")
        if (options.min_frames or 0) > (options.max_frames or MAX_VIDEO_FRAMES):
            raise CellError("a video's min_frames is over its max_frames. Swap them.")
        if options.video_end is not None and options.video_end <= (options.video_start or 0):
            raise CellError("a video's video_end is not after its video_start. Give both in seconds.")
        changed.append(replace(video, options=options))
    return changed


def _number(key: str, value: Any) -> Any:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    whole, may_be_zero = key not in _RATES_AND_TIMES, key == "video_start"
    if not 0 <= number < 2**53 or (number == 0 and not may_be_zero) or (whole and not number.is_integer()):
        wanted = "its seconds as a number" if key.startswith("video") else f"a {'whole ' * whole}number above 0"
        raise CellError(f"a video's {key} is {value!r:.40}. Give {wanted}.")
    return int(number) if whole else number


def _is_frame(item: Any) -> bool:
    item = structured(item)
    if isinstance(item, dict):
        return "image" in item or _is_frame(item.get("bytes") or item.get("path"))
    return is_image_file(item)
