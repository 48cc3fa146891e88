"""A recipe's tools: their check before a run, and running their calls beside generation."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from mm_rl.config.settings.agent import AgentSettings
from mm_rl.data.row import Row
from mm_rl.runtime.functions import describe
from mm_rl.runtime.process import trial
from mm_rl.tools.calls import PYTHON, ToolCall, ToolResult, failed, tool_names
from mm_rl.tools.processes import ToolProcess, ToolProcesses
from mm_rl.tools.python.tool import PythonTool, python_signature


def check_tools(settings: AgentSettings) -> list[dict[str, Any]]:
    """The tools' OpenAI function schemas, in the recipe's order.

    Raises InputError unless every tool loads, and the Python tool runs as contained as the recipe demands.
    """
    names = tool_names(settings)
    schemas = {PYTHON: python_signature().schema}
    if any(entry != PYTHON for entry in settings.tools):
        # In a process of its own, so that what the user's files import or change stays out of the caller.
        with trial(ToolProcess(settings, Path.cwd())) as process:
            schemas |= process.load_tools()
    if PYTHON in settings.tools:
        PythonTool(settings).check()
    return [schemas[name] for name in names]


@dataclass
class _Turn:
    size: int
    future: Future[list[ToolResult]] = field(default_factory=Future)
    results: dict[int, ToolResult] = field(default_factory=dict)


class ToolPool:
    """Runs tool calls. Each running call has a thread that waits for the process that does its work."""

    def __init__(self, settings: AgentSettings) -> None:
        self._names = tool_names(settings)
        self._python = PythonTool(settings) if PYTHON in settings.tools else None
        self._processes = ToolProcesses(settings)
        self._threads = ThreadPoolExecutor(settings.parallel_calls, thread_name_prefix="tool")
        self._lock = threading.Lock()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, calls: Sequence[ToolCall], row: Row) -> Future[list[ToolResult]]:
        """The results, in the order given. The future never fails.

        Cancelling it drops the calls that wait and ends running Python code. A running function is left to finish.
        """
        turn = _Turn(len(calls))
        with self._lock:
            if self._closed or not calls:
                turn.future.set_result([failed("the tools are closed.")] * len(calls))
            else:
                for index, call in enumerate(calls):
                    self._threads.submit(self._serve, turn, index, call, row)
        return turn.future

    def close(self) -> None:
        """Ends the processes at once; calls that are still open get an error result."""
        with self._lock:
            self._closed = True
        self._processes.interrupt()
        self._threads.shutdown()
        self._processes.stop()

    def _serve(self, turn: _Turn, index: int, call: ToolCall, row: Row) -> None:
        try:
            result = self._run(turn, call, row)
        except Exception as error:  # such as a row that cannot be pickled, or a machine out of processes
            result = failed(describe(error))
        # JSON lets half a surrogate pair through, and no tokenizer takes one.
        result = replace(result, text=result.text.encode(errors="replace").decode())
        with self._lock:
            turn.results[index] = result
            complete = len(turn.results) == turn.size
        if complete and turn.future.set_running_or_notify_cancel():
            turn.future.set_result([turn.results[position] for position in range(turn.size)])

    def _run(self, turn: _Turn, call: ToolCall, row: Row) -> ToolResult:
        def abandoned() -> bool:
            return self._closed or turn.future.cancelled()

        if abandoned():
            return failed("the tools are closed.")
        if call.name not in self._names:
            return failed(f"there is no tool {call.name[:100]!r}. The tools are: {', '.join(self._names)}.")
        if self._python and call.name == PYTHON:
            return self._python.call(call.arguments, abandoned)
        return self._processes.call(call, row)
