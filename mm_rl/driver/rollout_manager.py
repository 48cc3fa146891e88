"""What the RL loops ask of the engines: a filtered training batch, and validation."""

from collections.abc import Callable

from mm_rl.checkpoint.run_format import Progress
from mm_rl.driver.dynamic_sampling import Batch, DynamicSampler
from mm_rl.driver.run import Run
from mm_rl.driver.scheduler import RolloutScheduler
from mm_rl.driver.validation import validate
from mm_rl.errors import InputError
from mm_rl.metrics import Metrics, timed


class RolloutManager:
    def __init__(self, run: Run, scheduler: RolloutScheduler) -> None:
        self._run, self._scheduler = run, scheduler
        self._sampler = DynamicSampler(run.config, run.rows, len(run.context.dataset.training), run.skips)

    def has_next_batch(self, progress: Progress) -> bool:
        return self._sampler.has_next_batch(progress)

    def collect(
        self, progress: Progress, metrics: Metrics, between_steps: Callable[[], None] = lambda: None
    ) -> Batch | None:
        """The batch that follows `progress`, or None if a signal stops the run.

        Partial rollout calls `between_steps`, which may sync, and carries unfinished groups over to the next call.
        """
        scheduler, partial = self._scheduler, self._run.config.placement.partial_rollout

        def weight_version() -> int:
            between_steps()
            return scheduler.rollout.weight_version or 0

        self._run.display.status("sampling")
        scheduler.waits.restart()
        try:
            with timed(metrics, "rollout"):
                batch = self._sampler.collect(
                    scheduler, progress, self._run.interrupted, weight_version if partial else None
                )
                scheduler.upcoming = self._sampler.upcoming(progress, batch)
                metrics |= scheduler.end_batch(abort=not partial)
        except InputError:
            self.drop_unfinished()
            raise
        metrics["timing/reward_wait"] = scheduler.waits.seconds
        return batch

    def drop_unfinished(self) -> None:
        self._sampler.forget()
        self._scheduler.end_batch()

    def validate(self) -> Metrics:
        return validate(self._run, self._scheduler)
