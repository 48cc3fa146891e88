"""A user's environment, played in one process per episode, so that a hang or a crash costs that episode alone."""

import asyncio
import base64
import contextlib
import difflib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from mm_rl.config.settings.agent import GYMNASIUM, AgentSettings
from mm_rl.data.row import Row
from mm_rl.envs.environment import Failure, Observation, Step
from mm_rl.errors import InputError, RunError
from mm_rl.runtime.forks import Fork, ForkServer
from mm_rl.runtime.functions import describe, split_name
from mm_rl.tools.results import CHARACTERS_PER_TOKEN

_MOST_WARNINGS = 10


def check_name(settings: AgentSettings) -> None:
    """Runs none of the user's code. Raises InputError if the recipe's environment names no file and class."""
    name, key = settings.environment, settings.key_of("environment")
    if name is None or name == GYMNASIUM:
        return
    if name.endswith((".py", ".py:")):
        raise InputError(f"{key}: {name!r} names no class. Write {name.removesuffix(':')}:Class.")
    if not (target := split_name(name)):
        guess = f" Did you mean {GYMNASIUM!r}?" if difflib.get_close_matches(name.lower(), [GYMNASIUM], 1, 0.5) else ""
        raise InputError(f"{key}: there is no environment {name!r}. Use `file.py:Class` or `{GYMNASIUM}`.{guess}")
    if not target[0].is_file():
        raise InputError(f"{key}: there is no file {target[0].absolute()}. Paths start at the working directory.")


class EnvironmentProcesses:
    """Lends a process to each episode. A process whose episode ends in order serves a later one."""

    def __init__(self, settings: AgentSettings, warn: Callable[[str], None]) -> None:
        """Raises InputError if the class does not load, and RunError if loading it hangs or crashes."""
        check_name(settings)
        self.settings, self._warn, self._folder = settings, warn, Path.cwd()
        # All calls to the server come from one thread, with which the server would die.
        self._thread = ThreadPoolExecutor(1, "environment server")
        self._server: ForkServer | None = None
        self._forks: set[Fork] = set()
        self._idle: list[Fork] = []
        self._places = asyncio.Semaphore(settings.parallel_episodes)
        self._warned: set[str] = set()
        self.interrupted = False
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._thread.submit(self._start_server).result()
            on_failure.pop_all()

    async def acquire(self) -> Fork:
        await self._places.acquire()
        try:
            while self._idle:
                if (fork := self._idle.pop()).is_idle():
                    return fork
                await self.stop(fork)
                fork.close()
            return await asyncio.wrap_future(self._thread.submit(self._fork))
        except BaseException:
            self._places.release()
            raise

    async def release(self, fork: Fork, reusable: bool) -> None:
        if reusable:
            self._idle.append(fork)
        else:
            await self.stop(fork)
            fork.close()
        self._places.release()

    async def stop(self, fork: Fork) -> str:
        """Kills the process, and says how it ended."""
        return await asyncio.wrap_future(self._thread.submit(self._stop, fork))

    def interrupt(self, fork: Fork) -> None:
        """Makes the process's present and later `reset` and `step` raise. Its `close` still runs."""
        self._thread.submit(fork.server.interrupt_fork, fork)

    def interrupt_all(self) -> None:
        """Comes before the last environments are closed, so that none has to finish its step first."""
        self.interrupted = True
        for fork in self._thread.submit(list, self._forks).result():
            self.interrupt(fork)

    def warn_once(self, text: str) -> None:
        if text not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(text)
            self._warn(text)

    def close(self) -> None:
        """Ends the processes. Their environments must be closed first."""

        def stop_all() -> None:
            for fork in list(self._forks):
                self._stop(fork)
                fork.close()
            if self._server:
                self._server.stop()

        self._thread.submit(stop_all).result()
        self._thread.shutdown()

    def _start_server(self) -> ForkServer:
        settings = self.settings
        if self._server:
            self._server.stop()
        self._server = ForkServer(self._folder, "mm_rl.envs.worker")
        request = settings.environment, settings.environment_kwargs, settings.result_tokens * CHARACTERS_PER_TOKEN
        self._server.load(request, str(settings.environment))
        return self._server

    def _fork(self) -> Fork:
        assert self._server
        try:
            fork = self._server.fork()
        except (ConnectionError, TimeoutError):  # The kernel may have killed the server for memory.
            fork = self._start_server().fork()
        self._forks.add(fork)
        return fork

    def _stop(self, fork: Fork) -> str:
        self._forks.discard(fork)
        try:
            return fork.server.stop_fork(fork)
        except OSError:
            return "was ended with its parent"


