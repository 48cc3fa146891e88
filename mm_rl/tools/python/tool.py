"""The built-in tool `python`."""

import contextlib
import functools
import signal
import time
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import PositiveFloat

from mm_rl.config.settings.agent import AgentSettings
from mm_rl.errors import InputError
from mm_rl.tools.calls import PYTHON, ToolResult, failed, timed_out
from mm_rl.tools.python.execution import Execution, execute
from mm_rl.tools.python.sandbox import NoIsolation, Sandbox
from mm_rl.tools.signature import BadArguments, ToolSignature

_TRIAL_SECONDS = 30
_TRIAL = "import decimal; open('trial', 'w').close(); decimal.Decimal(6) * 7"


def _as_the_model_sees_it(code: str, timeout: PositiveFloat | None = None) -> None:
    """Runs Python code and gives what it prints and the value of its last expression.

    Nothing is kept between calls, and there is no network.

    Args:
        code: The program.
        timeout: Seconds after which to stop it.
    """


@functools.cache
def python_signature() -> ToolSignature:
    return ToolSignature(PYTHON, _as_the_model_sees_it, PYTHON)


class PythonTool:
    def __init__(self, settings: AgentSettings) -> None:
        """Raises InputError where the code cannot be isolated, unless the recipe accepts that."""
        self._settings = settings
        self._sandbox: Sandbox | None = None
        try:
            sandbox = Sandbox(settings.python_scratch_mib << 20)
            # With the default limits, so that tight ones are not taken for a lack of isolation.
            if fault := _trial(AgentSettings(), sandbox):
                raise NoIsolation(fault)
            self._sandbox = sandbox
        except NoIsolation as reason:
            if not settings.python_unisolated:
                raise InputError(
                    f"The python tool cannot isolate the model's code: {reason}. Install bubblewrap and allow it to "
                    f"make namespaces (docs/tools.md), or set {settings.key_of('python_unisolated')}: true to let "
                    "that code use your files and network."
                ) from None

    def check(self) -> None:
        """Raises InputError if the recipe's limits leave no room to run anything."""
        if fault := _trial(self._settings, self._sandbox):
            key = self._settings.key_of("python_memory_mib")
            raise InputError(f"The python tool cannot run even a trivial program: {fault}. Raise {key}.")

    def call(self, arguments: Mapping[str, Any], abandoned: Callable[[], bool]) -> ToolResult:
        settings, started = self._settings, time.monotonic()
        try:
            values = python_signature().check(arguments)
        except BadArguments as error:
            return failed(str(error))
        own_limit = min(values["timeout"] or settings.python_timeout, settings.python_timeout)
        limit = min(own_limit, settings.tool_timeout)
        execution = execute(values["code"], limit, settings, self._sandbox, abandoned)
        if execution.stop == "time" and limit < own_limit:
            return timed_out(limit)
        text, seconds = execution.output.rstrip("\n"), time.monotonic() - started
        if not execution.stop and not execution.code:
            return ToolResult(text or "(no output)", seconds=seconds)
        if execution.stop or execution.code != 1 or not text:  # else the text ends with a traceback
            text += f"\nError: {_fault(execution, limit, settings)}."
        return ToolResult(text.lstrip("\n"), failure="error", seconds=seconds)


def _trial(settings: AgentSettings, sandbox: Sandbox | None) -> str | None:
    """Why a trivial program fails, if it does."""
    execution = execute(_TRIAL, _TRIAL_SECONDS, settings, sandbox, lambda: False)
    lines = execution.output.splitlines()
    if lines[-1:] == ["42"]:
        return None
    return lines[-1].rstrip(".") if lines else _fault(execution, _TRIAL_SECONDS, settings)


def _fault(execution: Execution, seconds: float, settings: AgentSettings) -> str:
    if execution.stop:
        return {
            "time": f"the code was stopped after {seconds:g} s",
            "memory": f"the code was stopped for holding over {settings.python_memory_mib} MiB",
            "output": f"the code was stopped for printing over {settings.python_output_kib} KiB",
            "abandoned": "the call was cancelled",
            "start": "Python did not start",
        }[execution.stop]
    with contextlib.suppress(ValueError):
        return f"the code was ended by {signal.Signals(execution.code - 128).name}"
    return f"the code exited with {execution.code}"
