"""Tool calls as Qwen3.5 writes them: `<function=NAME><parameter=KEY>value</parameter></function>`.

A value is bare text there, so only the tool's schema tells the number 5 from the string "5".
"""

import ast
import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from mm_rl.tools.calls import ToolCall

_FUNCTION = re.compile(r"<function=([^<>\n]+)>\s*")
_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>\n?")
_END = re.compile(r"</function>\s*</tool_call>")
# Only what follows shows that a closing tag is not part of the value. The call's end shows that the tag is missing.
_VALUE_END = re.compile(rf"(?P<closed></parameter>\s*)(?=<parameter=|</function>)|\n{_END.pattern}|\Z")
_JSON_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


class Untyped(str):
    """An argument's text, whose type the tool's schema decides."""


def read_xml_call(text: str, position: int) -> tuple[ToolCall | None, int]:
    """The call that starts here, just inside `<tool_call>`, or None if there is none. Also where to read on."""
    if not (function := _FUNCTION.match(text, position)):
        return None, position
    arguments, position = dict[str, Any](), function.end()
    while parameter := _PARAMETER.match(text, position):
        end = _VALUE_END.search(text, parameter.end())
        assert end
        if not end["closed"]:
            return None, end.end()
        # One line break on each side belongs to the tags. Other space, such as code's indentation, is the value's.
        arguments[parameter[1].strip()] = Untyped(text[parameter.end() : end.start()].removesuffix("\n"))
        position = end.end()
    if end := _END.match(text, position):
        return ToolCall(function[1].strip(), arguments), end.end()
    return None, position


def typed_arguments(arguments: Mapping[str, Any], schema: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments, with each untyped one as the JSON value that its entry in the parameters' `schema` asks for."""

    def types_of(entry: Mapping[str, Any]) -> set[str]:
        if "$ref" in entry:
            return types_of(schema["$defs"][entry["$ref"].rpartition("/")[2]])
        if options := entry.get("anyOf") or entry.get("oneOf"):
            return set().union(*map(types_of, options))
        return {entry["type"]} if "type" in entry else set().union(*_JSON_TYPES.values())

    def typed(text: str, types: set[str]) -> Any:
        value = text if types == {"string"} else _parsed(text)
        return value if types & _JSON_TYPES.get(type(value), set()) else text

    return {
        name: typed(str(value), types_of(schema["properties"][name])) if isinstance(value, Untyped) else value
        for name, value in arguments.items()
    }


def _parsed(text: str) -> Any:
    """The text as JSON or else as a Python literal, since the chat template prints `True` and `None`; or the text."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return json.loads(json.dumps(ast.literal_eval(text.strip())))
    return text
