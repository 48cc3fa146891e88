"""Takes requests for groups and returns scored groups."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import numpy as np

from mm_rl.algorithms.advantages import TurnRewards
from mm_rl.config.schema import Config
from mm_rl.config.settings.reward import ENVIRONMENT
from mm_rl.data.row import Row
from mm_rl.data.skips import Skip
from mm_rl.driver.preflight import RunContext
from mm_rl.driver.stepping import Independent, Lockstep, Stepper, steps_per_call
from mm_rl.envs.runner import EnvironmentRunner, start_environments
from mm_rl.metrics import Metrics
from mm_rl.rewards.pool import RewardPool
from mm_rl.rewards.shaping import overlong_penalty
from mm_rl.rewards.verifier import Reward
from mm_rl.rollout.messages import Action, GroupRequest, Sampled, StepInput
from mm_rl.workers.rollout import RolloutGroup

_LONG_WAIT_SECONDS, _LONG_WAIT_FRACTION = 5.0, 0.25


@dataclass(frozen=True)
class ScoredGroup:
    sampled: Sampled
    results: list[Reward]
    """What the verifiers gave for each response."""
    rewards: list[float]
    """With the length penalty. A response without any score has the others' mean."""
    turns: Sequence[TurnRewards] = ()
    """With an environment, one for each response."""

    @property
    def data_source(self) -> str:
        return self.sampled.reward_inputs[0].data_source

    @property
    def scored_rewards(self) -> list[float]:
        """The rewards, with NaN for a response without any score."""
        return [value if own.is_scored else np.nan for value, own in zip(self.rewards, self.results, strict=True)]


Outcome = ScoredGroup | Skip
Pools = tuple[RewardPool, EnvironmentRunner[GroupRequest]]


@contextlib.contextmanager
def start_pools(config: Config, warn: Callable[[str], None]) -> Iterator[Pools]:
    """The reward processes, the tools and the environments, all beside the driver."""
    with RewardPool(config.reward, warn) as rewards, start_environments(config.agent, warn) as environments:
        yield rewards, environments


