"""Resets, steps and closes the environments of a run's episodes, beside the driver."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from mm_rl.config.settings.agent import AgentSettings
from mm_rl.data.row import Row
from mm_rl.envs.environment import Environment, Failure, Observation, Step
from mm_rl.envs.processes import EnvironmentProcesses, UserEnvironment
from mm_rl.envs.tool_calling import ToolEnvironment
from mm_rl.errors import InputError, RowError
from mm_rl.runtime.functions import BackgroundLoop
from mm_rl.tools.calls import failed
from mm_rl.tools.pool import ToolPool

_IDLE_WAIT_SECONDS = 0.05
_Group = TypeVar("_Group", bound=Hashable)
_UNEQUAL = Failure("error", "reset gave different observations for one seed; draw all randomness from `seed`")


@dataclass(frozen=True)
class _RunningStep(Generic[_Group]):
    episode: tuple[_Group, int]
    call: int
    future: futures.Future[Step]
    deadline: float


@dataclass(frozen=True)
class Opening:
    """How a group's environments were reset."""

    observation: Observation
    failures: dict[int, Failure]
    """By sample."""


class EnvironmentRunner(Generic[_Group]):
    """Runs the environments of episodes, which are keyed by group and sample. A step that times out gives None.

    `call` counts the driver's engine calls. What is taken by that count does not depend on the clock.
    """

    def __init__(self, new_environment: Callable[[], Environment], most_episodes: float = math.inf) -> None:
        self._new_environment, self._most_episodes = new_environment, most_episodes
        self._loop = BackgroundLoop("environments")
        self._environments: dict[tuple[_Group, int], Environment] = {}
        self._failed: dict[tuple[_Group, int], Failure] = {}
        self._queued: dict[_Group, tuple[Callable[[], Row], int, int]] = {}
        self._opening: dict[_Group, tuple[int, futures.Future[Opening]]] = {}
        self._running: list[_RunningStep[_Group]] = []

    def enqueue(self, group: _Group, row: Callable[[], Row], seed: int, samples: int) -> None:
        """Asks for a group's first observation. Without that, each environment is reset before its first step."""
        if samples > self._most_episodes:
            key = AgentSettings.key_of("parallel_episodes")
            raise InputError(f"A group's {samples} episodes are open together. Raise {key} to at least that.")
        self._queued[group] = row, seed, samples

    def admit(self, call: int) -> None:
        """Starts to reset the enqueued groups for which there is room, in order."""
        while self._queued:
            group = next(iter(self._queued))
            if len(self._environments) + self._queued[group][2] > self._most_episodes:
                return
            row, seed, samples = self._queued.pop(group)
            environments = [self._new_environment() for _ in range(samples)]
            self._environments |= {(group, sample): one for sample, one in enumerate(environments)}
            self._opening[group] = call, self._loop.start(_open(environments, row, seed))

    def opened(self, until: int | None = None) -> dict[_Group, Observation]:
        """The first observations that are ready. With `until`, it waits for those begun up to that call instead."""
        observations = {}
        for group, (call, future) in list(self._opening.items()):
            if future.done() if until is None else call <= until:
                opening = self._opening.pop(group)[1].result()
                # Such an episode plays one turn and then fails, so that the engines see only whole groups.
                self._failed |= {(group, sample): failure for sample, failure in opening.failures.items()}
                observations[group] = opening.observation
        return observations

    def open_alone(self, row: Row, seed: int, samples: int) -> Opening:
        """Resets so many environments and closes them, for a check outside a run."""

        async def open_and_close() -> Opening:
            environments = [self._new_environment() for _ in range(int(min(samples, self._most_episodes)))]
            try:
                return await _open(environments, lambda: row, seed)
            finally:
                await asyncio.gather(*(environment.close() for environment in environments))

        return self._loop.start(open_and_close()).result()

    def start(
        self, episode: tuple[_Group, int], row: Callable[[], Row], action: str, seconds: float, call: int
    ) -> None:
        """Starts a step. `seconds` is the episode's remaining time."""
        future = futures.Future[Step]()
        try:
            if failure := self._failed.get(episode):
                future.set_result(Step(Observation(), done=True, failure=failure))
            elif seconds > 0:
                new_row = None if episode in self._environments else row()
                if new_row:
                    self._environments[episode] = self._new_environment()
                future = self._loop.start(_step(self._environments[episode], new_row, action))
        except RowError as error:  # This node's copy of a row may be damaged although the worker's was not.
            future.set_result(Step([failed(str(error))]))
        self._running.append(_RunningStep(episode, call, future, time.monotonic() + seconds))

    def finished(self, wait: bool) -> dict[tuple[_Group, int], Step | None]:
        """The steps that are done or out of time. With `wait`, it waits a moment for the first step or reset."""
        if wait:
            pending: list[futures.Future[Any]] = [step.future for step in self._running]
            pending += [future for _, future in self._opening.values()]
            futures.wait(pending, _IDLE_WAIT_SECONDS, futures.FIRST_COMPLETED)
        now = time.monotonic()
        return self._take(lambda step: step.future.done() or step.deadline <= now)

    def started_until(self, call: int) -> dict[tuple[_Group, int], Step | None]:
        """Waits for the steps that were started up to this call."""
        return self._take(lambda step: step.call <= call)

    def keep_only(self, groups: Container[_Group]) -> None:
        """Cancels the resets and steps, and closes the environments, of all other groups."""
        self._queued = {group: entry for group, entry in self._queued.items() if group in groups}
        for group in [group for group in self._opening if group not in groups]:
            self._opening.pop(group)[1].cancel()
        for step in self._running:
            if step.episode[0] not in groups:
                step.future.cancel()
        self._running = [step for step in self._running if step.episode[0] in groups]
        for episode in [episode for episode in self._environments if episode[0] not in groups]:
            self._close(episode)

    def close(self) -> None:
        """Returns when every environment is closed."""
        self.keep_only(())
        self._loop.close()

    def _close(self, episode: tuple[_Group, int]) -> None:
        self._failed.pop(episode, None)
        if environment := self._environments.pop(episode, None):
            self._loop.start(environment.close())

    def _take(self, is_due: Callable[[_RunningStep[_Group]], bool]) -> dict[tuple[_Group, int], Step | None]:
        taken: dict[tuple[_Group, int], Step | None] = {}
        for step in filter(is_due, self._running):
            try:
                result = step.future.result(max(step.deadline - time.monotonic(), 0))
            except TimeoutError:
                step.future.cancel()
                result = None
            taken[step.episode] = result
            if result is None or result.done:
                self._close(step.episode)
        self._running = [step for step in self._running if step.episode not in taken]
        return taken


