"""The automatic layout, and the plan of LoRA, SFT, experts, placement and chains. Sizes are worked out by hand."""

import json

import pytest
import yaml
from support.families import FAMILIES, write_family
from support.in_process import output_of
from support.material import recipe, reference, settings
from support.published_sizes import write_published_config

from mm_rl.config.checks import check_config
from mm_rl.models.families import read_architecture
from mm_rl.planning.layout import check_layout
from mm_rl.planning.search import settle_layout
from mm_rl.planning.summary import summarize

GIB = 2**30
LARGE = {"bf16": True, "global_batch_size": 64, "max_prompt_length": 1024, "max_tokens": 2048, "num_npus": 8}
PARAMETERS = 8_292_166_656
# Layers, experts, matrices, width, hidden size.
EXPERTS = 48 * 128 * 3 * 768 * 2048
BESIDE_EXPERTS = 30_532_122_624 - EXPERTS


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_published_config(tmp_path_factory.mktemp("7b"), "7b")


@pytest.fixture
def sparse():
    return reference("data/model-configs/Qwen3-30B-A3B")


def plan(model, device=None, **values):
    return summarize(recipe(**LARGE | {"load": model} | values), device)


def state(found):
    return tuple(found["memory_parts"]["update"][part] for part in ("weights", "gradients", "optimizer"))


def test_lora_has_state_for_its_adapters_and_no_second_model(dense):
    found = plan(dense, lora_rank=8, lora_target_modules=["q_proj", "v_proj"], init_kl_coef=0.1)
    adapters = 28 * 8 * ((3584 + 3584) + (3584 + 512))
    assert found["trained_parameters"] == adapters
    assert state(found) == (2 * (PARAMETERS + adapters), 4 * adapters, 12 * adapters // 8)
    assert found["memory_parts"]["reference"]["weights"] == found["host_memory"]["weights"] == state(found)[0]


def test_experts_are_split_by_ep_and_their_optimizer_by_the_rest(sparse):
    found = plan(
        sparse, num_npus=32, expert_model_parallel_size=8, context_parallel_size=2, infer_tensor_parallel_size=4
    )
    held = BESIDE_EXPERTS + EXPERTS // 8
    assert state(found) == (2 * held, 4 * held, 12 * (BESIDE_EXPERTS // 32 + EXPERTS // 8 // 4))
    assert found["memory_parts"]["rollout"]["weights"] == pytest.approx(2 * (BESIDE_EXPERTS + EXPERTS) / 4, rel=2e-3)


def test_sft_has_no_engine_and_one_sample_a_row(dense):
    found = plan(dense, 80, stage="sft", init_kl_coef=0.1, train_iters=None, train_epochs=2)
    assert list(found["memory"]) == ["update"]
    counts = ("samples_per_iteration", "optimizer_steps_per_iteration", "rollout_replicas", "iterations", "epochs")
    assert [found[name] for name in counts] == [64, 1, 0, None, 2]
    assert found["host_memory"]["weights"] == found["host_memory"]["engine_weights"] == 0


def test_trainer_and_engine_on_devices_of_their_own(dense):
    apart = {"use_integrated_worker": False, "rl_config.rollout_resource.num_npus": 2}
    found = plan(dense, 64, **apart, tensor_model_parallel_size=4)
    parts = found["memory_parts"]
    assert (parts["rollout"]["weights"], parts["rollout"]["optimizer"]) == (2 * PARAMETERS, 0)
    assert tuple(parts["sync"][part] for part in ("weights", "gradients", "optimizer")) == state(found)
    assert (found["rollout_replicas"], found["fit"]["least_devices"]) == (2, 4 + 1)
    served = plan(dense, 64, servers=["http://127.0.0.1:1"])
    assert (list(served["memory"]), served["rollout_replicas"]) == (["sync", "update"], 0)


def test_a_chain_is_planned_stage_by_stage(dense, tmp_path):
    stages = {
        "warm": {"megatron_training": {"stage": "sft"}},
        "rl": {"actor_config": {"lora_rank": 4}},
        "score": {"megatron_training": {"stage": "eval"}},
    }
    (tmp_path / "chain.yaml").write_text(
        yaml.safe_dump(settings(**LARGE, load=dense) | {"stages": stages}, sort_keys=False)
    )
    found = json.loads(output_of("plan", tmp_path / "chain.yaml", "--json", "--device-memory=64"))
    assert [stage["fit"]["fits"] for stage in found["stages"].values()] == [False, True, True]
    assert not found["fit"]["fits"]
    assert found["memory"]["update"] == found["stages"]["warm"]["memory"]["update"]
    assert (found["samples_per_iteration"], list(found["stages"]["score"]["memory"])) == (256, ["receive", "rollout"])
    assert output_of("plan", tmp_path / "chain.yaml").count("=== Stage") == 3


@pytest.mark.parametrize("device", [24, 40, 80])
def test_an_automatic_layout_fits_where_the_default_does_not(dense, device):
    assert not plan(dense, device, max_tokens=8192)["fit"]["fits"]
    found = plan(dense, device, max_tokens=8192, auto_layout=True)
    assert found["fit"]["fits"]
    assert plan(dense, device, max_tokens=8192, **found["automatic"])["memory"] == found["memory"]


def test_what_the_recipe_gives_stays(dense):
    given = {"tensor_model_parallel_size": 1, "infer_tensor_parallel_size": 2, "recompute_granularity": None}
    found = plan(dense, 64, auto_layout=True, **given)
    assert found["fit"]["fits"] and found["layout"]["pp"] > 1
    assert (found["layout"]["tp"], found["layout"]["engine_tp"]) == (1, 2)
    assert "actor_config.recompute_granularity" not in found["automatic"]


def test_where_nothing_fits_the_plan_says_what_would(dense):
    # Weights and gradients alone exceed this device, so the optimizer on the host does not help.
    found = plan(dense, 32, auto_layout=True, num_npus=1)
    assert found["automatic"] == {"actor_config.recompute_granularity": "full"}
    assert "rl_config.actor_resource.num_npus=8" in found["fit"]["overrides"]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_choice_is_a_layout_that_the_model_allows(family, tmp_path):
    model, layouts = read_architecture(write_family(family, tmp_path)), set()
    for ranks, device in [(1, None), (2, None), (2, 1), (3, 1), (4, 1)]:
        config = settle_layout(recipe(load=tmp_path, auto_layout=True, num_npus=ranks), model, device)
        check_config(config)
        check_layout(config, model)
        assert device or config.layout.dp == ranks
        layouts.add(config.layout.dp == ranks)
    assert layouts == {True, False}
