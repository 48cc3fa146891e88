"""The interface of an environment, and the runner that steps one for each episode."""

import time
from collections.abc import Callable, Container, Hashable
from concurrent import futures
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from mm_rl.data.row import Row
from mm_rl.errors import RowError
from mm_rl.runtime.functions import BackgroundLoop
from mm_rl.tools.calls import ToolResult, failed

_IDLE_WAIT_SECONDS = 0.05
_Group = TypeVar("_Group", bound=Hashable)


@dataclass(frozen=True)
class Step:
    observation: list[ToolResult]
    """The model reads each entry as one tool message."""
    reward: float = 0.0
    """Added to the verifiers' score of the episode."""
    done: bool = False


class Environment(Protocol):
    """Answers the turns of one episode. It runs beside the driver, so all ranks of a replica get the same steps."""

    @staticmethod
    def is_final(action: str) -> bool:
        """Whether this turn ends the episode without a step. The replica asks, which saves a wait for the driver."""

    async def reset(self, row: Row) -> None:
        """Comes before the first step. The first observation is the row's prompt."""

    async def step(self, action: str) -> Step:
        """`action` is the text of the model's turn, with its special tokens."""

    async def close(self) -> None: ...


@dataclass(frozen=True)
class _RunningStep(Generic[_Group]):
    episode: tuple[_Group, int]
    call: int
    future: futures.Future[Step]
    deadline: float


class EnvironmentRunner(Generic[_Group]):
    """Runs the environments of episodes, which are keyed by group and sample. A step that times out gives None."""

    def __init__(self, new_environment: Callable[[], Environment]) -> None:
        self._new_environment, self._loop = new_environment, BackgroundLoop("environments")
        self._environments: dict[tuple[_Group, int], Environment] = {}
        self._running: list[_RunningStep[_Group]] = []

    def start(
        self, episode: tuple[_Group, int], row: Callable[[], Row], action: str, seconds: float, call: int
    ) -> None:
        """Starts a step. `seconds` is the episode's remaining time. `call` counts the driver's engine calls."""
        future = futures.Future[Step]()
        try:
            if seconds > 0:
                new_row = None if episode in self._environments else row()
                if new_row:
                    self._environments[episode] = self._new_environment()
                future = self._loop.start(_step(self._environments[episode], new_row, action))
        except RowError as error:  # This node's copy of a row may be damaged although the worker's was not.
            future.set_result(Step([failed(str(error))]))
        self._running.append(_RunningStep(episode, call, future, time.monotonic() + seconds))

    def finished(self, wait: bool) -> dict[tuple[_Group, int], Step | None]:
        """The steps that are done or out of time. With `wait`, it waits a moment for the first."""
        if wait and self._running:
            futures.wait([step.future for step in self._running], _IDLE_WAIT_SECONDS, futures.FIRST_COMPLETED)
        now = time.monotonic()
        return self._take(lambda step: step.future.done() or step.deadline <= now)

    def started_until(self, call: int) -> dict[tuple[_Group, int], Step | None]:
        """Waits for the steps that were started up to this call."""
        return self._take(lambda step: step.call <= call)

    def keep_only(self, groups: Container[_Group]) -> None:
        """Cancels the steps and closes the environments of all other groups."""
        for step in self._running:
            if step.episode[0] not in groups:
                step.future.cancel()
        self._running = [step for step in self._running if step.episode[0] in groups]
        for episode in [episode for episode in self._environments if episode[0] not in groups]:
            self._loop.start(self._environments.pop(episode).close())

    def close(self) -> None:
        self.keep_only(())
        self._loop.close()

    def _take(self, is_due: Callable[[_RunningStep[_Group]], bool]) -> dict[tuple[_Group, int], Step | None]:
        taken: dict[tuple[_Group, int], Step | None] = {}
        for step in filter(is_due, self._running):
            try:
                taken[step.episode] = step.future.result(max(step.deadline - time.monotonic(), 0))
            except TimeoutError:
                step.future.cancel()
                taken[step.episode] = None
        self._running = [step for step in self._running if step.episode not in taken]
        return taken


async def _step(environment: Environment, new_row: Row | None, action: str) -> Step:
    if new_row:
        await environment.reset(new_row)
    return await environment.step(action)
