"""Dynamic sampling: draw prompts until enough groups have something to teach.

Groups are accepted in the order drawn; the order finished would favour short answers. Whatever was
drawn beyond the last accepted group is surplus, and is drawn again in the next iteration.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from mm_rl.algorithms.advantages import FilterResult, judge_group
from mm_rl.checkpoint.run_format import Progress
from mm_rl.config.schema import Config
from mm_rl.data.sampler import Sampler, derive_seed
from mm_rl.data.skips import Skip, SkipLedger
from mm_rl.driver.scheduler import Outcome, RolloutScheduler, ScoredGroup
from mm_rl.rollout.messages import GroupRequest, Sampled

# The last iteration's keep rate counts as this many groups of the present one.
_PRIOR_GROUPS = 16


@dataclass
class Batch:
    judged: list[tuple[ScoredGroup, FilterResult]] = field(default_factory=list)
    kept: list[ScoredGroup] = field(default_factory=list)
    drawn: int = 0
    """Draws used up, skipped rows included."""
    surplus: int = 0
    unkept_streak: Counter[str] = field(default_factory=Counter)
    starved: bool = False
    """A whole pass over the data gave no group to keep."""

    @property
    def groups(self) -> list[Sampled]:
        return [group.sampled for group in self.kept]

    @property
    def rewards(self) -> list[list[float]]:
        return [group.rewards for group in self.kept]

    def keep_rate(self, prior: float) -> float:
        return (len(self.kept) + prior * _PRIOR_GROUPS) / (len(self.judged) + _PRIOR_GROUPS)

    def advance(self, progress: Progress) -> None:
        """To where the next batch begins."""
        progress.iteration += 1
        progress.draws += self.drawn
        progress.data_position += self.drawn
        progress.keep_rate = self.keep_rate(progress.keep_rate)
        progress.unkept_streak = dict(self.unkept_streak)


class DynamicSampler:
    def __init__(self, config: Config, sampler: Sampler, rows: int, skips: SkipLedger) -> None:
        self._config, self._sampler, self._rows, self._skips = config, sampler, rows, skips
        self._by_rounds = config.filter.enabled and not config.filter.streaming
        rounds = config.filter.max_rounds if config.filter.enabled else 0
        self._draw_limit = rounds * config.batch.prompts_per_round if rounds > 0 else math.inf
        # Several times what the engines run at once, since a group's last response outlasts its others.
        at_once = config.layout.replicas * config.engine.max_sequences // config.batch.samples_per_prompt
        self._most_unfinished = max(config.batch.prompts_per_round, 4 * at_once)
        self._window: dict[GroupRequest, Outcome | None] = {}
        """Drawn but not yet accepted, in draw order; None until graded."""

    def draw(self, progress: Progress, offset: int, weight_version: int = 0) -> GroupRequest:
        number, samples = progress.draws + offset, self._config.batch.samples_per_prompt
        row = self._sampler.row_at(progress.data_position + offset)
        return GroupRequest(
            number, row, samples, derive_seed(self._config.sampling.seed, number), weight_version=weight_version
        )

    def collect(
        self,
        sampling: RolloutScheduler,
        progress: Progress,
        interrupted: Callable[[], bool],
        weight_version: Callable[[], int] | None = None,
    ) -> Batch | None:
        """Leaves `progress` as it is. None if interrupted.

        With `weight_version`, which gives the engines' present one, the next batch
        is begun as soon as those are new enough for it, and what is unfinished is carried over.
        """
        result, oldest = (
            Batch(unkept_streak=Counter(progress.unkept_streak)),
            progress.iteration - self._config.placement.staleness,
        )
        if weight_version is None:
            self.forget()
        now = weight_version() if weight_version else 0
        abort = [draw for draw in self._window if draw.weight_version < oldest]
        again = {draw: replace(draw, weight_version=now) for draw in abort}
        self._window = window = {again.get(d, d): None if d in again else done for d, done in self._window.items()}
        submit, admitted = list(again.values()), len(window)
        while not self._is_complete(result):
            if interrupted():
                return None
            now = weight_version() if weight_version else 0
            ahead = bool(weight_version) and now > oldest and progress.iteration + 1 < self._config.run.iterations
            abort += [] if self._by_rounds or ahead else self._drop_surplus(window, result)
            count = int(min(self._wanted(window, result, progress.keep_rate, ahead), self._draw_limit - admitted))
            # Surplus that was dropped is drawn again, should the next batch be begun.
            new = [self.draw(progress, result.drawn + len(window) + offset, now) for offset in range(count)]
            submit, admitted = [draw for draw in submit if draw in window] + new, admitted + len(new)
            window |= dict.fromkeys(new)
            window |= {draw: outcome for draw, outcome in sampling.advance(submit, abort) if draw in window}
            submit, abort = [], []
            if self._by_rounds and any(outcome is None for outcome in window.values()):
                continue
            for draw, outcome in list(window.items()):
                if outcome is None or self._is_complete(result):
                    break
                self._accept(draw, outcome, result)
                del window[draw]
        result.surplus = admitted - result.drawn
        return result

    def upcoming(self, progress: Progress, batch: Batch | None) -> list[GroupRequest]:
        """The first draws after a batch."""
        offsets = range(batch.drawn, batch.drawn + self._config.batch.prompts_per_round) if batch else ()
        return [self.draw(progress, offset) for offset in offsets]

    def forget(self) -> None:
        """Carry nothing over."""
        self._window = {}

    def _verdict(self, group: ScoredGroup) -> FilterResult:
        if not self._config.filter.enabled:
            return "kept"
        name = self._config.filter_verifier
        judged = [(score, grade.correct) for grade in group.grades if (score := grade.scores[name]) is not None]
        # Where that verifier abstained on the whole group, the sum of the others decides.
        judged = judged or [(grade.score, grade.correct) for grade in group.grades if grade.is_scored]
        if not judged:
            return "all_equal"
        scores, correct = zip(*judged, strict=True)
        return judge_group(scores, correct, self._config.filter.min_spread)

    def _sure_to_keep(self, window: dict[GroupRequest, Outcome | None]) -> list[GroupRequest]:
        return [
            draw for draw, group in window.items() if isinstance(group, ScoredGroup) and self._verdict(group) == "kept"
        ]

    def _is_complete(self, result: Batch) -> bool:
        return (
            len(result.kept) == self._config.groups_per_iteration or result.drawn >= self._draw_limit or result.starved
        )

    def _drop_surplus(self, window: dict[GroupRequest, Outcome | None], result: Batch) -> list[GroupRequest]:
        """Once the batch is sure to fill by some draw, later ones need not finish."""
        sure, missing = self._sure_to_keep(window), self._config.groups_per_iteration - len(result.kept)
        surplus = [draw for draw in window if len(sure) >= missing and draw.number > sure[missing - 1].number]
        for draw in surplus:
            del window[draw]
        return surplus

    def _wanted(self, window: dict[GroupRequest, Outcome | None], result: Batch, prior_rate: float, ahead: bool) -> int:
        config = self._config
        missing = config.groups_per_iteration * (1 + ahead) - len(result.kept) - len(self._sure_to_keep(window))
        if missing <= 0:
            return 0
        if self._by_rounds:
            return 0 if window else config.batch.prompts_per_round
        rate = max(result.keep_rate(prior_rate), 1e-3)
        # Half a standard deviation more than the expected need: falling short costs a whole further tail.
        needed = math.ceil((missing + math.sqrt(missing * (1 - rate)) / 2) / rate - 1e-9)
        return max(min(needed, self._most_unfinished) - sum(outcome is None for outcome in window.values()), 0)

    def _accept(self, draw: GroupRequest, outcome: Outcome, result: Batch) -> None:
        result.drawn += 1
        if isinstance(outcome, Skip):
            self._skips.record(draw.row, outcome)
            result.unkept_streak["skipped"] += 1
        else:
            verdict = self._verdict(outcome)
            if verdict != "kept":
                # Lets its pixels leave Ray's store.
                outcome = replace(outcome, sampled=replace(outcome.sampled, group=None))
            result.judged.append((outcome, verdict))
            result.unkept_streak[verdict] += 1
            if verdict == "kept":
                result.kept.append(outcome)
                result.unkept_streak.clear()
        result.starved = result.unkept_streak.total() >= self._rows