@contextlib.contextmanager
def start_environments(settings: AgentSettings, warn: Callable[[str], None]) -> Iterator[EnvironmentRunner[Any]]:
    """The runner of the recipe's environment, or else of its tools."""
    with contextlib.ExitStack() as stack:
        if settings.environment:
            processes = stack.enter_context(contextlib.closing(EnvironmentProcesses(settings, warn)))
            runner = EnvironmentRunner[Any](lambda: UserEnvironment(processes), settings.parallel_episodes)
            stack.callback(runner.close)
            stack.callback(processes.interrupt_all)
        else:
            tools = stack.enter_context(ToolPool(settings))
            runner = EnvironmentRunner[Any](lambda: ToolEnvironment(tools))
            stack.callback(runner.close)
        yield runner


async def _open(environments: Sequence[Environment], read_row: Callable[[], Row], seed: int) -> Opening:
    """The group's observation is the commonest. An episode with another fails, since its prompt would be wrong."""
    try:
        row = read_row()
    except RowError as error:  # The worker skips the row, unless only this node's copy is damaged.
        return Opening(Observation(), dict.fromkeys(range(len(environments)), Failure("error", str(error))))
    firsts = await asyncio.gather(*(environment.reset(row, seed) for environment in environments))
    counts = Counter(first for first in firsts if isinstance(first, Observation))
    shared = max(counts, key=counts.__getitem__, default=Observation())
    failures = {
        n: first if isinstance(first, Failure) else _UNEQUAL for n, first in enumerate(firsts) if first != shared
    }
    return Opening(shared, failures)


async def _step(environment: Environment, new_row: Row | None, action: str) -> Step:
    if new_row:
        await environment.reset(new_row, 0)
    return await environment.step(action)
