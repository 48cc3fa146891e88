"""Qwen3.5's recurrent layers: the shared prompt in the update, and their states in the engine."""

from dataclasses import replace

import numpy as np
import pytest
from support import oracle
from support.callers import assert_logprobs_as_in_transformers, make_caller
from support.exports import assert_vllm_loads
from support.families import write_family
from support.live_tensors import measure_update, measured_recipe
from support.material import recipe
from support.runs import assert_engine_agrees, column
from support.updates import assert_same_update, fixed_rollout, run_update
from transformers import AutoTokenizer

from mm_rl.data.group import Prompt
from mm_rl.models.assets import find_assets
from mm_rl.planning.memory import cache_per_sample, passes_by_stage
from mm_rl.platform.delta_rule import portable_delta_rule
from mm_rl.platform.detect import platform_name

WHOLE_GROUPS = {"micro_batch_size": 16}
TP2 = {"num_npus": 2, "tensor_model_parallel_size": 2}
CP2 = {"num_npus": 4, "context_parallel_size": 2}
TP4 = {"num_npus": 4, "tensor_model_parallel_size": 4, "sequence_parallel": True}


def with_first_states(change):
    """The actor's kernel gets `change(states)` for the responses, and notes how many they are."""

    def install(worker):
        def rule(query, key, value, g, beta, states, sequences):
            if states is not None:
                worker.responses, states = max(worker.responses, len(states)), change(states)
            return portable_delta_rule(query, key, value, g, beta, states, sequences)

        config, worker.responses = worker.actor.model.config, 0
        config.kernels = replace(config.kernels, delta_rule=rule)

    return install


def test_the_shared_prompt_gives_the_update_of_separate_sequences_unless_its_state_is_detached(workers, tiny, rows_for):
    case = fixed_rollout(tiny("qwen3_5"), rows_for("qwen3_5"))

    def update(change, **keys):
        updates = run_update(workers, case, with_first_states(change), **WHOLE_GROUPS, **keys)
        assert updates[0].metrics["rollout/logprob_gap_max"] < 1e-4
        return updates, *workers.last.run_on([0], lambda worker: worker.responses)

    (separate,), responses = update(lambda states: states, share_prompt=False)
    assert responses == 0
    shared, responses = update(lambda states: states)
    assert responses > 4
    assert_same_update(shared, separate)
    assert_same_update(shared, case.expected)
    detached, _ = update(lambda states: states.detach())
    with pytest.raises(AssertionError, match=r"gradient of .* in step 0"):
        assert_same_update(detached, separate)


LAYOUTS = {
    "tp2-cp2-selective": ("qwen3_5", TP2 | CP2 | {"recompute_granularity": "selective"}),
    "tp4-above-the-key-value-heads": ("qwen3_5", TP4),
    "experts-tp4-ep4": ("qwen3_5_moe", TP4 | {"expert_model_parallel_size": 4}),
    "dp2-cp2-recompute-in-block": ("qwen3_5", CP2 | {"recompute_granularity": "full", "recompute_method": "block"}),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (n > 1)) for n, name in enumerate(LAYOUTS)]
)
def test_the_same_update_as_transformers(workers, tiny, rows_for, name):
    family, layout = LAYOUTS[name]
    case = fixed_rollout(tiny(family), rows_for(family))
    assert_same_update(run_update(workers, case, **WHOLE_GROUPS, **layout), case.expected)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3_5", {"bf16": True}),
        pytest.param("qwen3_5", TP4 | {"infer_tensor_parallel_size": 4, "lora_rank": 4}, marks=pytest.mark.slow),
        pytest.param(
            "qwen3_5_moe",
            TP2 | {"sequence_parallel": True, "infer_tensor_parallel_size": 2, "routing_replay": "engine"},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["bf16", "tp4-lora", "tp2-replay"],
)
def test_the_engine_agrees_across_cache_blocks(train, tiny, family, keys):
    assert_engine_agrees(train(load=tiny(family), global_batch_size=2, max_tokens=40, **keys).folder)


