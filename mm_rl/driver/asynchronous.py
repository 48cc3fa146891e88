"""The RL loop with disaggregated rollout: the engines generate later batches while the actor trains on this one.

`run.progress` counts only what was trained on, so a resumed run generates the waiting batches again.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable

from mm_rl.data.skips import TooManySkips
from mm_rl.driver.dynamic_sampling import Batch
from mm_rl.driver.rollout_manager import RolloutManager
from mm_rl.driver.run import Run
from mm_rl.metrics import Metrics, timed
from mm_rl.workers.actor import ActorGroup, Update
from mm_rl.workers.rollout import RolloutGroup
from mm_rl.workers.weight_sync import WeightSync, check_logprobs


def train_async(run: Run, manager: RolloutManager, actor: ActorGroup, rollout: RolloutGroup, sync: WeightSync) -> None:
    def sync_weights(metrics: Metrics) -> None:
        if rollout.weight_version != actor.weight_version:
            with timed(metrics, "resharding_to_infer"):
                sync.update_weights(actor, rollout)
                # Without staleness, each update checks its own samples.
                if run.config.placement.staleness:
                    metrics.update(check_logprobs(actor, rollout, rollout.probe()))

    def validate() -> Metrics:
        manager.drop_unfinished()
        sync_weights({})
        return manager.validate()

    queue = _BatchQueue(run, manager)
    for metrics in run.iterations(validate):
        with timed(metrics, "all"):
            sync_weights(metrics)
            if not (queue.ready or queue.generate()):
                return
            batch, rollout_metrics = queue.ready.popleft()
            if not run.accepts(batch):
                return
            metrics |= rollout_metrics | batch.staleness(actor.weight_version)
            update = actor.start_update(batch.groups, run.advantages(batch, metrics), batch.rewards)
            queue.generate_during(update, functools.partial(sync_weights, metrics))
            run.display.status("training")
            metrics |= update.result()
            sync_weights(metrics)
        run.end_rl_iteration(batch, metrics)


class _BatchQueue:
    """The batches that wait for the actor, each with the metrics of its rollout."""

    def __init__(self, run: Run, manager: RolloutManager) -> None:
        self._config, self._manager, self._generated = run.config, manager, run.progress.model_copy(deep=True)
        self.ready: deque[tuple[Batch, Metrics]] = deque()

    def generate(self, between_steps: Callable[[], None] = lambda: None) -> bool:
        """Adds a batch, unless a signal stops the run."""
        batch = self._manager.collect(self._generated, metrics := Metrics(), between_steps)
        if batch is not None:
            self.ready.append((batch, metrics))
            batch.advance(self._generated)
        return batch is not None

    def generate_during(self, update: Update, sync_weights: Callable[[], None]) -> None:
        """Adds batches until there is no room, or the update is done and has a batch to follow it."""

        def sync_if_done() -> None:
            """Partial rollout calls this between engine steps, so unfinished responses go on under new weights."""
            if update.done():
                update.result()
                sync_weights()

        # Bad rows must not end the run amid an update. They are met again when their batch is due.
        with contextlib.suppress(TooManySkips):
            while self._has_room() and not (self.ready and update.done()) and self.generate(sync_if_done):
                pass

    def _has_room(self) -> bool:
        """Whether a batch begun now would be needed, and at most `max_staleness` iterations old when trained on."""
        starved = any(batch.starved for batch, _ in self.ready)
        more = self._generated.iteration < self._config.run.iterations and not starved
        return more and len(self.ready) < self._config.placement.staleness
