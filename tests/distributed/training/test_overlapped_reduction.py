"""Gradients are reduced during the backward pass, whatever each rank's inputs are."""

import pytest
from support.material import recipe, write_mixed_rows
from support.updates import assert_same_update, fixed_rollout, run_update

from mm_rl.workers.actor import ActorWorker

BOTH = [0, 1]
SMALL_BUCKETS = {"num_npus": 2, "ddp_bucket_size": 2000}


def note_events(worker):
    """Per step: the number of each bucket as it starts, and "end" where the backward pass ends."""
    ddp, worker.events = worker.actor.optimizer.ddp, []
    worker.buckets = len(buckets := ddp.bucket_groups + ddp.expert_parallel_bucket_groups)

    def noting(owner, method, event):
        call = getattr(owner, method)

        def noted(*arguments, **options):
            if getattr(owner, "grad_reduce_handle", None) is None:
                worker.events.append(event)
            call(*arguments, **options)

        setattr(owner, method, noted)

    noting(ddp, "finish_grad_sync", "end")
    for number, bucket in enumerate(buckets):
        noting(bucket, "start_grad_sync", number)


def early_share(workers):
    """Of the buckets, those that start before the first step's pass ends. The ranks must agree on every event."""
    (events, buckets), other = workers.last.run_on(BOTH, lambda worker: (worker.events, worker.buckets))
    assert (events, buckets) == other
    return events.index("end") / buckets


@pytest.mark.parametrize(("overlap", "least", "most"), [(True, 0.3, 0.9), (False, 0, 0)])
def test_one_rank_has_no_image_and_then_only_filler(workers, qwen, tmp_path, overlap, least, most):
    case = fixed_rollout(qwen(), write_mixed_rows(tmp_path, (1, 0, 0, 0, 0, 0)), mini_batch_size=5)
    changes = SMALL_BUCKETS | {"overlap_grad_reduce": overlap, "micro_batch_size": 1}
    assert_same_update(run_update(workers, case, note_events, **changes), case.expected)
    assert least <= early_share(workers) <= most


def test_a_reduction_that_fails_its_check_on_one_rank_is_dropped_by_all(workers, qwen):
    def build_with_a_lost_gradient(worker):
        from megatron.core.distributed import DistributedDataParallel

        finish = DistributedDataParallel.finish_grad_sync

        def lose(ddp):
            finish(ddp)
            ddp.buffers[0].grad_data.mul_(1 - worker.info.rank)

        DistributedDataParallel.finish_grad_sync = lose
        try:
            worker.worker(ActorWorker).build(None, False)
        finally:
            DistributedDataParallel.finish_grad_sync = finish
        actor = worker.worker(ActorWorker).actor
        return actor.optimizer.ddp.ddp_config.overlap_grad_reduce, actor.warnings

    group = workers.of(recipe(load=qwen(), **SMALL_BUCKETS))
    group.create_actor()
    first, second = group.run_on(BOTH, build_with_a_lost_gradient)
    assert first == (False, [])
    assert not second[0] and "reduction gives wrong sums" in second[1][0]
