"""In the process that runs it: what a user's tool or environment returned, as text and PNG files."""

import base64
import io
import json
import sys
from typing import Any

from pydantic_core import to_jsonable_python

CHARACTERS_PER_TOKEN = 64
"""More than any text has: the cut by characters only spares the tokenizer, and the cut by tokens follows."""
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def is_image(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def as_text(value: Any, source: str) -> str:
    """Text as it is, and any other value as JSON. `source` names what returned it."""

    def plain(other: Any) -> Any:
        if hasattr(other, "tolist"):  # NumPy and torch
            return other.tolist()
        raise TypeError(f"{source} returned a {type(other).__name__}, which is not text, JSON or an image")

    return (
        value if isinstance(value, str) else json.dumps(to_jsonable_python(value, fallback=plain), ensure_ascii=False)
    )


def shortened(text: str, longest: int) -> str:
    return f"{text[: longest // 2]}\n...\n{text[-longest // 2 :]}" if len(text) > longest else text


def as_png(image: Any) -> str:
    """The PNG file, in base64."""
    file = io.BytesIO()
    (image if image.mode in _PNG_MODES else image.convert("RGB")).save(file, "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()
