"""Draws go in, graded groups come out. The replicas work in ticks of a few engine steps."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from mm_rl.algorithms.advantages import group_advantages
from mm_rl.cluster.worker_group import Pending
from mm_rl.config.schema import Config
from mm_rl.data.skips import Skip
from mm_rl.driver.preflight import RunContext
from mm_rl.driver.tool_calls import ToolCalls
from mm_rl.metrics import Metrics
from mm_rl.rewards.pool import RewardPool
from mm_rl.rewards.shaping import overlong_penalty
from mm_rl.rewards.verifier import Reward
from mm_rl.rollout.messages import GroupRequest, Sampled, StepInput, StepOutput, ToolReply
from mm_rl.tools.pool import ToolPool
from mm_rl.workers.rollout import RolloutGroup

_STEPS_PER_TICK = 8
_LONG_WAIT_SECONDS, _LONG_WAIT_SHARE = 5.0, 0.25


@dataclass(frozen=True)
class ScoredGroup:
    sampled: Sampled
    grades: list[Reward]
    rewards: list[float]
    """The scores with the length penalty. A response on which every verifier abstained has the others' mean."""

    @property
    def data_source(self) -> str:
        return self.sampled.attempts[0].data_source

    def advantages(self, divide_by_std: bool) -> np.ndarray:
        """As in TRL, a response without a score has no advantage, and no part in the others'."""
        scored, advantages = np.array([grade.is_scored for grade in self.grades]), np.zeros(len(self.grades))
        if scored.any():
            advantages[scored] = group_advantages(np.array(self.rewards)[scored].tolist(), divide_by_std)
        return advantages


Outcome = ScoredGroup | Skip
Pools = tuple[RewardPool, ToolPool]


@contextlib.contextmanager
def start_pools(config: Config, warn: Callable[[str], None]) -> Iterator[Pools]:
    """The reward and tool processes beside the driver."""
    with RewardPool(config.reward, warn) as rewards, ToolPool(config.agent) as tools:
        yield rewards, tools


