"""Engine and trainer see the same policy on every iteration, and a run notices when they do not."""

import pytest
import torch
from safetensors.torch import load_file
from support.material import recipe
from support.runs import assert_engine_agrees, column, exported
from support.updates import weights_of

from mm_rl.errors import SelfCheckError
from mm_rl.platform.memory_tracker import ACTOR_STATE
from mm_rl.workers.actor import ActorWorker
from mm_rl.workers.rollout import RolloutWorker

TRAINED_TOWER = {"freeze_vision_tower": False, "freeze_projector": False}
CASES = {
    "tp2-two-replicas": {"num_npus": 2, "tensor_model_parallel_size": 2},
    "temperature": {"temperature": 0.7},
    "truncated-sampling": {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "min_p": 0.01},
    "prompts-split-over-steps": {"max_num_batched_tokens": 48},
    "pp2-engine-tp2": {"num_npus": 2, "pipeline_model_parallel_size": 2, "infer_tensor_parallel_size": 2},
    "small-buckets-no-offload": {"num_npus": 2, "sync_bucket_mib": 0.01, "offload_train_param": False}
    | {"offload_train_grad": False, "offload_train_optimizer": False},
}


@pytest.mark.parametrize("case", CASES)
def test_agreement_while_the_tower_changes(train, qwen, case):
    run = train(**CASES[case], **TRAINED_TOWER, train_iters=3).folder
    assert_engine_agrees(run)
    before = {name.removeprefix("model."): value for name, value in load_file(qwen() / "model.safetensors").items()}
    name = "visual.blocks.0.attn.qkv.weight"
    assert (exported(run)[name] - next(value for key, value in before.items() if key.endswith(name))).abs().max() > 1e-3


def test_engine_tp_above_the_key_value_heads_with_tied_embeddings(train, qwen):
    run = train(load=qwen(tied=True, num_key_value_heads=1), num_npus=2, infer_tensor_parallel_size=2).folder
    assert_engine_agrees(run)


@pytest.mark.parametrize("temperature", [1.0, 0.3])
def test_a_healthy_bf16_run_is_not_stopped(train, temperature):
    layout = {"num_npus": 2, "tensor_model_parallel_size": 2}
    result = train(**layout, **TRAINED_TOWER, bf16=True, temperature=temperature, train_iters=4, init_kl_coef=0.1)
    assert result.ending == "finished"
    print(gaps := column(result.folder, "rollout/logprob_gap_mean"))
    assert 1e-4 < max(gaps) < 0.03 / temperature
    assert {tensor.dtype for tensor in exported(result.folder).values()} == {torch.bfloat16}


def from_the_second_sync(change):
    def sabotage(worker):
        rollout = worker.worker(RolloutWorker)
        load = rollout.load_weights

        def load_weights(tensors, version):
            if version:
                change(worker, lambda pairs=tensors: load(pairs, version))
            else:
                load(tensors, version)

        rollout.load_weights = load_weights

    return sabotage


def skip_the_sync(worker, sync):
    pass


def claim_to_have_synced(worker, sync):
    worker.engine.weight_version += 1


def drop_a_tensor(worker, sync):
    sync(pair for pair in worker.actor.hf_tensors() if pair[0] != "model.layers.1.self_attn.k_proj.bias")


def let_the_engine_ignore_a_tensor(worker, sync):
    model = worker.engine._runner.get_model()
    load = model.load_weights
    model.load_weights = lambda weights: load(
        pair for pair in weights if pair[0] != "model.layers.0.mlp.up_proj.weight"
    )
    sync()


def skipping(reset):
    def change(worker, sync):
        setattr(worker.engine._vllm, reset, lambda **_: True)
        sync()

    return change


FAULTS = {
    "skipped-sync": (skip_the_sync, "a weight sync was skipped"),
    "stale-weights": (claim_to_have_synced, "Engine and trainer disagree"),
    "dropped-tensor": (drop_a_tensor, "lost 1 tensors, such as model.layers.1.self_attn.k_proj.bias"),
    "ignored-tensor": (let_the_engine_ignore_a_tensor, "layers.0.mlp.gate_up_proj.weight is not what the trainer sent"),
    "prefix-cache": (skipping("reset_prefix_cache"), "prefix cache still holds"),
    "encoder-cache": (skipping("reset_encoder_cache"), "image encoder cache still holds"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_sync_is_caught(train, tmp_path, fault):
    change, message = FAULTS[fault]
    # In bf16 at a real learning rate, the log-probs could not show most of these.
    realistic = {} if fault == "stale-weights" else {"bf16": True, "lr": 1e-5}
    with pytest.raises(SelfCheckError, match=message):
        train(from_the_second_sync(change), **realistic)
    assert column(tmp_path / "run", "iteration") == [1]


def held_bytes(worker):
    model, optimizer = worker.actor.model, worker.actor.optimizer
    parts = {
        "offload_train_param": model.parameters(),
        "offload_train_grad": [buffer.grad_data for buffer in optimizer.ddp.buffers],
        "offload_train_optimizer": [
            tensor
            for master in optimizer._megatron.get_parameters()
            for tensor in (master, *(optimizer._adam.state[master][kind] for kind in ("exp_avg", "exp_avg_sq")))
        ],
    }
    return {part: sum(tensor.untyped_storage().nbytes() for tensor in tensors) for part, tensors in parts.items()}


def test_each_offload_switch_frees_its_part_alone(train, workers):
    switches = ("offload_train_param", "offload_train_grad", "offload_train_optimizer")
    folder = train(train_iters=1).folder
    for switch in switches:
        config = recipe(load=folder / "hf", bf16=True, **{name: name == switch for name in switches})
        group = workers.of(config)
        group.build_actor()
        (weights,), (before,) = group.run_on([0], weights_of), group.run_on([0], held_bytes)
        group.actors.call(ActorWorker.offload, ACTOR_STATE).result()
        assert min(before.values()) > 0
        assert group.run_on([0], held_bytes) == [before | {switch: 0}]
        group.actors.call(ActorWorker.onload).result()
        assert group.run_on([0], held_bytes) == [before]
        torch.testing.assert_close(group.run_on([0], weights_of)[0], weights, atol=0, rtol=0)
