"""From an image cell, in any of the forms that data sets use, to images that are not decoded yet."""

import base64
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from mm_rl.data.record import CellError, is_empty, structured
from mm_rl.data.row import ImageSource

# What spreadsheets and data frames write for a missing value.
_NO_IMAGE = {"null", "none", "nan", "na", "n/a", "#n/a", "<na>", "\\n", "-"}
# How PNG, JPEG, GIF, WebP, BMP and TIFF files begin in base64. A JPEG's start also looks like a path.
_BASE64 = re.compile(r"(?:iVBORw0K|[/_]9j[/_]|R0lGOD|UklGR|Qk[\w+/]{6}AAAA|SUkqA|TU0AK)[\w+/=\s-]{20,}")
_IMAGE_TEXT = re.compile(r"data:image/|(?!https?:)\S{1,300}\.(?:png|jpe?g|webp|gif|bmp|tiff?)\Z", re.IGNORECASE)
_LONGEST_PATH = 4096


def image_sources(cell: Any, folder: Path) -> list[ImageSource]:
    """Paths are relative to `folder`. An empty cell has no image."""
    cell = structured(cell)
    if is_empty(cell):
        return []
    if isinstance(cell, list):
        return [source for item in cell for source in image_sources(item, folder)]
    if isinstance(cell, bytes):
        return [cell]
    if isinstance(cell, str):
        return [] if cell.strip().lower() in _NO_IMAGE else [_from_text(cell.strip(), folder)]
    if isinstance(cell, dict):
        # Bytes come first: beside them, `path` is only the name that the file once had.
        entries = [cell[key] for key in ("bytes", "path", "image", "image_url", "url") if key in cell]
        if entries:
            return image_sources(next((entry for entry in entries if not is_empty(entry)), None), folder)
    raise CellError(f"{repr(cell)[:60]} is not an image. Give a path, base64 text, bytes or {{bytes, path}}.")


def is_embedded_image(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.startswith("data:image/") or bool(_BASE64.fullmatch(cell))
    return isinstance(cell, bytes)


def looks_like_image(cell: Any) -> bool:
    cell = structured(cell)
    if isinstance(cell, list):
        return any(map(looks_like_image, cell))
    if isinstance(cell, dict):
        return looks_like_image([cell.get("bytes"), cell.get("path")])
    if isinstance(cell, str):
        return bool(_IMAGE_TEXT.match(cell) or _BASE64.fullmatch(cell))
    return isinstance(cell, bytes) and cell.startswith((b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF"))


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
