"""The token budgets and offloads that the planner chooses: the choice, its record and its check on the device."""

import json

import pytest
from support.in_process import output_of
from support.material import ROOT, recipe
from support.published_sizes import write_published_config

from mm_rl.checkpoint.run_format import read_manifest
from mm_rl.config.evaluating import evaluation_config
from mm_rl.models.families import read_architecture
from mm_rl.planning.defaults import choose_defaults, enlarged_passes, memory_in_use, repeat_choice
from mm_rl.planning.memory import training_phases
from mm_rl.planning.summary import summarize

GIB = 2**30
# Per device: 3.9 GiB of weights, 7.1 of gradients and 10.6 of optimizer state.
LARGE = {"bf16": True, "global_batch_size": 128, "mini_batch_size": 32, "n_samples_per_prompt": 8, "num_npus": 8}
LARGE |= {"max_prompt_length": 1024, "max_tokens": 2048, "tensor_model_parallel_size": 4, "sequence_parallel": True}
UPDATE = "rl_config.update_max_packing_token_size"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_published_config(tmp_path_factory.mktemp("7b"), "7b")


@pytest.fixture(scope="module")
def choose(folder):
    model = read_architecture(folder)
    return lambda gib, **values: choose_defaults(recipe(**LARGE | values, load=folder), model, gib and gib * GIB)


def offloads(config):
    return {part for part in ("gradients", "parameters", "optimizer") if getattr(config.engine, f"offload_{part}")}


@pytest.mark.parametrize("gib", [40, 64, 80])
def test_the_budget_is_the_largest_that_leaves_a_tenth_of_the_room(choose, folder, gib):
    def peak(budget):
        config = recipe(**LARGE, load=folder, use_dynamic_bsz=True, update_max_packing_token_size=budget)
        return training_phases(config, read_architecture(folder))["update"].total

    budget = choose(gib).token_budget("update")
    assert peak(budget) <= 0.9 * 0.95 * (gib - 3) * GIB < peak(budget + 1024)


def test_a_budget_stays_between_one_sample_and_what_is_of_use(choose):
    assert (choose(16).token_budget("update"), enlarged_passes(choose(16))) == (3072, [])
    assert choose(1000).token_budget("update") == choose(64).token_budget("logprob") == 32768
    # A rank has one group of a step. The keys that seven responses gather count as 93 tokens.
    assert choose(1000, mini_batch_size=2).token_budget("update") == 1024 + 8 * 2048 + 93
    # Eight micro-batches of responses at a quarter of the limit keep two stages busy.
    assert choose(1000, pipeline_model_parallel_size=2).token_budget("update") == 32 * (1024 + 8 * 512) // 8


@pytest.mark.parametrize(
    ("gib", "values", "leaving"),
    [
        # Beside the engine's share, the reserve and 3% to spare, these leave 3.8, 7.9, 13.3, 18.6 and 26.6 GiB.
        (40, {}, {"gradients", "parameters", "optimizer"}),
        (64, {}, {"gradients", "optimizer"}),
        (96, {}, {"gradients", "parameters"}),
        (80, {"gpu_memory_utilization": 0.7}, {"gradients"}),
        (80, {"gpu_memory_utilization": 0.6}, set()),
        (80, {"gpu_memory_utilization": 0.7, "offload_train_grad": False}, {"parameters"}),
        (80, {"gpu_memory_utilization": 0.6, "offload_train_optimizer": True}, {"optimizer"}),
    ],
)
def test_only_what_must_leave_is_offloaded(choose, gib, values, leaving):
    assert offloads(choose(gib, **values)) == leaving


@pytest.mark.parametrize(
    ("values", "budget"),
    [
        ({"micro_batch_size": 1}, 3072),
        ({"micro_batch_size": 3}, 9216),
        ({"use_dynamic_bsz": False}, 3072),
        ({"use_dynamic_bsz": True}, 8192),
        ({"update_max_packing_token_size": 5000}, 3072),
    ],
)
def test_a_recipe_that_bounds_its_passes_keeps_its_meaning(choose, values, budget):
    config = choose(80, **values)
    assert (config.token_budget("update"), config.token_budget("logprob")) == (budget, budget)
    assert not enlarged_passes(config)


