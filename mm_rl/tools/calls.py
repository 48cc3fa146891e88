"""A tool call, its result, and the names by which a model calls a recipe's tools."""

import difflib
from dataclasses import dataclass
from typing import Any, Literal

from mm_rl.config.settings.agent import AgentSettings
from mm_rl.errors import InputError
from mm_rl.runtime.functions import split_name

PYTHON = "python"
_BUILT_IN = (PYTHON, "crop_and_zoom")


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class ToolResult:
    text: str
    images: tuple[bytes, ...] = ()
    """PNG files."""
    failure: Literal["error", "timeout"] | None = None
    """After an error, the text tells the model what was wrong. A timeout is `tool_timeout`'s, and ends the episode."""
    seconds: float = 0.0


def failed(reason: str, seconds: float = 0.0) -> ToolResult:
    return ToolResult(f"Error: {reason}", failure="error", seconds=seconds)


def timed_out(seconds: float) -> ToolResult:
    return ToolResult(f"Error: no result within {seconds:g} s.", failure="timeout", seconds=seconds)


def tool_names(settings: AgentSettings) -> list[str]:
    """One name for each entry. Runs none of the user's code, and raises InputError for an entry that is no tool."""
    key = settings.key_of("tools")
    names = [_name(entry, key) for entry in settings.tools]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"{key} has two tools called {name!r}. Remove or rename one.")
    return names


def _name(entry: str, key: str) -> str:
    if entry in _BUILT_IN:
        return entry
    if entry.endswith((".py", ".py:")):
        raise InputError(f"{key}: {entry!r} names no function. Write {entry.removesuffix(':')}:function.")
    if target := split_name(entry):
        if not target[0].is_file():
            raise InputError(f"{key}: there is no file {target[0].absolute()}. Paths start at the working directory.")
        return target[1]
    nearest = difflib.get_close_matches(entry.lower(), _BUILT_IN, n=1)
    cure = f"Did you mean {nearest[0]!r}?" if nearest else f"Use `file.py:function` or one of {', '.join(_BUILT_IN)}."
    raise InputError(f"{key}: there is no tool {entry!r}. {cure}")
