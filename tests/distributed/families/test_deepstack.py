"""Qwen3-VL's levels reach the right tokens and layers in every layout, and their gradients come back."""

import pytest
import torch
from support.exports import assert_vllm_loads
from support.families import write_family
from support.live_tensors import measure_update, measured_recipe
from support.runs import assert_engine_agrees, column, exported
from support.updates import assert_same_update, fixed_rollout, run_update

from mm_rl.models.assets import find_assets
from mm_rl.planning.memory import passes_by_stage

slow = pytest.mark.slow
TP2 = {"num_npus": 2, "tensor_model_parallel_size": 2}
CP2 = {"num_npus": 2, "context_parallel_size": 2}
RECOMPUTE = {"recompute_granularity": "full"}


@pytest.mark.parametrize(
    ("frozen", "layout"),
    [
        pytest.param((), TP2 | CP2 | RECOMPUTE | {"num_npus": 4, "sequence_parallel": True}, id="tp2-sp-cp2-recompute"),
        pytest.param(("tower",), TP2, id="tp2-frozen-tower"),
        pytest.param(("tower", "projector"), RECOMPUTE, id="all-frozen-recompute"),
        pytest.param(("projector",), RECOMPUTE | {"recompute_num_layers": 3}, id="frozen-projector", marks=slow),
        pytest.param((), RECOMPUTE | {"recompute_method": "block"}, id="one-layer-recomputed", marks=slow),
        pytest.param((), {"recompute_granularity": "selective", "share_prompt": False}, id="unshared", marks=slow),
        pytest.param((), {"num_npus": 2}, id="dp2", marks=slow),
    ],
)
def test_the_same_update_as_transformers(workers, tiny, mixed_rows, frozen, layout):
    case = fixed_rollout(tiny("qwen3_vl"), mixed_rows, frozen=frozen)
    assert_same_update(run_update(workers, case, **layout), case.expected)


@slow
@pytest.mark.parametrize("layout", [{"pipeline_model_parallel_size": 4}, TP2 | {"pipeline_model_parallel_size": 2}])
def test_three_levels_cross_the_stages(workers, mixed_rows, tmp_path, layout):
    """The tower's last block is a level too, and its heads have the size 72 of the 8B's."""
    vision = {"deepstack_visual_indexes": [0, 1, 2], "hidden_size": 144}
    folder = write_family("qwen3_vl", tmp_path, vision=vision, num_hidden_layers=4, tie_word_embeddings=True)
    case, layout = fixed_rollout(folder, mixed_rows), layout | RECOMPUTE | {"num_npus": 4}
    layout["sequence_parallel"] = "tensor_model_parallel_size" in layout
    assert_same_update(run_update(workers, case, **layout), case.expected)


def lose_what_is_not_synced(worker):
    """As sleep at level 2 may on a device."""
    engine, load = worker.engine, worker.engine.load_weights

    def lose_and_load(*arguments, **options):
        for level in engine._runner.get_model().deepstack_input_embeds:
            level.normal_()
        load(*arguments, **options)

    engine.load_weights = lose_and_load
    tower, worker.tower_calls = worker.actor.model.image_encoder.encoder, []
    tower.register_forward_hook(lambda *_: worker.tower_calls.append(1))


@pytest.mark.parametrize("family", [pytest.param("qwen3_vl", marks=slow), "qwen3_vl_moe"])
def test_a_run_takes_the_engines_levels_and_vllm_loads_its_export(train, workers, tiny, mixed_rows, family):
    # Steps shorter than a prompt, so that some hold a part of an image and some only text.
    keys = {"load": tiny(family), "max_tokens": 6, "max_num_batched_tokens": 48, "filter_groups_enable": False}
    keys |= {"routing_replay": "engine"} if family == "qwen3_vl_moe" else {}
    run = train(lose_what_is_not_synced, **keys).folder
    assert_engine_agrees(run)
    # The one call is the check of the engine's features.
    assert workers.last.run_on([0], lambda worker: worker.tower_calls) == [[1]]
    assert_vllm_loads(workers, run / "hf", mixed_rows)


@slow
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_vl_moe"])
def test_sft_and_a_lora_run_in_bf16_on_two_ranks(train, tiny, mixed_rows, tmp_path, family):
    keys = {"stage": "sft", "load": tiny(family), "val_data_path": mixed_rows, "adam_eps": 0.01}
    keys |= {"freeze_vision_tower": False, "freeze_projector": False}
    alone, spread = train(**keys, save=tmp_path / "alone").folder, train(**keys, **CP2, save=tmp_path / "cp").folder
    for name in ("train/loss", "val/loss", "actor/grad_norm"):
        assert column(spread, name) == pytest.approx(column(alone, name), rel=1e-4)

    layout = TP2 | {"sequence_parallel": True, "infer_tensor_parallel_size": 2}
    run = train(load=alone / "hf", lora_rank=4, bf16=True, lr=0.01, **layout).folder
    assert max(column(run, "rollout/logprob_gap_mean")) < 0.05
    name = "model.visual.deepstack_merger_list.1.linear_fc2.weight"
    assert not torch.equal(exported(run)[name], exported(alone)[name].bfloat16())


@slow
@pytest.mark.parametrize(
    "keys",
    [
        TP2 | {"sequence_parallel": True},
        RECOMPUTE | {"freeze_projector": False},
        {"freeze_vision_tower": False, "freeze_projector": False},
        RECOMPUTE | {"freeze_vision_tower": False, "freeze_projector": False},
    ],
)
def test_the_planned_peaks_are_within_15_percent(workers, tiny, keys):
    # With this MLP the budget holds four whole prompts, so that the measured batch is a fullest one.
    config = measured_recipe(tiny("qwen3_vl", intermediate_size=544), **keys)
    model, measured = find_assets(config.model).architecture, measure_update(workers, config)[0]
    planned = {phase: passes_by_stage(config, model, phase)[0].total for phase in ("logprob", "update")}
    assert planned == pytest.approx({phase: measured[phase] for phase in planned}, rel=0.15)
