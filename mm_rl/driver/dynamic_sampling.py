"""Dynamic sampling: generate groups until enough of them pass the filter.

Groups are accepted in the order of their requests, since the order of finishing would favour short answers.
Requests after the last accepted group are surplus, and their prompts are used again in the next iteration.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from mm_rl.algorithms.advantages import FilterResult, judge_group
from mm_rl.checkpoint.run_format import Progress
from mm_rl.config.schema import Config
from mm_rl.data.sampler import Sampler, derive_seed
from mm_rl.data.skips import Skip, SkipTracker
from mm_rl.driver.scheduler import Outcome, RolloutScheduler, ScoredGroup
from mm_rl.rollout.messages import GroupRequest, Sampled

# The last iteration's keep rate counts as this many groups of the present one.
_PRIOR_GROUPS = 16
_Window = dict[GroupRequest, Outcome | None]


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

    @property
    def groups(self) -> list[Sampled]:
        return [group.sampled for group in self.kept]

    @property
    def rewards(self) -> list[list[float]]:
        """The kept groups' rewards. NaN marks a response without a score, which gets no KL advantage either."""
        return [group.scored_rewards for group in self.kept]

    def keep_rate(self, prior: float) -> float:
        return (len(self.kept) + prior * _PRIOR_GROUPS) / (len(self.scored) + _PRIOR_GROUPS)

    def advance(self, progress: Progress) -> None:
        """Moves `progress` to where the next batch begins."""
        progress.iteration += 1
        progress.draws += self.prompts_used
        progress.data_position += self.prompts_used
        progress.keep_rate = self.keep_rate(progress.keep_rate)
        progress.unkept_streak = dict(self.unkept_streak)