def test_the_choice_is_made_for_the_free_memory_and_a_resume_repeats_it(choose, folder):
    config = recipe(**LARGE | {"gpu_memory_utilization": 0.6}, load=folder)
    # The ninth device is not the actor's.
    used = [GIB // 2] * 7 + [round(16.9 * GIB), 70 * GIB]
    assert (memory_in_use(config, used), memory_in_use(config, used[:7])) == (16 * GIB, 0)
    assert memory_in_use(recipe(**LARGE, load=folder, device_memory_gib=80), used) == 0
    idle, busy = (choose_defaults(config, read_architecture(folder), 80 * GIB, gib * GIB) for gib in (0, 16))
    assert busy.token_budget("update") == choose(64).token_budget("update") < idle.token_budget("update")
    # The engine still takes 60% of 80 GiB, which leaves about 10 GiB: too little for the weights and another part.
    assert (offloads(idle), offloads(busy)) == (set(), {"gradients", "optimizer"})
    assert repeat_choice(busy, idle.by_key(), idle.planned).by_key() == idle.by_key()


def test_without_a_devices_size_nothing_is_chosen(choose, folder):
    assert choose(None) == recipe(**LARGE, load=folder)
    assert summarize(recipe(**LARGE, load=folder))["chosen"] == {}


def test_a_resume_repeats_the_record_only_on_the_same_devices_and_layout(choose):
    first = choose(64)
    saved = dict(first.by_key()) | {UPDATE: 5120, "generate_config.offload_train_param": True}
    again = repeat_choice(choose(64, lr=1e-3, train_iters=9), saved, first.planned)
    assert (again.token_budget("update"), again.engine.offload_parameters) == (5120, True)
    for other in (
        choose(80),
        choose(None),
        choose(64, tensor_model_parallel_size=2),
        choose(64, max_prompt_length=6000),
        choose(64, gpu_memory_utilization=0.5),
    ):
        assert repeat_choice(other, saved, first.planned) == other
    assert repeat_choice(choose(64, micro_batch_size=2), saved, first.planned).token_budget("update") == 6144
    # A key that the recipe no longer sets is the planner's from then on.
    given = choose(64, micro_batch_size=2)
    assert repeat_choice(first, given.by_key(), given.planned) == first


@pytest.mark.parametrize("samples", [1, 4])
def test_a_run_of_a_release_that_chose_nothing_resumes_with_what_it_used(choose, samples):
    released = read_manifest(ROOT / "tests/checkpoint/released/v1/run/iter_0000001")
    assert released.planned is None
    saved = choose(None, micro_batch_size=samples).by_key()
    saved = {key: saved[key] for key in released.recipe} | {"generate_config.enforce_eager": True}
    config = repeat_choice(choose(80), saved, released.planned)
    assert (config.token_budget("update"), config.token_budget("logprob")) == (3072 * samples,) * 2
    assert len(offloads(config)) == 3 and not enlarged_passes(config)
    assert repeat_choice(choose(80), config.by_key(), config.planned).by_key() == config.by_key()


def test_a_chosen_budget_does_not_limit_the_lengths_of_an_evaluation(choose, folder):
    longer = ["generate_config.sampling_config.max_tokens=40000"]
    assert evaluation_config(choose(64).by_key(), folder, [], None, longer).sampling.max_tokens == 40000


def test_the_plan_shows_the_choice_as_keys_that_repeat_it(folder, monkeypatch):
    monkeypatch.chdir(ROOT)
    example = ("plan", "examples/rl/qwen2.5vl_7b.yaml", f"actor_config.load={folder}", "--device-memory=80")
    found = json.loads(output_of(*example, "--json"))
    assert found["token_budget"] == found["chosen"][UPDATE] > 4 * 3072
    assert f"Chosen     for devices of 80.0 GiB: {found['token_budget']:,} tokens per update" in output_of(*example)
    pasted = json.loads(output_of(*example, "--json", *(f"{key}={value}" for key, value in found["chosen"].items())))
    assert (pasted["chosen"], pasted["memory"]) == ({}, found["memory"])
