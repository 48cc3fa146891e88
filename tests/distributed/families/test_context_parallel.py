"""A packed sequence shared by several ranks gives the same update."""

import pytest
from support.runs import assert_engine_agrees
from support.updates import assert_same_update, fixed_rollout, run_update

CP2 = {"num_npus": 2, "context_parallel_size": 2}
TP2 = {"num_npus": 4, "tensor_model_parallel_size": 2}
CASES = {
    "images": ("qwen2_5_vl", CP2),
    "images-cp4-above-the-key-value-heads": ("qwen2_5_vl", {"num_npus": 4, "context_parallel_size": 4}),
    "images-tp2-sp-recompute": ("mistral3", CP2 | TP2 | {"sequence_parallel": True, "recompute_granularity": "full"}),
    "tp2-selective-recompute": ("qwen3", CP2 | TP2 | {"recompute_granularity": "selective"}),
    "pp2-tied": ("qwen3", CP2 | {"num_npus": 4, "pipeline_model_parallel_size": 2}),
    "dp2-plain-optimizer": ("llama", CP2 | {"num_npus": 4, "use_distributed_optimizer": False}),
    "ep4-tp2": ("qwen3_moe", CP2 | TP2 | {"sequence_parallel": True, "expert_model_parallel_size": 4}),
}
_SLOW = ("tp2-selective-recompute", "dp2-plain-optimizer")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in _SLOW)) for name in CASES])
def test_the_same_update_as_transformers(workers, tiny, rows_for, name):
    family, layout = CASES[name]
    case = fixed_rollout(tiny(family), rows_for(family))
    updates = run_update(workers, case, **layout)
    assert updates[0].metrics["rollout/logprob_gap_max"] < 1e-4
    assert_same_update(updates, case.expected)


def test_key_value_heads_that_neither_divide_nor_are_divided_by_the_ranks(workers, tiny, rows_for):
    case = fixed_rollout(tiny("llama", num_attention_heads=6, num_key_value_heads=3), rows_for("llama"))
    assert_same_update(run_update(workers, case, **CP2), case.expected)


def test_the_same_update_and_metrics_as_one_rank_with_a_loss_over_whole_samples(workers, tiny, rows_for):
    case = fixed_rollout(tiny("qwen3"), rows_for("qwen3"))
    loss = {"algorithm": "gspo", "entropy_coeff": 0.1, "init_kl_coef": 0.5}
    (alone,), shared = run_update(workers, case, **loss), run_update(workers, case, **loss, **CP2)
    assert_same_update(shared, alone)
    for name in ("actor/pg_loss", "actor/entropy", "actor/kl_loss", "actor/pg_clipfrac"):
        assert shared[0].metrics[name] == pytest.approx(alone.metrics[name], rel=1e-4)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        pytest.param("mistral3", CP2, marks=pytest.mark.slow),
        ("qwen3_moe", CP2 | TP2 | {"sequence_parallel": True, "expert_model_parallel_size": 4}),
    ],
)
def test_lora_gives_the_same_update_as_on_one_rank(workers, tiny, rows_for, family, layout):
    case = fixed_rollout(tiny(family), rows_for(family))
    lora = {"lora_rank": 4, "init_kl_coef": 0.5, "recompute_granularity": "full"}
    (alone,) = run_update(workers, case, **lora)
    trained = [name for name, gradient in alone.gradients[-1].items() if gradient.any()]
    assert trained and all(".lora_" in name and "experts" not in name for name in trained)
    assert_same_update(run_update(workers, case, **lora, **layout), alone)


def test_a_run_saves_and_syncs(train, tiny):
    # With the tower frozen, so that both ranks take the engine's features.
    run = {"load": tiny("mistral3"), "global_batch_size": 2, "max_tokens": 6, "use_distributed_optimizer": False}
    assert_engine_agrees(train(**run, **CP2, infer_tensor_parallel_size=2).folder)
