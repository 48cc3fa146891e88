"""The one agent that the service keeps loaded, in a process of its own so that the service outlives its faults."""

import contextlib
import math
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from mm_rl.errors import InputError, RunError
from mm_rl.runtime.process import ChildProcess

_LEAVING_SECONDS = 30


class AgentHost:
    def __init__(self, program: str = "mm_rl.service.agent_program") -> None:
        self._program = program
        # One thread: the calls take turns, and the process lives as long as the thread that started it.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="agent")
        self._process: ChildProcess | None = None
        self._answering = threading.Event()

    def invoke(self, question: dict[str, Any]) -> Future[dict[str, Any]]:
        """The future fails with InputError or RunError."""
        return self._thread.submit(self._invoke, question)

    def release(self) -> Future[None]:
        """Frees the devices, after the calls that came first."""
        return self._thread.submit(self._release)

    def close(self) -> None:
        """Does not wait for an answer. The caller has cancelled the futures of calls that have not begun."""
        if self._answering.is_set() and (process := self._process):
            process.interrupt()
        self.release()
        self._thread.shutdown()

    def _invoke(self, question: dict[str, Any]) -> dict[str, Any]:
        self._answering.set()
        try:
            # Twice, for a process that has died while idle.
            for _ in range(2):
                process = self._process = self._process or ChildProcess(Path.cwd(), self._program)
                with contextlib.suppress(OSError):
                    process.send(question)
                    break
                self._release()
            message = process.receive(math.inf)  # the recipe's own limits bound an episode
        except OSError:
            self._process = None
            raise RunError(f"The agent's process {process.stop()}. The next call starts it again.") from None
        finally:
            self._answering.clear()
        if "bad_input" in message:
            raise InputError(message["bad_input"])
        if "fault" in message:
            self._release()
            raise RunError(message["fault"])
        return dict(message["answer"])

    def _release(self) -> None:
        if process := self._process:
            self._process = None
            # Asked first, so that it ends its workers and clears up after them.
            with contextlib.suppress(OSError):
                process.send(None)
                process.receive(time.monotonic() + _LEAVING_SECONDS)
            process.stop()