class UserEnvironment:
    """One episode of the recipe's class. No method raises: a step says how it failed, and so do all later ones."""

    def __init__(self, processes: EnvironmentProcesses) -> None:
        self._processes, self._timeout = processes, processes.settings.environment_timeout
        self._fork: Fork | None = None
        self._failure: Failure | None = None
        self._playing: asyncio.Task[Step] | None = None
        self._answer: asyncio.Task[dict[str, Any]] | None = None
        self._closing = self._gone = False

    async def reset(self, row: Row, seed: int) -> Observation | Failure:
        first = await self._shielded("reset", row, seed)
        assert isinstance(first.observation, Observation)
        return first.failure or first.observation

    async def step(self, action: str) -> Step:
        return await self._shielded("step", action)

    async def close(self) -> None:
        self._closing = True
        if self._playing:
            await self._playing
        if not (fork := self._fork):
            return
        self._fork, failure = None, None
        if not self._gone:
            assert self._answer
            # A call that was out of time has been interrupted, and must return first.
            await asyncio.wait([self._answer], timeout=self._timeout)
            if not self._answer.done():
                failure = Failure("timeout", "close was not called, because the call before it cannot be interrupted")
            elif isinstance(closed := await self._call(fork, "close"), Failure):
                failure = closed
        if failure:
            self._processes.warn_once(f"An environment's process is killed: {failure.detail}.")
        if self._answer and self._answer.cancel():
            await asyncio.wait([self._answer])
        await self._processes.release(fork, reusable=not (failure or self._failure))

    async def _shielded(self, method: str, *arguments: Any) -> Step:
        """A cancelled call is left to finish, so that `close` finds the environment in a state that it knows."""
        self._playing = asyncio.create_task(self._play(method, *arguments))
        return await asyncio.shield(self._playing)

    async def _play(self, method: str, *arguments: Any) -> Step:
        if not (self._fork or self._failure):
            try:
                fork = await self._processes.acquire()
                if self._closing or self._processes.interrupted:
                    await self._processes.release(fork, reusable=True)
                    raise RunError("the episode was abandoned")
                self._fork = fork
            except (OSError, InputError, RunError) as error:
                self._failure = Failure("error", f"no process could be started: {describe(error)}")
        started = time.monotonic()
        if self._fork and not self._failure:
            if isinstance(answer := await self._call(self._fork, method, *arguments), dict):
                parts = tuple(base64.b64decode(one) if kind == "image" else one for kind, one in answer.pop("parts"))
                return Step(Observation(parts, time.monotonic() - started), **answer)
            self._failure = answer
        return Step(Observation(seconds=time.monotonic() - started), done=True, failure=self._failure)

    async def _call(self, fork: Fork, method: str, *arguments: Any) -> dict[str, Any] | Failure:
        async def ask() -> dict[str, Any]:
            try:
                return await fork.ask((method, arguments))
            except (OSError, ValueError):
                self._gone = True
                return {"ending": await self._processes.stop(fork)}

        self._answer = asyncio.create_task(ask())
        await asyncio.wait([self._answer], timeout=self._timeout)
        if not self._answer.done():
            self._processes.interrupt(fork)
            key = self._processes.settings.key_of("environment_timeout")
            return Failure("timeout", f"{method} took longer than {key} ({self._timeout:g} s)")
        if "ending" in (answer := self._answer.result()):
            return Failure("error", f"the process {answer['ending']} during {method}")
        return Failure("error", f"{method} raised {answer['error']}") if "error" in answer else answer
