"""Draws go in, graded groups come out. The replicas work in ticks of a few engine steps."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from mm_rl.cluster.worker_group import WorkerGroup
from mm_rl.config.schema import Config
from mm_rl.data.skips import Skip
from mm_rl.rewards.grade import Grade
from mm_rl.rewards.pool import GradingPool
from mm_rl.rewards.shaping import overlong_penalty
from mm_rl.rollout.messages import Draw, Sampled

_STEPS_PER_TICK = 8


@dataclass(frozen=True)
class Graded:
    sampled: Sampled
    grades: list[Grade]
    rewards: list[float]
    """The scores with the length penalty."""

    @property
    def data_source(self) -> str:
        return self.sampled.attempts[0].data_source


Outcome = Graded | Skip


class Sampling:
    """For one turn of the engine. Draws must be admitted in rising order of their numbers."""

    def __init__(self, workers: WorkerGroup, grader: GradingPool, config: Config) -> None:
        self._workers, self._grader, self._config = workers, grader, config
        self._ticks: deque[list[Any]] = deque()
        self._tick = 0
        self._generating: set[int] = set()
        self._grading: deque[tuple[int, Sampled, Future[list[Grade]]]] = deque()

    def advance(self, admit: Sequence[Draw] = (), abort_from: int | None = None) -> list[tuple[Draw, Outcome]]:
        if abort_from is not None:
            self._generating = {number for number in self._generating if number < abort_from}
        self._generating.update(draw.number for draw in admit)
        self._send(admit, abort_from)
        # A second tick is queued behind the running one, so that the workers never wait for the driver.
        if len(self._ticks) == 1 and self._generating:
            self._send((), None)

        outcomes: list[tuple[Draw, Outcome]] = []
        self._tick += 1
        for finished in (item for items in self._workers.wait(self._ticks.popleft()) for item in items):
            draw = finished.draw if isinstance(finished, Sampled) else finished[0]
            if draw.number in self._generating:
                self._generating.remove(draw.number)
                if isinstance(finished, Sampled):
                    self._grading.append((self._tick, finished, self._grader.submit(finished.attempts)))
                else:
                    outcomes.append(finished)
        while self._grading and self._is_due(*self._grading[0]):
            _, sampled, future = self._grading.popleft()
            outcomes.append((sampled.draw, self._with_penalty(sampled, future.result())))
        return outcomes

    def finish(self) -> None:
        while self._ticks:
            self._workers.wait(self._ticks.popleft())

    def _send(self, admit: Sequence[Draw], abort_from: int | None) -> None:
        layout = self._config.layout

        def arguments(rank: int) -> tuple[Any, ...]:
            own = [draw for draw in admit if draw.replica(layout) == rank // layout.engine_tp]
            return own, abort_from, _STEPS_PER_TICK

        self._ticks.append(self._workers.send_each("advance", arguments))

    def _is_due(self, tick: int, _: Sampled, future: Future[list[Grade]]) -> bool:
        if not self._generating:
            return True
        run = self._config.run
        return (self._tick - tick) * _STEPS_PER_TICK >= run.grading_lag if run.reproducible else future.done()

    def _with_penalty(self, sampled: Sampled, grades: list[Grade]) -> Graded:
        limit, settings = self._config.sampling.max_tokens, self._config.reward
        lengths = sampled.shape.response_lengths
        rewards = [grade.score + overlong_penalty(n, limit, settings) for grade, n in zip(grades, lengths, strict=True)]
        return Graded(sampled, grades, rewards)