class GradeWaits:
    """Times the driver's waits for grades, and warns once if they take much of a rollout."""

    def __init__(
        self, config: Config, warn: Callable[[str], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._config, self._warn, self._clock, self._warned = config, warn, clock, False
        self.restart()

    def restart(self) -> None:
        self.seconds, self._begun = 0.0, self._clock()

    def wait_for_any(self, grades: Sequence[Future[list[Reward]]]) -> None:
        # In short steps, so that the warning comes during a long wait and not after it.
        while not any(future.done() for future in grades):
            before = self._clock()
            futures.wait(grades, 1.0, futures.FIRST_COMPLETED)
            self.seconds += self._clock() - before
            elapsed = self._clock() - self._begun
            if not self._warned and self.seconds > max(_LONG_WAIT_SECONDS, _LONG_WAIT_SHARE * elapsed):
                self._warned = True
                self._warn(
                    f"The engines have waited for grades for {self.seconds:.0f} of this rollout's {elapsed:.0f} s "
                    f"(timing/grading_wait). {self._cure()}"
                )

    def _cure(self) -> str:
        run, reward = self._config.run, self._config.reward
        order = f" {run.key_of('reproducible')}: false lets them generate meanwhile." if run.reproducible else ""
        processes, concurrency = reward.key_of("cores"), reward.key_of("concurrency")
        return f"Raise {processes}, or {concurrency} for a judge or an `async` reward.{order}"


class RolloutScheduler:
    """Steps the engines, runs their tool calls and has their groups scored. `step` gives the finished iterations."""

    def __init__(
        self,
        context: RunContext,
        rollout: RolloutGroup,
        pools: Pools,
        warn: Callable[[str], None],
        step: Callable[[], int] = lambda: 0,
    ) -> None:
        config, (self._grader, tools) = context.config, pools
        self.rollout, self._tools, self._config = rollout, ToolCalls(tools, context.dataset, config.agent), config
        self.waits, self._step, self._needs = GradeWaits(config, warn), step, self._grader.needs
        self.upcoming: Sequence[GroupRequest] = ()
        """Whose rows the workers start to load when a batch ends."""
        self._ticks: deque[Pending[StepOutput]] = deque()
        self._tick, self._idle, self._gave_work = 0, False, False
        self._lag = -(-config.run.grading_lag // _STEPS_PER_TICK)
        self._generating: set[GroupRequest] = set()
        self._grading: list[tuple[int, Sampled, Future[list[Reward]]]] = []

    def advance(
        self, submit: Sequence[GroupRequest] = (), abort: Sequence[GroupRequest] = ()
    ) -> list[tuple[GroupRequest, Outcome]]:
        if abort := [draw for draw in abort if draw in self._generating]:
            self._generating.difference_update(abort)
            self._tools.keep_only(self._generating)
        self._generating.update(submit)
        self._send(StepInput(list(submit), list(abort), self._tool_replies(self._idle and not submit)))
        # A second tick is queued behind the running one, so that the workers never wait for the driver.
        if len(self._ticks) == 1 and self._generating:
            self._send(StepInput())

        ticks = self._ticks.popleft().result()
        self._tick += 1
        self._idle = all(tick.idle for tick in ticks) and not self._gave_work
        for request in (request for tick in ticks for request in tick.requests):
            if request.draw in self._generating:
                self._tools.start(request, self._tick)
        outcomes: list[tuple[GroupRequest, Outcome]] = []
        for draw, finished in (pair for tick in ticks for pair in tick.finished):
            if draw in self._generating:
                self._generating.remove(draw)
                if isinstance(finished, Sampled):
                    self._grade(finished)
                else:
                    outcomes.append((draw, finished))
        return outcomes + [(graded.sampled.draw, graded) for graded in self._due_grades()]

    def end_batch(self, abort: bool = True) -> Metrics:
        """Without `abort`, unfinished groups go on at the next `advance`."""
        if abort:
            self._tools.keep_only(())
            for _, _, future in self._grading:
                future.cancel()
            while self._ticks:
                self._ticks.popleft().result()
            self._generating, self._grading, self._idle, self._gave_work = set(), [], False, False
        return self.rollout.end_batch(self.upcoming, abort)

    def _send(self, work: StepInput) -> None:
        self._gave_work = bool(work.submit or work.replies)
        self._ticks.append(self.rollout.step(replace(work, needs=self._needs), _STEPS_PER_TICK))

    def _tool_replies(self, idle: bool) -> list[ToolReply]:
        if self._config.run.reproducible:
            return self._tools.made_until(self._tick - (0 if idle else self._lag))
        return self._tools.arrived(idle)

    def _grade(self, sampled: Sampled) -> None:
        step, steps = self._step(), self._config.run.iterations
        future = self._grader.submit([replace(attempt, step=step, max_steps=steps) for attempt in sampled.attempts])
        # The driver keeps a group until its iteration ends, and has no use for its images or token ids.
        kept = replace(sampled, attempts=[attempt.keeping(()) for attempt in sampled.attempts])
        self._grading.append((self._tick, kept, future))

    def _due_grades(self) -> list[ScoredGroup]:
        """With `guarantee_order`, those of groups that finished enough ticks ago; without, those that have arrived."""
        if self._config.run.reproducible:
            due = [self._tick - tick >= self._lag or not self._generating for tick, _, _ in self._grading]
        else:
            if self._grading and not self._generating:
                self.waits.wait_for_any([future for _, _, future in self._grading])
            due = [future.done() for _, _, future in self._grading]
        graded = []
        for _, sampled, future in itertools.compress(self._grading, due):
            self.waits.wait_for_any([future])
            graded.append(self._with_penalty(sampled, future.result()))
        self._grading = [entry for entry, taken in zip(self._grading, due, strict=True) if not taken]
        return graded

    def _with_penalty(self, sampled: Sampled, grades: list[Reward]) -> ScoredGroup:
        limit, settings = self._config.sampling.max_tokens, self._config.reward
        lengths = sampled.shape.response_lengths
        rewards = [grade.score + overlong_penalty(n, limit, settings) for grade, n in zip(grades, lengths, strict=True)]
        scored = [reward for reward, grade in zip(rewards, grades, strict=True) if grade.is_scored] or [0.0]
        mean = scored[0] if len(set(scored)) == 1 else fmean(scored)
        rewards = [reward if grade.is_scored else mean for reward, grade in zip(rewards, grades, strict=True)]
        return ScoredGroup(sampled, grades, rewards)
