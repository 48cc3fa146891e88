"""Dynamic sampling: generate groups until enough of them pass the filter.

Groups are accepted in the order of their requests, since the order of finishing would favour short answers.
Requests after the last accepted group are surplus, and their prompts are used again in the next iteration.
"""

import bisect
import functools
import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mm_rl.algorithms.advantages import BY_TOTALS, BatchRewards, FilterResult, judge_group
from mm_rl.checkpoint.run_format import Progress
from mm_rl.config.schema import Config
from mm_rl.data.sampler import Sampler, derive_seed
from mm_rl.data.skips import Skip, SkipTracker
from mm_rl.driver.scheduler import Outcome, RolloutScheduler, ScoredGroup
from mm_rl.metrics import Metrics, spread_of
from mm_rl.rewards.verifier import parts_of
from mm_rl.rollout.messages import GroupRequest, Sampled

# The last iteration's keep rate counts as this many groups of the present one.
_PRIOR_GROUPS = 16
_LEAST_ROUNDS = 10


@dataclass
class Batch:
    scored: list[tuple[ScoredGroup, FilterResult]] = field(default_factory=list)
    kept: list[ScoredGroup] = field(default_factory=list)
    prompts_used: int = 0
    """The prompts up to the last accepted group, skipped rows included."""
    surplus: int = 0
    unkept_streak: Counter[str] = field(default_factory=Counter)
    starved: bool = False
    """A whole pass over the data gave no group to keep."""
    with_parts: bool = True
    """Whether the estimator reads the rewards' parts."""

    @property
    def groups(self) -> list[Sampled]:
        return [group.sampled for group in self.kept]

    @functools.cached_property
    def rewards(self) -> BatchRewards:
        """Of the complete batch."""
        parts = [parts_of(group.results) for group in self.kept if self.with_parts]
        names = dict.fromkeys(name for own in parts for name in own)
        return BatchRewards(
            np.array([group.scored_rewards for group in self.kept], np.float64),
            np.array([group.sampled.shape.loss_tokens for group in self.kept]),
            {name: [own.get(name, [math.nan] * len(own["score"])) for own in parts] for name in names},
            [group.turns for group in self.kept if group.turns],
        )

    def staleness(self, weight_version: int) -> Metrics:
        return spread_of("rollout/staleness", (weight_version - group.weight_version for group in self.groups))

    def keep_rate(self, prior: float) -> float:
        return (len(self.kept) + prior * _PRIOR_GROUPS) / (len(self.scored) + _PRIOR_GROUPS)

    def advance(self, progress: Progress) -> None:
        """Moves `progress` to where the next batch begins."""
        progress.iteration += 1
        progress.draws += self.prompts_used
        progress.data_position += self.prompts_used
        progress.keep_rate = self.keep_rate(progress.keep_rate)
        progress.unkept_streak = dict(self.unkept_streak)


class _Window:
    """The requests that are not yet accepted, with consecutive numbers. No engine step has to scan them."""

    def __init__(self) -> None:
        self.requests: deque[GroupRequest] = deque()
        self.to_keep: list[int] = []
        """The sorted numbers of the groups that have passed the filter."""
        self._outcomes: dict[int, tuple[Outcome, FilterResult | None]] = {}

    def __contains__(self, request: GroupRequest) -> bool:
        place = request.number - self.requests[0].number if self.requests else -1
        return 0 <= place < len(self.requests) and self.requests[place] == request

    @property
    def unfinished(self) -> int:
        return len(self.requests) - len(self._outcomes)

    @property
    def first_is_finished(self) -> bool:
        return bool(self.requests) and self.requests[0].number in self._outcomes

    def has_first(self, kept: int, oldest: int) -> bool:
        """Whether the first so many kept groups are known, and no request is from before the version `oldest`."""
        return len(self.to_keep) >= kept and all(
            request.weight_version >= oldest
            and (request.number in self._outcomes or request.number > self.to_keep[kept - 1])
            for request in self.requests
        )

    def finish(self, request: GroupRequest, outcome: Outcome, decision: FilterResult | None) -> None:
        self._outcomes[request.number] = outcome, decision
        if decision == "kept":
            bisect.insort(self.to_keep, request.number)

    def pop_first(self) -> tuple[GroupRequest, Outcome, FilterResult | None]:
        request = self.requests.popleft()
        outcome, decision = self._outcomes.pop(request.number)
        del self.to_keep[: decision == "kept"]
        return request, outcome, decision

    def drop_after(self, kept: int) -> list[GroupRequest]:
        """Removes and returns the requests after the one that is sure to make so many kept groups."""
        surplus = []
        while len(self.to_keep) >= kept and self.requests[-1].number > self.to_keep[kept - 1]:
            surplus.append(request := self.requests.pop())
            self._outcomes.pop(request.number, None)
        del self.to_keep[kept:]
        return surplus[::-1]

    def renew(self, oldest: int, now: int) -> dict[GroupRequest, GroupRequest]:
        """Replaces the requests from before the weight version `oldest`. Returns the new ones by the old."""
        again = {old: replace(old, weight_version=now) for old in self.requests if old.weight_version < oldest}
        self.requests = deque(again.get(request, request) for request in self.requests)
        for request in again:
            self._outcomes.pop(request.number, None)
        self.to_keep = [number for number in self.to_keep if number in self._outcomes]
        return again


