"""The environment that runs the tool calls in what a model wrote."""

import asyncio
import json
import re

from mm_rl.data.row import Row
from mm_rl.envs.environment import Observation, Step
from mm_rl.tools.calls import ToolCall
from mm_rl.tools.pool import ToolPool
from mm_rl.tools.xml_calls import read_xml_call

_OPENING = re.compile(r"<tool_call>\s*")
_CLOSING = re.compile(r"\s*</tool_call>")
_DECODER = json.JSONDecoder()


class ToolEnvironment:
    """Runs a turn's tool calls. A turn without a call is the answer. The verifiers give the whole reward."""

    def __init__(self, pool: ToolPool) -> None:
        self._pool = pool

    async def reset(self, row: Row, seed: int) -> Observation:
        self._row = row
        return Observation()

    async def step(self, action: str) -> Step:
        results = await asyncio.wrap_future(self._pool.submit(find_calls(action), self._row))
        return Step(results, done=any(result.failure == "timeout" for result in results))

    async def close(self) -> None:
        """Tools keep no state between calls."""


def find_calls(text: str) -> list[ToolCall]:
    """Each JSON `{"name", "arguments"}` or XML call in `<tool_call>` tags, in order. Malformed ones are skipped."""
    # A call inside the reasoning does not count.
    text, calls, position = text.rpartition("</think>")[2], [], 0
    while opening := _OPENING.search(text, position):
        call, position = read_xml_call(text, opening.end())
        if position > opening.end():
            calls += [call] if call else []
            continue
        try:
            # The JSON decides where it ends, since its strings may hold either tag.
            value, end = _DECODER.raw_decode(text, position)
        except (ValueError, RecursionError):
            continue
        if closing := _CLOSING.match(text, end):
            position = closing.end()
            match {"arguments": {}} | value if isinstance(value, dict) else None:
                case {"name": str(name), "arguments": dict(arguments)}:
                    calls.append(ToolCall(name, arguments))
    return calls
