"""Queues of calls to verifiers, served by processes that are replaced when they hang or crash."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mm_rl.config.settings.reward import RewardSettings
from mm_rl.rewards.verifier import Failure, Result, Traits, VerifierResult
from mm_rl.runtime.process import ChildProcess

_CHUNK = 32
"""Calls sent at once: each exchange waits for the GIL, which a busy trainer gives up only every 5 ms."""


class RewardProcess(ChildProcess):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, "mm_rl.rewards.worker")

    def load_verifiers(self, names: Sequence[str], settings: RewardSettings, width: int = 0) -> dict[str, Traits]:
        """Waits until the process has these verifiers ready. With a `width`, it runs that many calls at once."""
        loaded = self.load((list(names), settings, width), ", ".join(names))
        return {name: Traits(**traits) for name, traits in loaded.items()}


@dataclass(slots=True)
class Call:
    """One verifier, on one response or one group."""

    name: str
    samples: bytes
    """Pickled per call, so that a verifier that edits its arguments cannot affect the next."""
    size: int
    seconds: float
    done: Callable[[list[Result]], None]
    is_cancelled: Callable[[], bool]
    alone: bool = False
    """A process was lost while it held this call and others, so the call is repeated with none beside it."""

    @property
    def request(self) -> tuple[int, str, bytes, float]:
        return id(self), self.name, self.samples, self.seconds

    def answer(self, message: dict[str, Any]) -> None:
        if "failure" in message:
            self.done([Failure(**message["failure"])] * self.size)
        else:
            self.done([Failure(**each) if "kind" in each else VerifierResult(**each) for each in message["results"]])

    def lose(self, error: OSError, process: RewardProcess) -> None:
        if isinstance(error, TimeoutError):
            failure = Failure.late(self.seconds)
        else:
            failure = Failure("error", f"the reward process {process.stop()}", "apart")
        self.done([failure] * self.size)


class CallQueue(ABC):
    """Each process has one thread, which sends it calls, enforces their deadlines and replaces it."""

    def __init__(
        self,
        names: Sequence[str],
        settings: RewardSettings,
        folder: Path,
        loaded: Callable[[dict[str, Traits]], None],
        failed: Callable[[Exception], None],
    ) -> None:
        self._names, self._settings, self._folder, self._loaded, self._failed = names, settings, folder, loaded, failed
        self._changed = threading.Condition()
        self._queue: deque[Call] = deque()
        self._processes: set[RewardProcess] = set()
        self._ended = False
        count = math.ceil(settings.cores)
        self._threads = [threading.Thread(target=self._serve, name="scoring", daemon=True) for _ in range(count)]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def put(self, calls: Sequence[Call], first: bool = False) -> None:
        with self._changed:
            if first:
                self._queue.extendleft(reversed(calls))
            else:
                self._queue.extend(calls)
            self._changed.notify_all()

    def end(self) -> None:
        with self._changed:
            self._ended = True
            for process in self._processes:
                process.interrupt()
            self._changed.notify_all()

    def join(self) -> None:
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    @property
    def _width(self) -> int:
        """The responses that one process scores concurrently; 0 if it runs one call after another."""
        return 0

    @abstractmethod
    def _feed(self, process: RewardProcess) -> None:
        """Returns when the process has failed or the queue has ended."""

    def _serve(self) -> None:
        try:
            while not self._ended:
                self._use(RewardProcess(self._folder))
        except Exception as error:  # whoever waits for a reward must hear of it
            if not self._ended:
                self._failed(error)

    def _use(self, process: RewardProcess) -> None:
        try:
            with self._changed:
                if self._ended:
                    return
                self._processes.add(process)
            self._loaded(process.load_verifiers(self._names, self._settings, self._width))
            self._feed(process)
        finally:
            with self._changed:
                self._processes.discard(process)
            process.stop()

    def _take(self, room: int, idle: bool = True) -> list[Call]:
        """This thread's part of the queue, up to about `room` responses. An idle thread waits for a call."""
        calls: list[Call] = []
        with self._changed:
            while not self._ended:
                most = math.ceil(len(self._queue) / len(self._threads))
                while self._queue and room > 0 and len(calls) < most:
                    if self._queue[0].alone and (calls or not idle):
                        break
                    if not (call := self._queue.popleft()).is_cancelled():
                        calls.append(call)
                        room = 0 if call.alone else room - call.size
                if calls or not idle:
                    break
                self._changed.wait()
        return calls


class SerialQueue(CallQueue):
    """The queue for verifiers that compute. A call's time runs from the end of the call before it."""

    def _feed(self, process: RewardProcess) -> None:
        while calls := self._take(_CHUNK):
            try:
                process.send([call.request for call in calls])
            except OSError:  # it died while idle, which is no call's fault
                return self.put(calls, first=True)
            for position, call in enumerate(calls):
                try:
                    message = process.receive(time.monotonic() + call.seconds)
                except (TimeoutError, ConnectionError) as error:
                    self.put(calls[position + 1 :], first=True)
                    return call.lose(error, process)
                call.answer(message)


class ConcurrentQueue(CallQueue):
    """The queue for verifiers that wait. The process enforces deadlines, and sends empty heartbeat messages."""

    @property
    def _width(self) -> int:
        return math.ceil(self._settings.concurrency / len(self._threads))

    def _feed(self, process: RewardProcess) -> None:
        running: dict[int, Call] = {}
        while not self._ended:
            room = self._width - sum(self._width if call.alone else call.size for call in running.values())
            new = self._take(room, idle=not running)
            try:
                if new:
                    process.send([call.request for call in new])
                running |= {id(call): call for call in new}
                new = []
                seconds = max((call.seconds for call in running.values()), default=0)
                message = process.receive(time.monotonic() + seconds)
            except OSError as error:
                if len(running) == 1:
                    running.popitem()[1].lose(error, process)
                for call in running.values():
                    call.alone = True
                return self.put([*running.values(), *new], first=True)
            if message:
                running.pop(message["id"]).answer(message)