class DynamicSampler:
    def __init__(self, config: Config, sampler: Sampler, rows: int, skips: SkipTracker) -> None:
        self._config, self._sampler, self._skips = config, sampler, skips
        # With an environment, each draw of a row is another episode, so a pass over a few rows says nothing.
        self._rows = max(rows, _LEAST_ROUNDS * config.batch.prompts_per_round) if config.agent.environment else rows
        self._by_rounds = config.filter.enabled and not config.filter.streaming
        rounds = config.filter.max_rounds if config.filter.enabled else 0
        self._prompt_limit = rounds * config.batch.prompts_per_round if rounds > 0 else math.inf
        # Several times what the engines run at once, since a group's last response outlasts its others.
        replicas = config.layout.engine_ranks // config.layout.engine_tp
        at_once = replicas * config.engine.max_sequences // config.batch.samples_per_prompt
        self._most_unfinished = max(config.batch.prompts_per_round, 4 * at_once)
        self._window = _Window()

    def _request(self, progress: Progress, offset: int, weight_version: int = 0) -> GroupRequest:
        number, samples = progress.draws + offset, self._config.batch.samples_per_prompt
        row = self._sampler.row_at(progress.data_position + offset)
        return GroupRequest(
            number, row, samples, derive_seed(self._config.sampling.seed, number), weight_version=weight_version
        )

    def has_next_batch(self, progress: Progress) -> bool:
        """Whether partial rollout carried over the whole batch that follows `progress`, so that it needs no engine."""
        config, placement = self._config, self._config.placement
        oldest = progress.iteration - placement.staleness
        return placement.partial_rollout and self._window.has_first(config.groups_per_iteration, oldest)

    def collect(
        self,
        scheduler: RolloutScheduler,
        progress: Progress,
        interrupted: Callable[[], bool],
        weight_version: Callable[[], int] | None = None,
    ) -> Batch | None:
        """The batch that follows `progress`, which is not changed. None if interrupted.

        With `weight_version`, which gives the engines' present one, this is partial rollout:
        the later batches for which that version is new enough are begun, and what is unfinished is carried over.
        """
        batch = Batch(
            unkept_streak=Counter(progress.unkept_streak), with_parts=self._config.loss.estimator not in BY_TOTALS
        )
        oldest = progress.iteration - self._config.placement.staleness
        later_batches = self._config.run.iterations - progress.iteration - 1
        if weight_version is None:
            self.forget()
        window = self._window
        again = window.renew(oldest, weight_version() if weight_version else 0)
        abort, submit, submitted = list(again), list(again.values()), len(window.requests)
        if not again:
            # A batch that was carried over whole begins no later one, whose prompts would only be computed twice.
            self._accept_finished(batch)
        while not self._is_complete(batch):
            if interrupted():
                return None
            now = weight_version() if weight_version else 0
            ahead = max(min(now - oldest, later_batches), 0) if weight_version else 0
            if not (self._by_rounds or ahead):
                abort += window.drop_after(self._config.groups_per_iteration - len(batch.kept))
            count = int(min(self._wanted(batch, progress.keep_rate, ahead), self._prompt_limit - submitted))
            # Surplus that was dropped is requested again, should the next batch be begun.
            first = batch.prompts_used + len(window.requests)
            new = [self._request(progress, offset, now) for offset in range(first, first + count)]
            submit, submitted = [request for request in submit if request in window] + new, submitted + len(new)
            window.requests += new
            self._take(scheduler.advance(submit, abort))
            submit, abort = [], []
            if not (self._by_rounds and window.unfinished):
                self._accept_finished(batch)
        batch.surplus = submitted - batch.prompts_used
        return batch

    def upcoming(self, progress: Progress, batch: Batch | None) -> list[GroupRequest]:
        """The first requests of the batch after this one."""
        offsets = range(batch.prompts_used, batch.prompts_used + self._config.batch.prompts_per_round) if batch else ()
        return [self._request(progress, offset) for offset in offsets]

    def forget(self) -> None:
        """Drops the requests that partial rollout carried over."""
        self._window = _Window()

    def _take(self, outcomes: Sequence[tuple[GroupRequest, Outcome]]) -> None:
        for request, outcome in outcomes:
            if request in self._window:
                self._window.finish(request, outcome, None if isinstance(outcome, Skip) else self._filter(outcome))

    def _filter(self, group: ScoredGroup) -> FilterResult:
        if not self._config.filter.enabled:
            return "kept"
        if self._config.loss.gdpo_parts and (decision := self._filter_by_parts(group)):
            return decision
        name = self._config.filter_verifier
        pairs = [(score, own.correct) for own in group.results if (score := own.scores[name]) is not None]
        # Where that verifier abstained on the whole group, the sum of the others decides.
        pairs = pairs or [(own.score, own.correct) for own in group.results if own.is_scored]
        if not pairs:
            return "all_equal"
        scores, correct = zip(*pairs, strict=True)
        return judge_group(scores, correct, self._config.filter.min_spread)

    def _filter_by_parts(self, group: ScoredGroup) -> FilterResult | None:
        """Keeps a group in which any of GDPO's parts differs. None if the group has none of them."""
        parts, correct = parts_of(group.results), [own.correct for own in group.results]
        counted = (parts.get(name, ()) for name, weight in self._config.loss.gdpo_parts.items() if weight)
        known = ([score for score in part if not math.isnan(score)] for part in counted)
        decisions = [judge_group(scores, correct, self._config.filter.min_spread) for scores in known if scores]
        return "kept" if "kept" in decisions else next(iter(decisions), None)

    def _is_complete(self, batch: Batch) -> bool:
        full = len(batch.kept) == self._config.groups_per_iteration
        return full or batch.prompts_used >= self._prompt_limit or batch.starved

    def _wanted(self, batch: Batch, prior_rate: float, ahead: int) -> int:
        """The requests to add, for this batch and so many later ones."""
        config, window = self._config, self._window
        missing = config.groups_per_iteration * (1 + ahead) - len(batch.kept) - len(window.to_keep)
        if missing <= 0:
            return 0
        if self._by_rounds:
            return 0 if window.requests else config.batch.prompts_per_round
        rate = max(batch.keep_rate(prior_rate), 1e-3)
        # Half a standard deviation more than the expected need: falling short costs a whole further tail.
        needed = math.ceil((missing + math.sqrt(missing * (1 - rate)) / 2) / rate - 1e-9)
        return max(min(needed, self._most_unfinished) - window.unfinished, 0)

    def _accept_finished(self, batch: Batch) -> None:
        while self._window.first_is_finished and not self._is_complete(batch):
            self._accept(*self._window.pop_first(), batch)

    def _accept(self, request: GroupRequest, outcome: Outcome, decision: FilterResult | None, batch: Batch) -> None:
        batch.prompts_used += 1
        if isinstance(outcome, Skip):
            self._skips.record(request.row, outcome)
            batch.unkept_streak["skipped"] += 1
        else:
            assert decision is not None
            if decision != "kept":
                # Lets its pixels leave Ray's store.
                outcome = replace(outcome, sampled=replace(outcome.sampled, group=None))
            batch.scored.append((outcome, decision))
            batch.unkept_streak[decision] += 1
            if decision == "kept":
                batch.kept.append(outcome)
                batch.unkept_streak.clear()
        batch.starved = batch.unkept_streak.total() >= self._rows
