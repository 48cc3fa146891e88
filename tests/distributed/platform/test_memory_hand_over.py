"""What must have happened before the engine takes its memory."""

import pytest
import torch.distributed as dist
from support.families import write_family
from support.material import COIN, recipe

from mm_rl.models.families import read_architecture
from mm_rl.planning.fullest import fullest_micro_batches, passes_of
from mm_rl.workers.actor import ActorWorker

BOTH = [0, 1]
COLLECTIVES = ("allreduce", "broadcast", "_allgather_base", "_reduce_scatter_base", "alltoall_base", "send", "recv")
COLLECTIVES += ("allreduce_coalesced", "allgather_into_tensor_coalesced", "reduce_scatter_tensor_coalesced")


def test_cached_memory_is_released_before_each_wake_although_nothing_is_offloaded(train, workers):
    def watch(worker):
        worker.steps, platform = [], worker.platform
        platform.release_memory = lambda: worker.steps.append("release")
        worker.engine.wake = worker.steps.append

    def stop(worker):
        del worker.platform.release_memory
        return worker.steps

    train(watch, train_iters=1, offload_train_param=False, offload_train_grad=False, offload_train_optimizer=False)
    assert workers.last.run_on([0], stop) == [["release", "weights", "release", "kv_cache"]]


def watch_groups(worker):
    worker.used = set()
    worker.collectives = {name: getattr(dist.ProcessGroup, name) for name in COLLECTIVES}

    def noting(collective):
        def call(group, *arguments, **options):
            if group.size() > 1:
                worker.used.add(group.group_desc)
            return collective(group, *arguments, **options)

        return call

    for name, collective in worker.collectives.items():
        setattr(dist.ProcessGroup, name, noting(collective))


def take_used(worker):
    used, worker.used = worker.used, set()
    return used


def stop_watching(worker):
    for name, collective in worker.collectives.items():
        setattr(dist.ProcessGroup, name, collective)


def run_an_iteration(worker, passes):
    for purpose, micro_batches in passes.items():
        worker.worker(ActorWorker).dry_run(purpose, micro_batches)
    worker.actor.optimizer.step()
    list(worker.actor.hf_tensors())


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        (None, {"tensor_model_parallel_size": 2, "use_distributed_optimizer": False}),
        (None, {"pipeline_model_parallel_size": 2}),
        (None, {"context_parallel_size": 2}),
        ("qwen3_moe", {"expert_model_parallel_size": 2, "routing_replay": "engine"}),
        ("qwen3_moe", {"tensor_model_parallel_size": 2, "sequence_parallel": True, "routing_replay": "trainer"}),
    ],
)
def test_no_group_is_first_used_after_the_trainer_is_built(workers, qwen, tmp_path, family, layout):
    model = write_family(family, tmp_path) if family else qwen(tied=True)
    group = workers.of(recipe(load=model, num_npus=2, max_prompt_length=80, verifier_function=[COIN], **layout))
    group.run_on(BOTH, watch_groups)
    try:
        group.build_actor()
        early = group.run_on(BOTH, take_used)
        config, decoder = group.config, read_architecture(model).decoder
        passes = {purpose: fullest_micro_batches(config, decoder, purpose) for purpose in passes_of(config)}
        group.run_on(BOTH, run_an_iteration, passes)
        late = group.run_on(BOTH, take_used)
    finally:
        group.run_on(BOTH, stop_watching)
    assert all(late)
    assert [after - before for before, after in zip(early, late, strict=True)] == [set(), set()]