class RewardWaits:
    """Times the driver's waits for rewards, and warns once if they take much of a rollout."""

    def __init__(
        self, config: Config, warn: Callable[[str], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._config, self._warn, self._clock, self._warned = config, warn, clock, False
        self.restart()

    def restart(self) -> None:
        self.seconds, self._begun = 0.0, self._clock()

    def wait_for_any(self, results: Sequence[Future[list[Reward]]]) -> None:
        # In short steps, so that the warning comes during a long wait and not after it.
        while not any(future.done() for future in results):
            before = self._clock()
            futures.wait(results, 1.0, futures.FIRST_COMPLETED)
            self.seconds += self._clock() - before
            elapsed = self._clock() - self._begun
            if not self._warned and self.seconds > max(_LONG_WAIT_SECONDS, _LONG_WAIT_FRACTION * elapsed):
                self._warned = True
                self._warn(
                    f"The engines have waited for rewards for {self.seconds:.0f} of this rollout's {elapsed:.0f} s "
                    f"(timing/reward_wait). {self._cure()}"
                )

    def _cure(self) -> str:
        run, reward = self._config.run, self._config.reward
        order = f" {run.key_of('reproducible')}: false lets them generate meanwhile." if run.reproducible else ""
        processes, concurrency = reward.key_of("cores"), reward.key_of("concurrency")
        return f"Raise {processes}, or {concurrency} for a judge or an `async` reward.{order}"


class RolloutScheduler:
    """Steps the engines and the environments, and has the groups scored. `step` gives the finished iterations."""

    def __init__(
        self,
        context: RunContext,
        rollout: RolloutGroup,
        pools: Pools,
        warn: Callable[[str], None],
        step: Callable[[], int] = lambda: 0,
    ) -> None:
        config, (self._rewards, self._environments) = context.config, pools
        self.rollout, self._context, self._config = rollout, context, config
        self.waits, self._step, self._needs = RewardWaits(config, warn), step, self._rewards.needs
        self.upcoming: Sequence[GroupRequest] = ()
        """The requests whose rows the workers start to load when a batch ends."""
        self._stepper: Stepper = Lockstep(rollout) if config.run.reproducible else Independent(rollout)
        self._calls, self._lag = 0, -(-config.run.reward_lag // steps_per_call(rollout.config.layout))
        self._generating: set[GroupRequest] = set()
        self._scoring: list[tuple[int, Sampled, Future[list[Reward]]]] = []

    def advance(
        self, submit: Sequence[GroupRequest] = (), abort: Sequence[GroupRequest] = ()
    ) -> list[tuple[GroupRequest, Outcome]]:
        """Runs one call of engine steps, and returns the groups that are scored or skipped by then."""
        abort = [request for request in abort if request in self._generating]
        self._generating.difference_update(abort)
        self._environments.keep_only(self._generating)
        self._generating.update(submit)
        outputs = self._stepper.advance(self._work(list(submit), abort), bool(self._generating))
        self._calls += 1
        for action in (action for output in outputs for action in output.actions):
            if action.request in self._generating:
                self._start_step(action)
        outcomes: list[tuple[GroupRequest, Outcome]] = []
        for request, finished in (pair for output in outputs for pair in output.finished):
            if request in self._generating:
                self._generating.remove(request)
                if isinstance(finished, Sampled):
                    self._score(finished)
                else:
                    outcomes.append((request, finished))
        return outcomes + [(group.sampled.request, group) for group in self._due_groups()]

    def end_batch(self, abort: bool = True) -> Metrics:
        """Without `abort`, unfinished groups go on at the next `advance`."""
        if abort:
            self._environments.keep_only(())
            for _, _, future in self._scoring:
                future.cancel()
            self._stepper.drain()
            self._generating, self._scoring = set(), []
        return self.rollout.end_batch(self.upcoming, abort)

    def _work(self, submit: list[GroupRequest], abort: list[GroupRequest]) -> StepInput:
        """The next call's input. With a user's environment, a group is submitted once it has its first observation."""
        environments = self._environments
        if self._config.agent.environment:
            for request in submit:
                environments.enqueue(request, partial(self._row, request), request.environment_seed, request.samples)
            environments.admit(self._calls)
            submit = []
        idle = self._stepper.idle and not submit
        if self._config.run.reproducible:
            call = self._calls - (0 if idle else self._lag)
            replies, observations = environments.started_until(call), environments.opened(call)
        else:
            replies, observations = environments.finished(wait=idle), environments.opened()
        return StepInput([*submit, *observations], abort, replies, self._needs, observations)

    def _row(self, request: GroupRequest) -> Row:
        return request.given_row or self._context.dataset.rows(request.validation)[request.row]

    def _start_step(self, action: Action) -> None:
        request, seconds = action.request, self._config.agent.episode_timeout - action.age
        row = partial(self._row, request)
        self._environments.start((request, action.sample), row, action.text, seconds, self._calls)

    def _score(self, sampled: Sampled) -> None:
        step, steps = self._step(), self._config.run.iterations
        for one in sampled.reward_inputs:
            one.step, one.max_steps = step, steps
        future = self._rewards.submit(sampled.reward_inputs)
        # The driver keeps a group until its iteration ends, and has no use for its images or token ids.
        if self._needs:
            sampled = replace(sampled, reward_inputs=[one.keeping(()) for one in sampled.reward_inputs])
        self._scoring.append((self._calls, sampled, future))

    def _due_groups(self) -> list[ScoredGroup]:
        """With `guarantee_order`, the groups that finished enough calls ago; without, those whose rewards are in."""
        if self._config.run.reproducible:
            due = [self._calls - call >= self._lag or not self._generating for call, _, _ in self._scoring]
        else:
            if self._scoring and not self._generating:
                self.waits.wait_for_any([future for _, _, future in self._scoring])
            due = [future.done() for _, _, future in self._scoring]
        groups = []
        for _, sampled, future in itertools.compress(self._scoring, due):
            self.waits.wait_for_any([future])
            groups.append(self._with_rewards(sampled, future.result()))
        self._scoring = [entry for entry, taken in zip(self._scoring, due, strict=True) if not taken]
        return groups

    def _with_rewards(self, sampled: Sampled, results: list[Reward]) -> ScoredGroup:
        limit, settings = self._config.sampling.max_tokens, self._config.reward
        lengths = sampled.shape.response_lengths
        rewards = [one.score + overlong_penalty(n, limit, settings) for one, n in zip(results, lengths, strict=True)]
        scored = [reward for reward, result in zip(rewards, results, strict=True) if result.is_scored]
        if len(scored) < len(rewards):
            mean = scored[0] if len(set(scored)) == 1 else fmean(scored or [0.0])
            rewards = [reward if result.is_scored else mean for reward, result in zip(rewards, results, strict=True)]
        if ENVIRONMENT not in settings.verifiers:
            return ScoredGroup(sampled, results, rewards)
        weight = settings.weights[settings.verifiers.index(ENVIRONMENT)] if settings.weights else 1.0
        turns = [TurnRewards([weight * step for step in one.rewards], one.turn_lengths) for one in sampled.transcripts]
        return ScoredGroup(sampled, results, rewards, turns)
