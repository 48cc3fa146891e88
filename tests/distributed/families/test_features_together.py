"""Features that meet only in the whole loop."""

import pytest
from support.callers import TOOLS, call, make_caller
from support.families import write_family
from support.runs import assert_engine_agrees, column


def test_sft_with_experts_and_context_parallelism_has_the_losses_of_one_rank(train, tiny, rows_for, tmp_path):
    rows = rows_for("qwen3_moe")
    keys = {"stage": "sft", "load": tiny("qwen3_moe"), "data_path": rows, "val_data_path": rows, "adam_eps": 0.01}
    alone = train(**keys, save=tmp_path / "alone").folder
    spread = train(**keys, num_npus=2, context_parallel_size=2, expert_model_parallel_size=2).folder
    for name in ("train/loss", "val/loss", "actor/grad_norm"):
        assert column(spread, name) == pytest.approx(column(alone, name), rel=1e-4)


def test_episodes_replay_the_engines_routes_under_lora_on_ranks_of_their_own(train, rows_for, tmp_path):
    model = make_caller(write_family("qwen3_moe", tmp_path / "model", vocab_size=401), [call("dawdle")])
    keys = {"tools": [f"{TOOLS}:dawdle"], "describe_tools": False, "max_tokens": 200, "max_turns": 3, "lora_rank": 2}
    keys |= {"use_integrated_worker": False, "max_staleness": 0, "rl_config.rollout_resource.num_npus": 2}
    run = train(**keys, load=model, data_path=rows_for("qwen3_moe"), routing_replay="engine", algorithm="grpo").folder
    assert_engine_agrees(run)
    assert min(column(run, "episode/turns")) > 1.3
    assert min(column(run, "moe/replayed_routes")) > 0.99 and max(column(run, "moe/differing_routes")) < 0.01
