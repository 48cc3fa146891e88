"""The processes that run the tools written as functions, so that a hang or a crash costs one result."""

import base64
import contextlib
import pickle
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

from mm_rl.config.settings.agent import AgentSettings
from mm_rl.data.row import Row
from mm_rl.runtime.process import ChildProcess
from mm_rl.tools.calls import PYTHON, ToolCall, ToolResult, failed, timed_out
from mm_rl.tools.results import CHARACTERS_PER_TOKEN

_GROW_AFTER_SECONDS = 0.25
"""How long a call waits for a free process before another is started. Quick tools thus share one."""


class ToolProcess(ChildProcess):
    def __init__(self, settings: AgentSettings, folder: Path) -> None:
        super().__init__(folder, "mm_rl.tools.worker")
        self._settings = settings

    def load_tools(self) -> dict[str, dict[str, Any]]:
        """Waits until the tools are ready, and returns the schema of each by name."""
        entries = [entry for entry in self._settings.tools if entry != PYTHON]
        return self.load((entries, self._settings.result_tokens * CHARACTERS_PER_TOKEN), ", ".join(entries))


class ToolProcesses:
    """Gives each calling thread a process for the time of its call. A process dies with the thread that started it."""

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        self._folder = Path.cwd()
        self._changed = threading.Condition()
        self._all: set[ToolProcess] = set()
        self._idle: list[ToolProcess] = []
        self._waiting: deque[int] = deque()
        self._loading = 0
        self._last_loaded = 0.0
        self._closed = False

    def call(self, call: ToolCall, row: Row) -> ToolResult:
        request = call.name, pickle.dumps((call.arguments, row))
        while True:
            process, fresh = self._acquire()
            started = time.monotonic()
            try:
                process.send(request)
                break
            except OSError:
                ending = self._discard(process)
                if fresh:
                    return failed(f"the tool's process {ending}.")
                # It died while idle, which is not this call's fault.
        try:
            message = process.receive(started + self._settings.tool_timeout)
        except TimeoutError:
            self._discard(process)
            return timed_out(self._settings.tool_timeout)
        except (OSError, ValueError):
            return failed(f"the tool's process {self._discard(process)}.", time.monotonic() - started)
        seconds = time.monotonic() - started
        with self._changed:
            self._idle.append(process)
            self._changed.notify_all()
        if "error" in message:
            return failed(message["error"], seconds)
        return ToolResult(message["text"], tuple(map(base64.b64decode, message["images"])), seconds=seconds)

    def interrupt(self) -> None:
        """Makes every present and later call fail at once."""
        with self._changed:
            self._closed = True
            for process in self._all:
                process.interrupt()
            self._changed.notify_all()

    def stop(self) -> None:
        """Ends the processes. No call may be running."""
        for process in list(self._all):
            self._discard(process)

    def _acquire(self) -> tuple[ToolProcess, bool]:
        """A process, and whether it is new. First come, first served, or a starved call would start one in vain."""
        arrived = time.monotonic()
        with self._changed:
            self._waiting.append(ticket := threading.get_ident())
            try:
                while True:
                    if self._closed:
                        raise ConnectionError("the tools are closed")
                    if self._waiting[0] == ticket:
                        if self._idle:
                            return self._idle.pop(), False
                        if self._should_grow(arrived):
                            break
                    self._changed.wait(_GROW_AFTER_SECONDS / 2)
            finally:
                self._waiting.remove(ticket)
                self._changed.notify_all()
            process = ToolProcess(self._settings, self._folder)
            self._all.add(process)
            self._loading += 1
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._discard, process)
            try:
                process.load_tools()
            finally:
                with self._changed:
                    self._loading -= 1
                    self._last_loaded = time.monotonic()
            on_failure.pop_all()
        return process, True

    def _should_grow(self, arrived: float) -> bool:
        # The count at most doubles at a time, so that one slow call does not start a process for each that waits.
        waited = time.monotonic() - max(arrived, self._last_loaded)
        return not self._all or (waited >= _GROW_AFTER_SECONDS and 2 * self._loading < len(self._all))

    def _discard(self, process: ToolProcess) -> str:
        with self._changed:
            self._all.discard(process)
            self._changed.notify_all()
        return process.stop()
