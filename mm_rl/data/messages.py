"""From a prompt cell to chat messages that hold one marker per image and video."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from mm_rl.data.image_cells import IMAGE_KEYS, CellImage, read_images
from mm_rl.data.record import CellError, Record, Warn, as_text, holds_nothing, is_empty, plain_name, structured
from mm_rl.data.row import IMAGE_MARKER, VIDEO_MARKER, Video
from mm_rl.data.video_cells import has_content, read_videos, warn_of_unread

NO_AUDIO = "the row has audio, which is not supported. Remove the row, or give a transcript."

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
}
_CONTENT_KEYS = ("content", "value", "text", "parts")
_CALL_KEYS = ("tool_calls", "function_call")
_TEXT_KEYS = ("text", "value", "content")
_TEXT_TYPES = ("text", "input_text", "output_text")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_VIDEO_TYPES = ("video", "video_url", "input_video")
# These say how an API is to treat a message, and hold nothing for the model.
_API_KEYS = ("type", "id", "tool_call_id", "cache_control")
_PRINTED_CHAT = re.compile(
    r"""\s*(?:array\(|")?[\[(]["'\s]*\{(?=.*?["'](?:role|from)\\?["']\s*:)(?=.*?["'](?:content|value)\\?["']\s*:)""",
    re.S,
)
_PRINTED_PAIRS = re.compile(
    rf"""\s*[\[(][\[(\s]*(?:["'](?:{"|".join(_ROLES)})["']\s*,|\w*Message\().*["'\]),]\s*[\])]\s*""", re.S | re.I
)


def chat_turns(cell: Any) -> list[dict[str, Any]]:
    """The cell's messages as stored, or none if it is no chat."""
    turns = structured(cell)
    turns = [turns] if isinstance(turns, dict) else turns
    return turns if isinstance(turns, list) and all(map(_is_message, turns)) else []


class MessageReader:
    """Reads one prompt cell. `images` and `videos` are those that its messages carry."""

    def __init__(self, folder: Path, warn: Warn) -> None:
        self._folder, self._warn = folder, warn
        self.images: list[CellImage] = []
        self.image_parts: list[dict[str, Any]] = []
        self.videos: list[Video] = []
        self.video_parts: list[dict[str, Any]] = []

    def read(self, cell: Any, with_reply: bool = False) -> list[dict[str, str]]:
        if not (turns := chat_turns(cell)):
            return [{"role": "user", "content": self._bare_prompt(cell)}]
        messages = [self._message(Record(turn)) for turn in turns]
        if not any(message["role"] == "user" for message in messages):
            raise CellError("the prompt has no user message. Add one.")
        if messages[-1]["role"] == "assistant" and not with_reply:
            raise CellError("the prompt ends with an assistant message, which the model is to write. Remove it.")
        return messages

    def _bare_prompt(self, cell: Any) -> str:
        if _is_parts(structured(cell)):
            return self._content(cell)
        if isinstance(cell, list) and any(isinstance(turn, dict) for turn in cell):
            raise CellError("a message of the prompt lacks its role or its content. Give each message both.")
        if isinstance(cell, list | dict):
            raise CellError("the prompt is neither text nor a list of {role, content} messages. Make it one of them.")
        text = as_text(cell)
        # A question may quote a list of messages, but then it goes on after the list.
        if _PRINTED_CHAT.match(text) and not re.search(r"\}\s*\]\s*[^\s\]\"'),}]", text):
            raise CellError(
                "the prompt is a printed list of messages that is cut off or malformed. "
                "Save the data as JSONL or Parquet."
            )
        if _PRINTED_PAIRS.fullmatch(text):
            raise CellError("the prompt is a printed list of pairs or objects. Write each message as {role, content}.")
        items = _listed(structured(text))
        if any(isinstance(item, dict) and not item.keys().isdisjoint(_TEXT_KEYS) for item in items):
            self._warn("the prompt is read as text, but may be printed messages. Give each a role and a content.")
        return text

    def _message(self, turn: Record) -> dict[str, str]:
        role_key, content_key = turn.first_present(("role", "from")) or "role", turn.first_present(_CONTENT_KEYS)
        given = as_text(turn.get(role_key))
        if not (role := _ROLES.get(given.strip().lower())):
            raise CellError(f"a message has the role {given[:40]!r}. Use system, user, assistant or tool.")
        before, videos_before = len(self.images), len(self.videos)
        text = self._content(turn.get(content_key)) if content_key else ""
        read = [role_key, content_key or "", *_CALL_KEYS, *(["name"] if role == "tool" else [])]
        if len(self.images) == before:
            read += ["images", "image"]
            self.images += read_images([turn.get("images"), turn.get("image")], self._folder, self._warn)
            text = text if IMAGE_MARKER in text else IMAGE_MARKER * (len(self.images) - before) + text
        if len(self.videos) == videos_before:
            read += ["videos", "video"]
            for key in ("videos", "video"):
                self.videos += read_videos(turn.get(key), self._folder, self._warn)
            text = text if VIDEO_MARKER in text else VIDEO_MARKER * (len(self.videos) - videos_before) + text
        calls = [_tool_call(call) for key in _CALL_KEYS for call in _listed(structured(turn.get(key)))]
        self._warn_of_others(turn.cells, read, "a message")
        return {"role": role, "content": "\n".join(filter(None, [text, *calls]))}

    def _content(self, content: Any) -> str:
        if _is_parts(parts := structured(content)):
            content = parts
        return "".join(map(self._part, content if isinstance(content, list) else [content]))

    def _part(self, part: Any) -> str:
        if isinstance(part, list) and any(isinstance(item, dict) for item in part):
            return self._content(part)
        if not isinstance(part, dict):
            return "" if is_empty(part) and not isinstance(part, str) else as_text(part)
        # Parquet gives each part the keys of all parts, with nulls.
        filled = {key: value for key, value in part.items() if value is not None and value != ""}
        kind = str(filled.get("type") or next(iter(filled), "text")).lower()
        if kind in _TEXT_TYPES:
            key = next((key for key in _TEXT_KEYS if key in filled), "")
            images = {key: value for key, value in filled.items() if key in _IMAGE_TYPES}
            if not key and not images and (others := [other for other in filled if other not in _API_KEYS]):
                raise CellError(f"a text part has {others[0]!r:.40} but no text. Put its text under the key text.")
            self._warn_of_others(filled, [key, *images], "a text part")
            return self._text(filled.get(key, "")) + (self._image(images) if images else "")
        if kind in _IMAGE_TYPES:
            caption = self._text(filled.pop("text", ""))
            return self._image(filled) + (caption if caption.strip() != IMAGE_MARKER else "")
        if kind in _VIDEO_TYPES:
            caption = self._text(filled.pop("text", ""))
            return self._video(filled) + (caption if caption.strip() != VIDEO_MARKER else "")
        if "audio" in kind:
            raise CellError(NO_AUDIO)
        raise CellError(f"a message has a part of type {kind[:40]!r}. Only text, image and video parts are read.")

    def _text(self, value: Any) -> str:
        if isinstance(value, dict) and not set(_TEXT_KEYS).isdisjoint(value):
            return self._part({"type": "text", **value})
        return self._content(value) if _is_parts(value) else as_text(value)

    def _image(self, part: dict[str, Any]) -> str:
        # TRL numbers a row's images. Any other order than the given one is warned of below.
        if part.get("index") == len(self.image_parts):
            del part["index"]
        self.image_parts.append(part)
        self.images += read_images({IMAGE_KEYS[0]: None, **part}, self._folder, self._warn)
        return IMAGE_MARKER

    def _video(self, part: dict[str, Any]) -> str:
        self.video_parts.append(part)
        if has_content(part):
            self.videos += read_videos(part, self._folder, self._warn)
        else:
            warn_of_unread(part, [], self._warn)
        return VIDEO_MARKER

    def _warn_of_others(self, entries: dict[str, Any], read: Collection[str], subject: str) -> None:
        known = {plain_name(key) for key in (*read, *_API_KEYS)}
        for key, value in entries.items():
            if (name := plain_name(str(key))) in known or holds_nothing(value):
                continue
            if name.startswith("audio"):
                raise CellError(NO_AUDIO)
            if name.startswith("video"):
                raise CellError(f"{subject} has {key!s:.40}, which is not read. Give the video as a part of its own.")
            self._warn(f"the entry {key!s:.40} of {subject} is left out of the prompt. Move it into the content.")


def place_markers(messages: list[dict[str, str]], images: int, videos: int = 0) -> None:
    """Images and videos that the text does not place go before the first user message's text, images first."""
    if videos:
        # LLaVA's data sets mark a video as they mark an image.
        if not images and not any(VIDEO_MARKER in message["content"] for message in messages):
            for message in messages:
                message["content"] = message["content"].replace(IMAGE_MARKER, VIDEO_MARKER)
        _place(messages, VIDEO_MARKER, videos)
    _place(messages, IMAGE_MARKER, images)


def _place(messages: list[dict[str, str]], marker: str, count: int) -> None:
    markers, kind = sum(message["content"].count(marker) for message in messages), marker.strip("<>")
    if not markers:
        first = next(message for message in messages if message["role"] == "user")
        first["content"] = marker * count + first["content"]
    elif markers != count:
        raise CellError(
            f"the prompt has {markers} {marker} marker(s) but the row has {count} {kind}(s). "
            f"Give one marker per {kind}, or none; data_columns.{kind}s names a column that is not recognised."
        )


def _is_message(turn: Any) -> bool:
    entries = {str(key).strip().lower(): value for key, value in turn.items()} if isinstance(turn, dict) else {}
    if {"role", "content"} <= entries.keys() or {"from", "value"} <= entries.keys():
        return True
    return str(entries.get("role")).lower() in _ROLES and any(key in entries for key in _CONTENT_KEYS + _CALL_KEYS)


def _is_parts(value: Any) -> bool:
    """A list of typed parts, as opposed to JSON that a question or a tool's result holds."""
    kinds = (*_TEXT_TYPES, *_IMAGE_TYPES, *_VIDEO_TYPES, "audio")
    parts = value if isinstance(value, list) else []
    return bool(parts) and all(isinstance(part, dict) and part.get("type") in kinds for part in parts)


def _listed(value: Any) -> list[Any]:
    return [item for item in (value if isinstance(value, list) else [value]) if not holds_nothing(item)]


def _tool_call(call: Any) -> str:
    """An earlier call, written as the model is asked to write its own."""
    function = structured(call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise CellError('a tool call has no name. Write it as {"function": {"name": ..., "arguments": ...}}.')
    given = [function[key] for key in ("arguments", "args", "parameters", "input") if function.get(key)]
    written = {"name": function["name"], "arguments": structured(given[0]) if given else {}}
    return f"<tool_call>\n{json.dumps(written, ensure_ascii=False, default=as_text)}\n</tool_call>"
