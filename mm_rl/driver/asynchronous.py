"""The RL loop with disaggregated rollout: the engines generate later batches while the actor trains on this one.

`run.progress` counts only what was trained on, so a resumed run generates the waiting batches again.
"""

import contextlib
from collections import deque
from collections.abc import Callable

from mm_rl.data.skips import TooManySkips
from mm_rl.driver.dynamic_sampling import Batch
from mm_rl.driver.rollout_manager import RolloutManager
from mm_rl.driver.run import Run
from mm_rl.metrics import Metrics, spread_of, timed
from mm_rl.workers.actor import ActorGroup
from mm_rl.workers.rollout import RolloutGroup
from mm_rl.workers.weight_sync import WeightSync


def train_async(run: Run, manager: RolloutManager, actor: ActorGroup, rollout: RolloutGroup, sync: WeightSync) -> None:
    ready: deque[tuple[Batch, Metrics]] = deque()
    generated = run.progress.model_copy(deep=True)

    def sync_weights(metrics: Metrics) -> None:
        if rollout.weight_version != actor.weight_version:
            with timed(metrics, "resharding_to_infer"):
                sync.update_weights(actor, rollout)

    def generate(between_steps: Callable[[], None] = lambda: None) -> bool:
        """Adds a batch to `ready`, unless a signal stops the run."""
        batch = manager.collect(generated, metrics := Metrics(), between_steps)
        if batch is not None:
            ready.append((batch, metrics))
            batch.advance(generated)
        return batch is not None

    def may_generate_ahead() -> bool:
        """A batch begun now must be at most `max_staleness` iterations old when it is trained on."""
        more = generated.iteration < run.config.run.iterations and not any(batch.starved for batch, _ in ready)
        return more and len(ready) < run.config.placement.staleness

    def train_on(batch: Batch, metrics: Metrics) -> None:
        metrics |= spread_of("rollout/staleness", (actor.weight_version - one.weight_version for one in batch.groups))
        update = actor.start_update(batch.groups, run.advantages(batch, metrics), batch.rewards)

        def sync_if_done() -> None:
            """Partial rollout calls this between engine steps, so unfinished responses go on under new weights."""
            if update.done():
                update.result()
                sync_weights(metrics)

        # Bad rows must not end the run amid an update. They are met again when their batch is due.
        with contextlib.suppress(TooManySkips):
            while may_generate_ahead() and not (ready and update.done()) and generate(sync_if_done):
                pass
        run.display.status("training")
        metrics |= update.result()
        sync_weights(metrics)

    def validate() -> Metrics:
        manager.drop_unfinished()
        sync_weights({})
        return manager.validate()

    for metrics in run.iterations(validate):
        with timed(metrics, "all"):
            sync_weights(metrics)
            if not (ready or generate()):
                return
            batch, rollout_metrics = ready.popleft()
            if not run.accepts(batch):
                return
            metrics |= rollout_metrics
            train_on(batch, metrics)
        run.end_rl_iteration(batch, metrics)