@pytest.mark.slow
def test_episodes_with_calls_in_xml_and_images_from_tools(train, tmp_path, before_update):
    box = "<parameter=box>\n[0, 0, 60, 45]\n</parameter>\n"
    call = f"<tool_call>\n<function=crop_and_zoom>\n{box}</function>\n</tool_call>"
    model, groups = make_caller(write_family("qwen3_5", tmp_path / "model", vocab_size=401), [call]), []
    before_update(lambda iteration, trained: groups.extend(trained * (iteration == 1)))
    keys = {"tools": ["crop_and_zoom"], "describe_tools": False, "max_tokens": 300, "max_turns": 2, "train_iters": 1}
    assert_engine_agrees(train(load=model, **keys, **WHOLE_GROUPS).folder)
    prompt, response = next((group.prompt, one) for group in groups for one in group.responses if one.images)
    assert_logprobs_as_in_transformers(model, prompt, response)


@pytest.mark.slow
def test_the_sft_loss_is_transformers(train, tiny, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text('{"problem": "Find x.", "images": [], "response": "It is 22."}\n' * 4)
    folder = tiny("qwen3_5")
    tokenizer, prompt = AutoTokenizer.from_pretrained(folder), oracle.processed_prompts(folder, rows)[0]
    sample = oracle.Sample(prompt, [*tokenizer.encode("It is 22."), tokenizer.eos_token_id])
    wanted = -oracle.token_logprobs(oracle.load_model(folder), sample)[0].mean().item()
    first, second = column(train(load=folder, stage="sft", data_path=rows, **WHOLE_GROUPS).folder, "train/loss")
    assert first == pytest.approx(wanted, rel=1e-5) and second < first


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_vllm_loads_the_export(train, workers, tiny, mixed_rows, family):
    run = train(load=tiny(family, tie_word_embeddings=family == "qwen3_5"), train_iters=1, global_batch_size=2).folder
    assert_vllm_loads(workers, run / "hf", mixed_rows)


def prefill_with_amx(worker):
    from unittest import mock

    from vllm.platforms.cpu import CpuPlatform

    config = worker.engine._runner.vllm_config
    with mock.patch("torch.cpu._is_amx_tile_supported", return_value=True), mock.patch.dict("os.environ"):
        CpuPlatform.check_and_update_config(config)
    return config.cache_config.enable_prefix_caching, config.scheduler_config.enable_chunked_prefill


def steps_until_answered(worker, prompt):
    worker.engine.submit(0, prompt, 1, None, 1)
    return next((step for step in range(20) if worker.engine.step()), None)


def cache_facts(worker):
    from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

    runner = worker.engine._runner
    samples = get_max_concurrency_for_kv_cache_config(runner.vllm_config, runner.kv_cache_config)
    return sum(tensor.size for tensor in runner.kv_cache_config.kv_cache_tensors), samples


def test_the_engine_holds_its_samples_and_reads_more_images_than_its_encoder_has_room_for(workers, tiny):
    config = recipe(load=tiny("qwen3_5"), max_prompt_length=128, max_tokens=256, max_num_batched_tokens=128)
    model, group = find_assets(config.model).architecture, workers.of(config)
    group.build_rollout()
    ((size, samples),) = group.run_on([0], cache_facts)
    assert samples >= config.engine.max_sequences and size / samples <= cache_per_sample(config, model)

    # As in an episode, to which tools have added images. The second starts in the block in which the first ends.
    tokens = np.array([20, *[model.image_token_id] * 100, 21] * 2, np.int32)
    images = tuple(np.full((3, 320, 320), shade, np.uint8) for shade in (0, 255))
    assert group.run_on([0], steps_until_answered, Prompt(tokens, images, ((1, 100), (103, 100)))) != [None]
    assert platform_name() != "cpu" or group.run_on([0], prefill_with_amx) == [(True, True)]


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, TP2 | {"sequence_parallel": True, "recompute_granularity": "full"}], ids=range(2))
def test_the_planned_peaks_are_within_15_percent(workers, tiny, keys):
    sizes = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "hidden_size": 256, "intermediate_size": 512}
    # The plan is for a full micro-batch, so the budgets hold two whole groups of the longest responses, at 446 each.
    budgets = {"use_dynamic_bsz": True, "update_max_packing_token_size": 892, "actor_max_packing_token_size": 892}
    config = measured_recipe(tiny("qwen3_5", **sizes), **budgets | keys)
    model, (measured, *_) = find_assets(config.model).architecture, measure_update(workers, config)
    for phase in ("logprob", "update"):
        assert passes_by_stage(config, model, phase)[0].total == pytest.approx(measured[phase], rel=0.15)
