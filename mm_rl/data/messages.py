"""From a prompt cell to chat messages that hold one marker per image."""

from pathlib import Path
from typing import Any

from mm_rl.data.image_cells import image_sources
from mm_rl.data.record import CellError, Record, as_text, is_empty, structured
from mm_rl.data.row import IMAGE_MARKER, ImageSource

NO_VIDEO = "the row has video, which is not supported. Remove the row, or give frames as images."

_ROLES = {
    "system": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "tool": "tool",
}


def chat_turns(cell: Any) -> list[dict[str, Any]]:
    """The cell's messages as stored, or none if it is no chat."""
    turns = structured(cell)
    turns = [turns] if isinstance(turns, dict) else turns
    return turns if isinstance(turns, list) and all(map(_is_message, turns)) else []


def read_messages(cell: Any, folder: Path, with_reply: bool = False) -> tuple[list[dict[str, str]], list[ImageSource]]:
    """The messages, and the images that their content parts carry."""
    if not (turns := chat_turns(cell)):
        if isinstance(cell, list | dict):
            raise CellError("the prompt is neither text nor a list of {role, content} messages. Make it one of them.")
        return [{"role": "user", "content": as_text(cell)}], []

    messages, images = [], list[ImageSource]()
    for turn in map(Record, turns):
        role = as_text(turn.get(turn.first_present(("role", "from")) or "role"))
        if role.strip().lower() not in _ROLES:
            raise CellError(f"a message has the role {role[:40]!r}. Use system, user, assistant or tool.")
        content = turn.get(turn.first_present(("content", "value")) or "content")
        parts = content if isinstance(content, list) else [content]
        text = "".join(_part_text(part, folder, images) for part in parts)
        messages.append({"role": _ROLES[role.strip().lower()], "content": text})
    if not any(message["role"] == "user" for message in messages):
        raise CellError("the prompt has no user message. Add one.")
    if messages[-1]["role"] == "assistant" and not with_reply:
        raise CellError("the prompt ends with an assistant message, which the model is to write. Remove it.")
    return messages, images


def place_markers(messages: list[dict[str, str]], images: int) -> None:
    """Images that the text does not place go before the first user message's text."""
    markers = sum(message["content"].count(IMAGE_MARKER) for message in messages)
    if not markers:
        first = next(message for message in messages if message["role"] == "user")
        first["content"] = IMAGE_MARKER * images + first["content"]
    elif markers != images:
        raise CellError(
            f"the prompt has {markers} {IMAGE_MARKER} marker(s) but the row has {images} image(s). "
            "Give one marker per image, or none; data_columns.images names an image column that is not recognised."
        )


def _is_message(turn: Any) -> bool:
    keys = {str(key).strip().lower() for key in turn} if isinstance(turn, dict) else set()
    return {"role", "content"} <= keys or {"from", "value"} <= keys


def _part_text(part: Any, folder: Path, images: list[ImageSource]) -> str:
    if not isinstance(part, dict):
        return "" if part is None else as_text(part)
    kind = str(part.get("type") or next((key for key, value in part.items() if not is_empty(value)), ""))
    if kind == "text":
        return as_text(part.get("text") or "")
    if kind in ("image", "image_url"):
        images += image_sources({"image": None, **part}, folder)
        return IMAGE_MARKER
    if kind.startswith("video"):
        raise CellError(NO_VIDEO)
    raise CellError(f"a message has a part of type {kind[:40]!r}. Only text and image parts are supported.")
