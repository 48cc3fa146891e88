"""Tensor parallelism above the number of key/value heads."""

import pytest
import torch
from support.in_process import output_of
from support.material import recipe
from support.runs import assert_engine_agrees, exported
from support.updates import assert_same_update, fixed_rollout, run_update, weights_of
from support.weight_files import hf_state, rank_state

TP4 = {"num_npus": 4, "tensor_model_parallel_size": 4}
TP2_ON_4 = TP4 | {"tensor_model_parallel_size": 2}
SP = {"sequence_parallel": True}
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "kv_heads", "layout"),
    [
        pytest.param("qwen3", 2, TP4, id="norms-tp4"),
        pytest.param("qwen2", 2, TP4 | SP | {"recompute_granularity": "full"}, id="biases-tp4-sp-recompute"),
        pytest.param("qwen3", 1, TP4 | SP, id="four-copies", marks=slow),
        pytest.param("qwen3", 1, TP2_ON_4, id="tp2-dp2", marks=slow),
        pytest.param("qwen3", 1, TP2_ON_4 | {"context_parallel_size": 2}, id="tp2-cp2", marks=slow),
        pytest.param("qwen3_moe", 2, TP4 | SP | {"expert_model_parallel_size": 4}, id="tp4-ep4", marks=slow),
    ],
)
def test_the_update_is_the_oracles(workers, tiny, rows_for, family, kv_heads, layout):
    model = tiny(family) if kv_heads == 2 else tiny(family, num_key_value_heads=kv_heads)
    case = fixed_rollout(model, rows_for(family))
    assert_same_update(run_update(workers, case, **layout), case.expected)


def test_a_megatron_folder_cuts_the_fused_rows_evenly_as_megatron_does(workers, tiny, rows_for, tmp_path):
    output_of("convert", "hf-to-megatron", tiny("qwen2"), tmp_path / "out", "--tp", 4)
    published = hf_state(tiny("qwen2"))
    query, key, value = (published[f"model.layers.1.self_attn.{part}_proj.weight"] for part in "qkv")
    # The second key/value head has two query heads, and so rank 2 has only queries.
    third, fourth = (rank_state(tmp_path / "out", rank) for rank in ("02", "03"))
    name = "text_decoder.decoder.layers.1.self_attention.linear_qkv.weight"
    assert third[name].equal(query[64:]) and fourth[name].equal(torch.cat([key[32:], value[32:]]))

    group = workers.of(recipe(load=tmp_path / "out", data_path=rows_for("qwen2"), **TP4))
    group.build_actor()
    torch.testing.assert_close(group.run_on(range(4), weights_of)[3], published, atol=0, rtol=0)


@slow
def test_a_run_resumes_under_other_sizes_and_the_engine_agrees(train, tiny, rows_for, tmp_path):
    keys = {"load": tiny("qwen3"), "data_path": rows_for("qwen3"), "adam_eps": 0.01, "num_npus": 4}
    keys |= {"infer_tensor_parallel_size": 4, "max_tokens": 6}
    unbroken = train(**keys, train_iters=3, save=tmp_path / "unbroken").folder
    for iteration, tp in enumerate((4, 2, 4), 1):
        run = train(**keys, tensor_model_parallel_size=tp, train_iters=iteration).folder
    assert_engine_agrees(run)
    torch.testing.assert_close(exported(run), exported(unbroken), atol=1e-6, rtol=0)
