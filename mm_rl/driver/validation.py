"""Scoring the validation rows, for a run and for `mm-rl eval`."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import fmean

from mm_rl.algorithms.sampled_accuracy import sampled_accuracy
from mm_rl.config.schema import Config
from mm_rl.data.sampler import derive_seed
from mm_rl.data.skips import Skip, SkipTracker
from mm_rl.driver.preflight import RunContext
from mm_rl.driver.run import Run
from mm_rl.driver.scheduler import RolloutScheduler, ScoredGroup
from mm_rl.driver.statistics import check_rewards, logged_group, logged_samples
from mm_rl.errors import InputError
from mm_rl.metrics import Metrics, mean_of
from mm_rl.reporting.responses import ILLUSTRATED_ROWS, LoggedRow
from mm_rl.rewards.votes import vote_of
from mm_rl.rollout.messages import GroupRequest

ALL_ROWS = "all"


def validate(run: Run, scheduler: RolloutScheduler) -> Metrics:
    scored = Validation(run.context, scheduler, run.validation_skips, run.display.warn)
    metrics = scored.metrics()
    run.keep_responses(metrics, scored.logged_rows(run.config.validation.logged_rows))
    return metrics


class Validation:
    """Generates and scores each row's greedy response, and its sampled ones if the recipe asks for any."""

    def __init__(
        self,
        context: RunContext,
        scheduler: RolloutScheduler,
        skips: SkipTracker,
        warn: Callable[[str], None],
        advance: Callable[[int], None] = lambda responses: None,
    ) -> None:
        self._config, self._rows = context.config, context.dataset.validation
        self.groups: list[ScoredGroup] = []
        for group in score_validation_rows(scheduler, len(self._rows), self._config, skips):
            self.groups.append(group)
            advance(len(group.results))
        self.groups.sort(key=lambda group: group.sampled.request.row)
        check_rewards(self.groups, self._config, warn)
        self._greedy, self._sampled = (
            {one.sampled.request.row: one for one in self.groups if (one.sampled.request.seed is None) == greedy}
            for greedy in (True, False)
        )

    def scores(self) -> dict[str, dict[str, list[float]]]:
        """Each question's scores by their name: for all rows, for each set and for each data source."""
        scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for row, greedy in self._greedy.items():
            found = {"accuracy": float(greedy.results[0].correct)}
            if group := self._sampled.get(row):
                votes = list(map(vote_of, group.sampled.reward_inputs, group.results))
                found |= sampled_accuracy([own.correct for own in group.results], votes, self._config.validation.ks)
            for part in (ALL_ROWS, f"set/{self._rows.set_name(row)}", f"source/{greedy.data_source}"):
                for name, value in found.items():
                    scores[part][name].append(value)
        return scores

    def metrics(self) -> Metrics:
        metrics = mean_of("val/reward", (group.results[0].score for group in self._greedy.values()))
        for part, scores in self.scores().items():
            prefix = "val" if part == ALL_ROWS else f"val/{part}"
            metrics |= {f"{prefix}/{name}": fmean(values) for name, values in scores.items()}
        return metrics

    def logged_rows(self, limit: int | None = None) -> Iterator[LoggedRow]:
        """The sets and sources take turns, so that the first rows show each. They are the same in every validation."""
        parts: dict[tuple[str, str], list[int]] = defaultdict(list)
        for row, group in self._greedy.items():
            parts[self._rows.set_name(row), group.data_source].append(row)
        order = [row for turn in itertools.zip_longest(*parts.values()) for row in turn if row is not None][:limit]
        # The others are read in their order, which is quicker.
        for place, row in enumerate(order[:ILLUSTRATED_ROWS] + sorted(order[ILLUSTRATED_ROWS:])):
            with_images = place < ILLUSTRATED_ROWS
            if logged := logged_group(self._greedy[row], self._rows, False, with_images):
                sampled = logged_samples(self._sampled[row], with_images) if row in self._sampled else []
                yield LoggedRow(row, self._rows.set_name(row), replace(logged, samples=logged.samples + sampled))


def score_validation_rows(
    scheduler: RolloutScheduler, rows: int, config: Config, skips: SkipTracker
) -> Iterator[ScoredGroup]:
    """The greedy and the sampled groups as they finish. Only enough rows to keep the engines full are in progress."""
    samples, sampling = config.validation.samples, config.validation.sampling(config.sampling)
    engines = max(scheduler.rollout.config.layout.replicas, len(config.servers.addresses))
    groups_per_row = 2 if samples else 1
    room = 3 * engines * -(-config.engine.max_sequences // (samples + 1)) * groups_per_row

    def requests() -> Iterator[GroupRequest]:
        for row in range(rows):
            yield GroupRequest(row, row, 1, None, validation=True)
            if samples:
                # The text is an input of the seeds, so changing it changes the scores.
                seed = derive_seed(sampling.seed, "held out", row)
                yield GroupRequest(row, row, samples, seed, validation=True, sampling=sampling)

    waiting, unfinished = requests(), 0
    scheduler.waits.restart()
    try:
        while (new := list(itertools.islice(waiting, room - unfinished))) or unfinished:
            outcomes = scheduler.advance(new)
            unfinished += len(new) - len(outcomes)
            for request, outcome in outcomes:
                if isinstance(outcome, Skip):
                    skips.record(request.row, outcome)
                else:
                    yield outcome
    except InputError:
        scheduler.end_batch()
        raise
    scheduler.end_batch()
