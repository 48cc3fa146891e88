"""The program of a process that holds the tools written as functions. See `processes` for its parent's side."""

import inspect
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mm_rl.data.row import Row
from mm_rl.runtime.functions import describe, event_loop, find_function, split_name
from mm_rl.runtime.process import report_loaded, serving
from mm_rl.tools.results import as_png, as_text, is_image, shortened
from mm_rl.tools.signature import BadArguments, ToolSignature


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
    return {"text": shortened(text, longest_text), "images": images}


def _from_row(names: tuple[str, ...], row: Row) -> dict[str, Any]:
    values: dict[str, Any] = {"extra_info": row.extra_info} if "extra_info" in names else {}
    if "images" in names:
        from mm_rl.data.images import decode_image  # most tools can do without Pillow and NumPy

        values["images"] = [decode_image(source, row.origin) for source in row.images]
    return values


def _parts(result: Any) -> tuple[str, list[str]]:
    """The text and the images of what a tool returned."""
    items = result if isinstance(result, list | tuple) and any(map(is_image, result)) else [result]
    texts = [as_text(item, "the tool") for item in items if not is_image(item)]
    return "" if result is None else "\n".join(texts), [as_png(item) for item in items if is_image(item)]