class DynamicSampler:
    def __init__(self, config: Config, sampler: Sampler, rows: int, skips: SkipTracker) -> None:
        self._config, self._sampler, self._rows, self._skips = config, sampler, rows, skips
        self._by_rounds = config.filter.enabled and not config.filter.streaming
        rounds = config.filter.max_rounds if config.filter.enabled else 0
        self._prompt_limit = rounds * config.batch.prompts_per_round if rounds > 0 else math.inf
        # Several times what the engines run at once, since a group's last response outlasts its others.
        replicas = config.layout.engine_ranks // config.layout.engine_tp
        at_once = replicas * config.engine.max_sequences // config.batch.samples_per_prompt
        self._most_unfinished = max(config.batch.prompts_per_round, 4 * at_once)
        self._window: _Window = {}
        """The requests that are not yet accepted, in order, each with its outcome once it is scored."""

    def _request(self, progress: Progress, offset: int, weight_version: int = 0) -> GroupRequest:
        number, samples = progress.draws + offset, self._config.batch.samples_per_prompt
        row = self._sampler.row_at(progress.data_position + offset)
        return GroupRequest(
            number, row, samples, derive_seed(self._config.sampling.seed, number), weight_version=weight_version
        )

    def collect(
        self,
        scheduler: RolloutScheduler,
        progress: Progress,
        interrupted: Callable[[], bool],
        weight_version: Callable[[], int] | None = None,
    ) -> Batch | None:
        """The batch that follows `progress`, which is not changed. None if interrupted.

        With `weight_version`, which gives the engines' present one, the next batch
        is begun as soon as those are new enough for it, and what is unfinished is carried over.
        """
        batch = Batch(unkept_streak=Counter(progress.unkept_streak))
        oldest = progress.iteration - self._config.placement.staleness
        if weight_version is None:
            self.forget()
        now = weight_version() if weight_version else 0
        abort = [request for request in self._window if request.weight_version < oldest]
        again = {request: replace(request, weight_version=now) for request in abort}
        self._window = window = {again.get(r, r): None if r in again else done for r, done in self._window.items()}
        submit, submitted = list(again.values()), len(window)
        while not self._is_complete(batch):
            if interrupted():
                return None
            now = weight_version() if weight_version else 0
            ahead = bool(weight_version) and now > oldest and progress.iteration + 1 < self._config.run.iterations
            abort += [] if self._by_rounds or ahead else self._drop_surplus(window, batch)
            count = int(min(self._wanted(window, batch, progress.keep_rate, ahead), self._prompt_limit - submitted))
            # Surplus that was dropped is requested again, should the next batch be begun.
            new = [self._request(progress, batch.prompts_used + len(window) + offset, now) for offset in range(count)]
            submit, submitted = [request for request in submit if request in window] + new, submitted + len(new)
            window |= dict.fromkeys(new)
            window |= {request: outcome for request, outcome in scheduler.advance(submit, abort) if request in window}
            submit, abort = [], []
            if self._by_rounds and any(outcome is None for outcome in window.values()):
                continue
            for request, outcome in list(window.items()):
                if outcome is None or self._is_complete(batch):
                    break
                self._accept(request, outcome, batch)
                del window[request]
        batch.surplus = submitted - batch.prompts_used
        return batch

    def upcoming(self, progress: Progress, batch: Batch | None) -> list[GroupRequest]:
        """The first requests of the batch after this one."""
        offsets = range(batch.prompts_used, batch.prompts_used + self._config.batch.prompts_per_round) if batch else ()
        return [self._request(progress, offset) for offset in offsets]

    def forget(self) -> None:
        """Drops the requests that partial rollout carried over."""
        self._window = {}

    def _filter(self, group: ScoredGroup) -> FilterResult:
        if not self._config.filter.enabled:
            return "kept"
        name = self._config.filter_verifier
        pairs = [(score, own.correct) for own in group.results if (score := own.scores[name]) is not None]
        # Where that verifier abstained on the whole group, the sum of the others decides.
        pairs = pairs or [(own.score, own.correct) for own in group.results if own.is_scored]
        if not pairs:
            return "all_equal"
        scores, correct = zip(*pairs, strict=True)
        return judge_group(scores, correct, self._config.filter.min_spread)

    def _sure_to_keep(self, window: _Window) -> list[GroupRequest]:
        scored = ((request, group) for request, group in window.items() if isinstance(group, ScoredGroup))
        return [request for request, group in scored if self._filter(group) == "kept"]

    def _is_complete(self, batch: Batch) -> bool:
        full = len(batch.kept) == self._config.groups_per_iteration
        return full or batch.prompts_used >= self._prompt_limit or batch.starved

    def _drop_surplus(self, window: _Window, batch: Batch) -> list[GroupRequest]:
        """Removes and returns the requests that come after the one that is sure to fill the batch."""
        sure, missing = self._sure_to_keep(window), self._config.groups_per_iteration - len(batch.kept)
        surplus = [request for request in window if len(sure) >= missing and request.number > sure[missing - 1].number]
        for request in surplus:
            del window[request]
        return surplus

    def _wanted(self, window: _Window, batch: Batch, prior_rate: float, ahead: bool) -> int:
        config = self._config
        missing = config.groups_per_iteration * (1 + ahead) - len(batch.kept) - len(self._sure_to_keep(window))
        if missing <= 0:
            return 0
        if self._by_rounds:
            return 0 if window else config.batch.prompts_per_round
        rate = max(batch.keep_rate(prior_rate), 1e-3)
        # Half a standard deviation more than the expected need: falling short costs a whole further tail.
        needed = math.ceil((missing + math.sqrt(missing * (1 - rate)) / 2) / rate - 1e-9)
        return max(min(needed, self._most_unfinished) - sum(outcome is None for outcome in window.values()), 0)

    def _accept(self, request: GroupRequest, outcome: Outcome, batch: Batch) -> None:
        batch.prompts_used += 1
        if isinstance(outcome, Skip):
            self._skips.record(request.row, outcome)
            batch.unkept_streak["skipped"] += 1
        else:
            decision = self._filter(outcome)
            if decision != "kept":
                # Lets its pixels leave Ray's store.
                outcome = replace(outcome, sampled=replace(outcome.sampled, group=None))
            batch.scored.append((outcome, decision))
            batch.unkept_streak[decision] += 1
            if decision == "kept":
                batch.kept.append(outcome)
                batch.unkept_streak.clear()
        batch.starved = batch.unkept_streak.total() >= self._rows
