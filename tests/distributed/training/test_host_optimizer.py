"""The optimizer on the host, against Hugging Face's training and against the optimizer on the device."""

import threading

import pytest
import torch
from support.material import recipe
from support.runs import assert_same_run
from support.updates import assert_same_update, fixed_rollout, run_update, train_on, weights_of

from mm_rl.workers.actor import ActorWorker

HOST = {"optimizer_cpu_offload": True}


def state_of(worker):
    owned = list(worker.actor.optimizer.owned_state())
    return {(one.name, kind): tensor.cpu().clone() for one in owned for kind, tensor in one.tensors.items()}


def device_bytes_per_entry(worker):
    """What Megatron's optimizer holds beside the parameters and their gradients."""
    optimizer = worker.actor.optimizer
    tensors = [
        tensor
        for part in optimizer._parts
        for master in part.get_parameters()
        for tensor in (master, *(value for value in part.optimizer.state[master].values() if value.ndim))
    ]
    shared = [tensor for one in worker.actor.model.parameters() for tensor in (one, getattr(one, "main_grad", one))]
    sizes = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    for tensor in shared:
        sizes.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(sizes.values()) / sum(owned.span.stop - owned.span.start for owned in optimizer.owned_state())


def step_in_small_pieces(worker):
    host = worker.actor.optimizer.host
    host._gradient = host._gradient[:1000]


def test_an_update_on_the_host_is_hugging_faces(workers, qwen, mixed_rows):
    case = fixed_rollout(qwen(), mixed_rows)
    assert_same_update(run_update(workers, case, step_in_small_pieces, num_npus=2, **HOST), case.expected)


@pytest.mark.parametrize(
    ("share", "layout"),
    [
        (0.5, {}),
        (1, {"tensor_model_parallel_size": 2, "use_distributed_optimizer": False}),
        pytest.param(1, {"pipeline_model_parallel_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_ten_updates_in_bf16_give_the_devices_weights(workers, qwen, mixed_rows, share, layout):
    case = fixed_rollout(qwen(), mixed_rows)
    # The stored log-probs are the first weights', and the second mini-batch has a rate of its own.
    run = case.values | layout | {"num_npus": 2, "bf16": True, "logprob_gap_limit": 100, "lr_decay_style": "cosine"}

    def trained(**keys):
        group = workers.of(config := recipe(**run | keys, train_iters=5))
        dp_ranks = group.build_actor()
        before = group.run_on([0, 1], weights_of)
        for _ in range(5):
            metrics = train_on(group, dp_ranks, config, case.groups)
        assert metrics[0]["train/optimizer_steps"] == 10
        weights = group.run_on([0, 1], weights_of)
        assert not any(torch.equal(weights[0][name], old) for name, old in before[0].items() if "down_proj" in name)
        return weights, group.run_on([0, 1], state_of), group.run_on([0, 1], device_bytes_per_entry)

    *wanted, on_device = trained()
    *found, beside_host = trained(**HOST, optimizer_offload_fraction=share)
    torch.testing.assert_close(found, wanted)
    assert on_device == [12, 12]
    assert all(12 * (1 - share) - 1.5 < size <= 12 * (1 - share) for size in beside_host)


def test_a_checkpoint_of_either_resumes_with_the_other(train, tmp_path):
    run = {"num_npus": 2, "bf16": True, "global_batch_size": 2, "save_interval": 1}
    unbroken = train(**run, train_iters=3, save=tmp_path / "unbroken").folder
    for iterations, on_host in ((1, False), (2, True), (3, False)):
        folder = train(**run, train_iters=iterations, optimizer_cpu_offload=on_host).folder
    assert_same_run(folder, unbroken)


def test_a_step_waits_for_the_save_that_reads_the_hosts_state(workers, qwen, mixed_rows, tmp_path):
    from safetensors.torch import load_file

    case = fixed_rollout(qwen(), mixed_rows)
    group = workers.of(config := recipe(**case.values | HOST, num_npus=2))
    dp_ranks = group.build_actor()
    (before,) = group.run_on([0], state_of)

    def keep_the_disk_busy_until_a_second_after_the_first_pass(worker):
        passed, step = threading.Event(), worker.actor.optimizer.step
        worker.actor.writer._thread.submit(passed.wait, 120)
        worker.actor.optimizer.step = lambda: threading.Timer(1, passed.set).start() or step()

    group.run_on([0], keep_the_disk_busy_until_a_second_after_the_first_pass)
    group.actors.call(ActorWorker.save, tmp_path, False).result()
    train_on(group, dp_ranks, config, case.groups)
    assert group.actors.call(ActorWorker.finish_save).result() == [None, None]
    wanted = {f"{kind}/{name}": tensor for (name, kind), tensor in before.items()}
    torch.testing.assert_close(load_file(tmp_path / "rank_00000.safetensors"), wanted, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "keys"),
    [("qwen3_moe", {"expert_model_parallel_size": 2}), ("qwen2_5_vl", {"adv_estimator": "gae"})],
    ids=["experts", "critic"],
)
def test_experts_and_a_critic_resume_on_the_host(train, tiny, rows_for, tmp_path, family, keys):
    run = keys | {"load": tiny(family), "data_path": rows_for(family), "num_npus": 2, "bf16": True}
    run |= {"global_batch_size": 2}
    unbroken = train(**run, save=tmp_path / "unbroken").folder
    train(**run | HOST, train_iters=1)
    assert_same_run(train(**run | HOST, optimizer_offload_fraction=0.5).folder, unbroken)
