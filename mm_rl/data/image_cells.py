"""From an image cell, in any of the forms that data sets use, to images that are not decoded yet."""

import base64
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from mm_rl.data.record import CellError, Warn, holds_nothing, is_empty, structured
from mm_rl.data.row import MAX_IMAGE_PIXELS, ImageSource, PixelLimits

# Bytes come first: beside them, `path` is only the name that the file once had.
IMAGE_KEYS = ("bytes", "path", "image", "image_url", "url", "base64", "data", "source", "value", "content")
_DESCRIPTIONS = ("type", "id", "detail", "cache_control", "width", "height", "format", "media_type", "mime_type")
# What spreadsheets and data frames write for a missing value.
_NO_IMAGE = {"null", "none", "nan", "na", "n/a", "#n/a", "<na>", "\\n", "-"}
# How PNG, JPEG, GIF, WebP, BMP and TIFF files begin in base64. A JPEG's start also looks like a path.
_BASE64 = re.compile(r"(?:iVBORw0K|[/_]9j[/_]|R0lGOD|UklGR|Qk[\w+/]{6}AAAA|SUkqA|TU0AK)[\w+/=\s-]{20,}")
_LONGEST_PATH = 4096


class CellImage(NamedTuple):
    source: ImageSource
    limits: PixelLimits = PixelLimits()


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
        return [] if cell.strip().lower() in _NO_IMAGE else [CellImage(_from_text(cell.strip(), folder))]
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


def with_limits(images: list[CellImage], entry: Callable[[str], Any]) -> list[CellImage]:
    """The images with the pixel limits that `entry` gives by key, where they have none of their own."""
    given = {key: _pixels(key, value) for key in PixelLimits._fields if images and not is_empty(value := entry(key))}
    if not given:
        return images
    limited = []
    for source, own in images:
        limits = PixelLimits(**given | {key: value for key, value in own._asdict().items() if value})
        least, width, height = limits.min_pixels or 1, limits.resized_width, limits.resized_height
        if least > (limits.max_pixels or least):
            raise CellError("an image's min_pixels is over its max_pixels. Swap them.")
        if bool(width) != bool(height):
            raise CellError("an image has only one of resized_width and resized_height. Give both.")
        if max(least, (width or 1) * (height or 1)) > MAX_IMAGE_PIXELS:
            raise CellError(f"an image is to be enlarged over the limit of {MAX_IMAGE_PIXELS:,} pixels. Ask for fewer.")
        limited.append(CellImage(source, limits))
    return limited


def _file_name(content: Any) -> Any:
    return content.rpartition("/")[2] if isinstance(content, str) and not is_embedded_image(content) else content


def _pixels(key: str, value: Any) -> int:
    if not (number := re.fullmatch(r"([1-9]\d{0,17})(?:\.0*)?", str(value).strip())):
        raise CellError(f"an image's {key} is {value!r:.40}. Give a whole number above 0.")
    return int(number[1])


def is_embedded_image(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.startswith("data:image/") or bool(_BASE64.fullmatch(cell))
    return isinstance(cell, bytes)


def _from_text(text: str, folder: Path) -> ImageSource:
    if text.startswith("data:"):
        return _from_base64(text.partition(",")[2])
    if text[:8].lower().startswith(("http://", "https://")):
        raise CellError(f"the image {text[:200]} is a URL, and none is fetched. Download it and give its path.")
    if len(text) > _LONGEST_PATH or _BASE64.fullmatch(text):
        return _from_base64(text)
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"))
    return folder / os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111 (Path's raises on ~draft.png)


def _from_base64(text: str) -> bytes:
    digits = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise CellError("an image is not valid base64. Encode the file's bytes again, or give its path.") from None
