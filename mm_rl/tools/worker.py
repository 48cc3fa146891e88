"""The program of a process that holds the tools written as functions. See `processes` for its parent's side."""

import base64
import inspect
import io
import json
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_jsonable_python

from mm_rl.data.row import Row
from mm_rl.runtime.functions import describe, event_loop, find_function, split_name
from mm_rl.runtime.process import report_loaded, serving
from mm_rl.tools.signature import BadArguments, ToolSignature

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


@dataclass(frozen=True)
class _Tool:
    function: Callable[..., Any]
    signature: ToolSignature


def main(descriptor: int, parent: int) -> None:
    with serving(descriptor, parent) as (requests, send):
        entries, longest_text = pickle.load(requests)
        tools = {tool.signature.name: tool for tool in map(_load, entries)}
        report_loaded(send, {name: tool.signature.schema for name, tool in tools.items()})
        while True:
            name, pickled = pickle.load(requests)
            send(_answer(tools[name], pickled, longest_text))


def _load(entry: str) -> _Tool:
    if target := split_name(entry):
        name, function = target[1], find_function(*target)
    else:
        from mm_rl.tools.crop import crop_and_zoom

        name, function = entry, crop_and_zoom
    return _Tool(function, ToolSignature(name, function, entry))


def _answer(tool: _Tool, pickled: bytes, longest_text: int) -> dict[str, Any]:
    try:
        arguments, row = pickle.loads(pickled)
        result = tool.function(**tool.signature.check(arguments), **_from_row(tool.signature.reserved, row))
        if inspect.isawaitable(result):
            result = event_loop().run_until_complete(result)
        text, images = _parts(result)
    except BadArguments as error:
        return {"error": str(error)}
    except BaseException as error:  # a user's function may call `sys.exit` or be cancelled
        return {"error": describe(error)}
    if len(text) > longest_text:
        text = f"{text[: longest_text // 2]}\n...\n{text[-longest_text // 2 :]}"
    return {"text": text, "images": [base64.b64encode(image).decode() for image in images]}


def _from_row(names: tuple[str, ...], row: Row) -> dict[str, Any]:
    values: dict[str, Any] = {"extra_info": row.extra_info} if "extra_info" in names else {}
    if "images" in names:
        from mm_rl.data.images import decode_image  # most tools can do without Pillow and NumPy

        values["images"] = [decode_image(source, row.origin) for source in row.images]
    return values


def _parts(result: Any) -> tuple[str, list[bytes]]:
    """The text and the images of what a tool returned."""
    items = result if isinstance(result, list | tuple) and any(map(_is_image, result)) else [result]
    texts = [item if isinstance(item, str) else _json(item) for item in items if not _is_image(item)]
    return "" if result is None else "\n".join(texts), [_png(item) for item in items if _is_image(item)]


def _is_image(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def _json(value: Any) -> str:
    def plain(other: Any) -> Any:
        if hasattr(other, "tolist"):  # NumPy and torch
            return other.tolist()
        raise TypeError(f"the tool returned a {type(other).__name__}, which is not text, JSON or an image")

    return json.dumps(to_jsonable_python(value, fallback=plain), ensure_ascii=False)


def _png(image: Any) -> bytes:
    file = io.BytesIO()
    (image if image.mode in _PNG_MODES else image.convert("RGB")).save(file, "PNG", compress_level=1)
    return file.getvalue()
