"""Scoring the validation rows."""

from collections import defaultdict
from collections.abc import Iterator

from mm_rl.config.schema import Config
from mm_rl.data.sampler import derive_seed
from mm_rl.data.skips import Skip, SkipTracker
from mm_rl.driver.run import Run
from mm_rl.driver.scheduler import RolloutScheduler, ScoredGroup
from mm_rl.driver.statistics import check_rewards
from mm_rl.errors import InputError
from mm_rl.metrics import Metrics, mean_of
from mm_rl.rollout.messages import GroupRequest


def validate(run: Run, scheduler: RolloutScheduler) -> Metrics:
    rows = run.context.dataset.validation
    groups = list(score_validation_rows(scheduler, len(rows), run.config, run.validation_skips))
    check_rewards(groups, run.config, run.display.warn)
    values: dict[str, list[float]] = defaultdict(list)
    for group in sorted(groups, key=lambda group: group.sampled.request.number):
        (reward,) = group.results
        values["val/reward"].append(reward.score)
        for name in (
            "val",
            f"val/set/{rows.set_name(group.sampled.request.row)}",
            f"val/source/{group.data_source}",
        ):
            values[f"{name}/accuracy"].append(reward.correct)
    return {name: mean for name, listed in values.items() for mean in mean_of(name, listed).values()}


def score_validation_rows(
    scheduler: RolloutScheduler, rows: int, config: Config, skips: SkipTracker, samples: int | None = None
) -> Iterator[ScoredGroup]:
    """Scores each row, greedily unless `samples` is given. Memory does not grow with the number of rows."""
    engines = max(scheduler.rollout.config.layout.replicas, len(config.servers.addresses))
    room, seed = 3 * engines * -(-config.engine.max_sequences // (samples or 1)), config.sampling.seed
    submitted = done = 0
    scheduler.waits.restart()
    try:
        while done < rows:
            new = range(submitted, min(done + room, rows))
            submitted += len(new)
            # The text is an input of the seeds, so changing it changes the scores.
            seeds = {n: derive_seed(seed, "held out", n) if samples else None for n in new}
            requests = [GroupRequest(n, n, samples or 1, seeds[n], validation=True) for n in new]
            for request, outcome in scheduler.advance(requests):
                done += 1
                if isinstance(outcome, Skip):
                    skips.record(request.row, outcome)
                else:
                    yield outcome
    except InputError:
        scheduler.end_batch()
        raise
    scheduler.end_batch()
