"""Tool calls in XML, and the types of their values."""

import enum
import pickle
from typing import Any, Literal

import pytest

from mm_rl.envs.tool_calling import find_calls
from mm_rl.tools.calls import ToolCall
from mm_rl.tools.signature import BadArguments, ToolSignature


def written(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


CODE = '  if a < b:\n    print("</parameter>", "<tool_call>")\n'


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ("So.\n\n" + written("a", x=1, y="") + "\n" + written("b"), [("a", {"x": "1", "y": ""}), ("b", {})]),
        (written("a", code=CODE), [("a", {"code": CODE})]),
        ("<tool_call><function=a><parameter=x>1</parameter></function></tool_call>", [("a", {"x": "1"})]),
        (written("a") + '<tool_call>{"name": "b"}</tool_call>', [("a", {}), ("b", {})]),
        (written("a", x=1).replace("</parameter>", "") + written("b", y=2), [("b", {"y": "2"})]),
        (written("a", x=1).removesuffix("</tool_call>") + written("b"), [("b", {})]),
        (written("a", x=1)[:-30], []),
        (written("a") + "</think>4", []),
        ("<tool_call><function=a><parameter=x>" * 50_000, []),
    ],
    ids=range(9),
)
def test_finding_calls(text, calls):
    assert find_calls(text) == [ToolCall(*call) for call in calls]


class Level(enum.Enum):
    LOW = "1"


def received(annotation, text):
    def tool(value):
        """Takes a value."""

    tool.__annotations__ = {"value": annotation}
    # As on their way to the tool's process.
    (call,) = pickle.loads(pickle.dumps(find_calls(written("tool", value=text))))
    return ToolSignature("tool", tool, "tool").check(call.arguments)["value"]


@pytest.mark.parametrize(
    ("annotation", "text", "value"),
    [
        (str, "1.50", "1.50"),
        (str, '"quoted"', '"quoted"'),
        (str, "null", "null"),
        (str | None, "[1]", "[1]"),
        (str | None, "None", None),
        (int, " 7", 7),
        (float, "7", 7.0),
        (bool, "True", True),
        (bool, "false", False),
        (int | str, "7", 7),
        (int | str, "seven", "seven"),
        (list[int], "[1, 2]", [1, 2]),
        (tuple[int, int], "(1, 2)", (1, 2)),
        (dict[str, bool], "{'a': True}", {"a": True}),
        (Literal[1, 2], "2", 2),
        (Literal[1, "all"], "all", "all"),
        (Level, "1", Level.LOW),
        (Any, '{"a": 1}', {"a": 1}),
    ],
)
def test_the_schema_gives_a_value_its_type(annotation, text, value):
    found = received(annotation, text)
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("annotation", "text"), [(int, "seven"), (list[int], "[" * 10_000), (float, "NaN")], ids=range(3)
)
def test_the_model_is_told_of_a_value_of_another_type(annotation, text):
    with pytest.raises(BadArguments, match="value: Input should be"):
        received(annotation, text)
