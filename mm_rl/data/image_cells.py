"""From an image cell, in any of the forms that data sets use, to images that are not decoded yet."""

import base64
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from mm_rl.data.record import CellError, Warn, holds_nothing, is_empty, structured
from mm_rl.data.row import MAX_IMAGE_PIXELS, ImageSource, PixelLimits, Video

# Bytes come first: beside them, `path` is only the name that the file once had.
IMAGE_KEYS = ("bytes", "path", "image", "image_url", "url", "base64", "data", "source", "value", "content")
_DESCRIPTIONS = ("type", "id", "detail", "cache_control", "width", "height", "format", "media_type", "mime_type")
# What spreadsheets and data frames write for a missing value.
_NO_IMAGE = {"null", "none", "nan", "na", "n/a", "#n/a", "<na>", "\\n", "-"}
# How PNG, JPEG, GIF, WebP, BMP and TIFF files begin in base64. A JPEG's start also looks like a path.
_BASE64 = re.compile(r"(?:iVBORw0K|[/_]9j[/_]|R0lGOD|UklGR|Qk[\w+/]{6}AAAA|SUkqA|TU0AK)[\w+/=\s-]{20,}")
IMAGE_SUFFIX = re.compile(r"\.(?:png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|p[pgb]m|hei[cf]|svg|dcm)\Z", re.IGNORECASE)
_STILL_STARTS = re.compile(rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP|BM|II\*\0|MM\0\*|....ftypavif", re.DOTALL)
_LONGEST_PATH = 4096


@dataclass(frozen=True)
class CellImage:
    source: ImageSource
    limits: PixelLimits = field(default_factory=PixelLimits)


_Limited = TypeVar("_Limited", CellImage, Video)


def image_sources(cell: Any, folder: Path) -> list[ImageSource]:
    return [image.source for image in read_images(cell, folder, lambda _: None)]


def read_images(cell: Any, folder: Path, warn: Warn) -> list[CellImage]:
    """Paths are relative to `folder`. An empty cell has no image."""
    cell = structured(cell)
    if is_empty(cell):
        return []
    if isinstance(cell, list):
        return [image for item in cell for image in read_images(item, folder, warn)]
    if isinstance(cell, bytes):
        return [CellImage(cell)]
    if isinstance(cell, str):
        return [] if is_missing(cell) else [CellImage(source_from_text(cell.strip(), folder, "image"))]
    if isinstance(cell, dict) and (keys := [key for key in IMAGE_KEYS if key in cell]):
        for key, value in cell.items():
            if key not in (*IMAGE_KEYS, *PixelLimits._fields, *_DESCRIPTIONS) and not holds_nothing(value):
                warn(f"the entry {key!s:.40} of an image is left out. Only its content and pixel limits are read.")
        filled = [key for key in keys if not holds_nothing(cell[key])]
        content = cell[filled[0]] if filled else None
        for key in filled[1:]:
            if (filled[0], key) != ("bytes", "path") and _file_name(cell[key]) != _file_name(content):
                warn(f"an image has both {filled[0]} and {key}, so {key} is left out. For two images, give a list.")
        return with_limits(read_images(content, folder, warn), cell.get)
    raise CellError(f"{repr(cell)[:60]} is not an image. Give a path, base64 text, bytes or {{bytes, path}}.")


def with_limits(images: list[_Limited], entry: Callable[[str], Any], noun: str = "an image") -> list[_Limited]:
    """The images with the pixel limits that `entry` gives by key, where they have none of their own."""
    given = {
        key: _pixels(f"{noun}'s {key}", value)
        for key in PixelLimits._fields
        if images and not is_empty(value := entry(key))
    }
    if not given:
        return images
    limited = []
    for image in images:
        limits = PixelLimits(**given | {key: value for key, value in image.limits._asdict().items() if value})
        least, width, height = limits.min_pixels or 1, limits.resized_width, limits.resized_height
        if least > (limits.max_pixels or least):
            raise CellError(f"{noun}'s min_pixels is over its max_pixels. Swap them.")
        if bool(width) != bool(height):
            raise CellError(f"{noun} has only one of resized_width and resized_height. Give both.")
        if max(least, (width or 1) * (height or 1)) > MAX_IMAGE_PIXELS:
            raise CellError(f"{noun} is to be enlarged over the limit of {MAX_IMAGE_PIXELS:,} pixels. Ask for fewer.")
        limited.append(replace(image, limits=limits))
    return limited


def _file_name(content: Any) -> Any:
    return content.rpartition("/")[2] if isinstance(content, str) and not is_embedded_image(content) else content


def _pixels(subject: str, value: Any) -> int:
    if not (number := re.fullmatch(r"([1-9]\d{0,17})(?:\.0*)?", str(value).strip())):
        raise CellError(f"{subject} is {value!r:.40}. Give a whole number above 0.")
    return int(number[1])


def is_embedded_image(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.startswith("data:image/") or bool(_BASE64.fullmatch(cell))
    return isinstance(cell, bytes)


def is_missing(cell: Any) -> bool:
    return isinstance(cell, str) and cell.strip().lower() in _NO_IMAGE


def is_image_file(cell: Any) -> bool:
    """Whether the cell names or holds a still image, as opposed to a video or a GIF."""
    if isinstance(cell, bytes):
        return bool(_STILL_STARTS.match(cell))
    text = cell.strip() if isinstance(cell, str) else ""
    if is_embedded_image(text):
        return not text.startswith(("data:image/gif", "R0lGOD"))
    return bool(IMAGE_SUFFIX.search(text)) and not text.lower().endswith(".gif")


def source_from_text(text: str, folder: Path, kind: str) -> ImageSource:
    """The file that the text names, or the content that it spells. `kind` is image or video."""
    if text.startswith("data:"):
        return _from_base64(text.partition(",")[2], kind)
    if text[:8].lower().startswith(("http://", "https://")):
        raise CellError(f"the {kind} {text[:200]} is a URL, and none is fetched. Download it and give its path.")
    if len(text) > _LONGEST_PATH or _BASE64.fullmatch(text):
        return _from_base64(text, kind)
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"))
    return folder / os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111 (Path's raises on ~draft.png)


def _from_base64(text: str, kind: str) -> bytes:
    digits = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except ValueError:
        noun = "an image" if kind == "image" else "a video"
        raise CellError(f"{noun} is not valid base64. Encode the file's bytes again, or give its path.") from None
