"""Whole runs with a critic or a teacher."""

import json
import os
import signal

import pytest
import torch
from support.runs import assert_engine_agrees, assert_same_run, column, exported, metrics_of

from mm_rl.checkpoint.run_format import RunCheckpoint, read_manifest
from mm_rl.models.critic_weights import critic_weights
from mm_rl.models.families import read_architecture

PPO = {"adv_estimator": "gae", "lam": 0.9, "critic_config.lr": 1e-3, "global_batch_size": 2, "mini_batch_size": 1}
ALONE = {"use_task_rewards": False, "verifier_function": None, "n_samples_per_prompt": 1}
TP2_PP2 = {"num_npus": 4, "tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}


def critic_of(checkpoint):
    model = read_architecture(checkpoint)
    stored = RunCheckpoint(checkpoint, model, critic=True)
    return {
        name: one for weight in critic_weights(model) for name, one in zip(weight.hf, stored.read(weight), strict=True)
    }


@pytest.mark.parametrize(
    "layout",
    [{"num_npus": 2, "bf16": True}, pytest.param(TP2_PP2, marks=pytest.mark.slow)],
    ids=["dp2-bf16", "tp2-pp2"],
)
def test_a_run_with_both_resumes_bit_for_bit(train, qwen, tmp_path, before_update, layout):
    run = PPO | layout | {"distillation_config.load": qwen(seed=2), "loss_mode": "forward_kl_topk", "train_iters": 3}
    run |= {"critic_warmup": 2, "critic_config.epochs": 2, "critic_config.lr_decay_style": "cosine"}
    unbroken = train(**run, save=tmp_path / "unbroken", try_worst_case_batch=True).folder
    assert column(unbroken, "train/optimizer_steps") == [0, 2, 4]
    assert column(unbroken, "critic/optimizer_steps") == [4, 8, 12]
    assert len(set(column(unbroken, "critic/lr"))) == 3 and min(column(unbroken, "distillation/divergence")) > 0

    before_update(lambda iteration, _: iteration == 2 and os.kill(os.getpid(), signal.SIGTERM))
    assert [train(**run).iteration for _ in range(2)] == [2, 3]
    assert_same_run(tmp_path / "run", unbroken)
    found, wanted = (critic_of(folder / "iter_0000003") for folder in (tmp_path / "run", unbroken))
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)
    assert read_manifest(unbroken / "iter_0000003").format_version == 3
    assert found["score.weight"].any() and "lm_head.weight" not in found and "score.weight" not in exported(unbroken)


def test_distillation_alone_needs_no_answers_and_routes_rows_to_teachers(train, qwen, tmp_path):
    """A student that is its own teacher diverges by 0, so the other teacher's rows show."""
    rows = [{"problem": "Find x.", "data_source": source} for source in ("own", "own", "other/a", "other/b")]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = {"teacher_routes": {"own": str(qwen()), "other/*": str(qwen(seed=2))}, "data_path": tmp_path / "rows.jsonl"}
    run = train(**ALONE, **keys, global_batch_size=2, no_shuffle=True, lr=0, loss_mode="k2").folder
    own, other = column(run, "distillation/divergence")
    assert own < 1e-9 and other > 0.1
    assert_engine_agrees(run)
    assert not any("accuracy" in name for name in metrics_of(run)[0])
    assert read_manifest(run / "iter_0000002").format_version == 1


@pytest.mark.slow
def test_a_branch_takes_the_critic_in_another_layout(train, tmp_path):
    first = train(**PPO, train_iters=1, save=tmp_path / "first").folder / "iter_0000001"
    branch = train(**PPO | {"critic_config.lr": 0}, load=first, num_npus=2, tensor_model_parallel_size=2).folder
    assert column(branch, "critic/optimizer_steps") == [4]
    torch.testing.assert_close(critic_of(branch / "iter_0000002"), critic_of(first), atol=0, rtol=0)
    plain = train(load=first, save=tmp_path / "plain").folder
    assert read_manifest(plain / "iter_0000002").format_version == 1


@pytest.mark.slow
def test_lora_with_disaggregated_rollout(train, qwen, tmp_path):
    run = PPO | {"lora_rank": 4, "use_integrated_worker": False, "n_samples_per_prompt": 1, "init_kl_coef": 0.1}
    run |= {"distillation_config.load": qwen(seed=2), "loss_mode": "k1", "use_policy_gradient": True}
    train(**run)
    folder = train(**run, train_iters=3).folder
    assert column(folder, "critic/optimizer_steps") == [2, 4, 6] and (folder / "adapter").is_dir()
    name = "model.layers.0.mlp.down_proj.weight"
    assert not torch.equal(*(critic_of(folder / f"iter_000000{number}")[name] for number in (2, 3)))


@pytest.mark.slow
def test_a_dense_actor_beside_models_with_experts_and_fewer_rows_of_vocabulary(train, tiny, rows_for, tmp_path):
    sparse = tiny("qwen3_moe")
    actor = tiny("qwen3", vocab_size=read_architecture(sparse).vocabulary + 200)
    run = PPO | {"load": actor, "data_path": rows_for("qwen3"), "train_iters": 1, "mini_batch_size": 2}
    run |= {"distillation_config.load": sparse, "critic_config.load": sparse, "num_npus": 2}
    whole = train(**run, save=tmp_path / "whole").folder
    spread = train(**run, expert_model_parallel_size=2).folder
    for name in ("distillation/divergence", "actor/grad_norm", "critic/grad_norm"):
        assert column(spread, name) == pytest.approx(column(whole, name), rel=1e-4)
