"""The RL loop with actor and engine on the same devices: generate a batch, then train on it."""

import contextlib
from collections.abc import Iterator

from mm_rl.driver.rollout_manager import RolloutManager
from mm_rl.driver.run import Run
from mm_rl.driver.statistics import RewardsFailed
from mm_rl.errors import InputError
from mm_rl.metrics import Metrics, timed
from mm_rl.rollout.messages import Sampled
from mm_rl.workers.actor import ActorGroup
from mm_rl.workers.rollout import RolloutGroup
from mm_rl.workers.weight_sync import WeightSync, check_logprobs


def train_colocated(
    run: Run, manager: RolloutManager, actor: ActorGroup, rollout: RolloutGroup, sync: WeightSync
) -> None:
    def validate() -> Metrics:
        with generating(actor, rollout, sync, {}):
            manager.drop_unfinished()
            return manager.validate()

    partial = run.config.placement.partial_rollout
    probes: list[Sampled]
    for metrics in run.iterations(validate):
        with timed(metrics, "all"):
            if manager.has_next_batch(run.progress):
                # Waking would cost a sync, and the KV cache of every unfinished response.
                metrics |= {"timing/resharding_to_infer": 0.0, "timing/resharding_to_train": 0.0}
                probes, batch = [], manager.collect(run.progress, metrics)
            else:
                with generating(actor, rollout, sync, metrics):
                    probes = rollout.probe() if partial else []
                    batch = manager.collect(run.progress, metrics)  # generate, reward, filter
            if batch is None or not run.accepts(batch):
                return
            if partial:
                metrics |= batch.staleness(actor.weight_version) | check_logprobs(actor, rollout, probes)
            run.display.status("training")
            metrics |= actor.update(batch.groups, run.advantages(batch, metrics), batch.rewards)
        run.end_rl_iteration(batch, metrics)


@contextlib.contextmanager
def generating(actor: ActorGroup, rollout: RolloutGroup, sync: WeightSync, metrics: Metrics) -> Iterator[None]:
    """Gives the devices' memory to the engines, with the actor's present weights, and then back to the actor.

    The parameters leave only after the sync, and the KV cache wakes only after that, so the two never meet.
    """
    with timed(metrics, "resharding_to_infer"):
        actor.offload("optimizer", "gradients")
        rollout.wake("weights")
        sync.update_weights(actor, rollout)
        actor.offload("parameters")
        rollout.wake("kv_cache")
    failure = None
    try:
        yield
    except (InputError, RewardsFailed) as error:
        # Bad data or a failing verifier leaves the workers healthy, so the actor comes back and can be saved.
        failure = error
    with timed(metrics, "resharding_to_train"):
        rollout.sleep()
        actor.onload()
    if failure:
        raise failure
