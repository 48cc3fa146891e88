"""The update uses the recorded experts. The oracle is Hugging Face's model with its routers overruled."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from support.material import recipe
from support.routes import Replay
from support.runs import assert_engine_agrees, column
from support.updates import assert_same_update, fixed_rollout, run_update

from mm_rl.data.group import Group, Prompt
from mm_rl.errors import SelfCheckError

EP2_TP2 = {"num_npus": 4, "expert_model_parallel_size": 2, "tensor_model_parallel_size": 2, "sequence_parallel": True}
RECOMPUTE = {"recompute_granularity": "full"}
# The old-log-prob pass takes everything at once, and the update cuts each group into pieces.
REPACKED = {"use_dynamic_bsz": True, "max_prompt_length": 24, "update_max_packing_token_size": 36}
LAYOUTS = {
    "one-rank": {},
    "repacked-ep2-tp2-recompute": EP2_TP2 | RECOMPUTE | REPACKED,
    "repacked-ep2-cp2-pp2-recompute": RECOMPUTE
    | REPACKED
    | {"num_npus": 4, "expert_model_parallel_size": 2, "context_parallel_size": 2, "pipeline_model_parallel_size": 2},
}


@pytest.fixture(scope="module")
def replayed(tiny, rows_for):
    """replayed(mode) is a case whose oracle replays, and that oracle. Its steps are large, and move the router."""

    @functools.cache
    def make(mode):
        oracle = Replay(perturbed=mode == "engine")
        # The entropy keeps every sample in the update, and the second epoch replays the first mini-batch too.
        learning = {"entropy_coeff": 0.01, "epochs": 2, "lr": 0.01}
        case = fixed_rollout(tiny("qwen3_moe"), rows_for("qwen3_moe"), adapt=oracle, **learning)
        groups = case.groups
        if mode == "engine":
            groups = [with_routes(group, oracle.routes_of) for group in groups]
        return replace(case, values=case.values | {"routing_replay": mode}, groups=groups), oracle

    return make


def with_routes(group, routes_of):
    prompt = group.prompt.token_ids.tolist()
    responses = (replace(one, routes=routes_of(prompt + one.token_ids.tolist())) for one in group.responses)
    return Group(group.number, group.prompt, tuple(responses), group.weight_version)


@pytest.mark.parametrize(
    ("mode", "layout"),
    [
        *(("trainer", layout) for layout in LAYOUTS),
        ("engine", "one-rank"),
        pytest.param("engine", "repacked-ep2-tp2-recompute", marks=pytest.mark.slow),
        ("engine", "repacked-ep2-cp2-pp2-recompute"),
    ],
)
def test_the_update_uses_exactly_the_recorded_experts(workers, replayed, mode, layout):
    case, _ = replayed(mode)
    updates = run_update(workers, case, **LAYOUTS[layout])
    assert_same_update(updates, case.expected)
    assert updates[0].metrics["moe/differing_routes"] > 0.05
    for gradients in updates[0].gradients:
        assert all(gradients[f"model.layers.{layer}.mlp.gate.weight"].abs().max() > 1e-4 for layer in (0, 1))


def test_without_replay_the_same_comparison_fails(workers, replayed):
    case, _ = replayed("trainer")
    updates = run_update(workers, case, routing_replay="none")
    assert "moe/differing_routes" not in updates[0].metrics
    with pytest.raises(AssertionError, match=r"gradient of .* in step 1"):
        assert_same_update(updates, case.expected)


def test_the_share_of_differing_routes(workers, replayed):
    case, oracle = replayed("engine")
    # The oracle counts a prompt for each of its samples.
    metrics = run_update(workers, case, **EP2_TP2, share_prompt=False)[0].metrics
    assert metrics["moe/replayed_routes"] == 1
    assert metrics["moe/differing_routes"] == pytest.approx(oracle.differing / oracle.replayed, abs=1e-9)


def test_the_load_when_two_of_eight_experts_get_every_token(workers, replayed):
    case, _ = replayed("engine")
    always = functools.partial(
        with_routes, routes_of=lambda ids: np.tile(np.uint8([[1, 2], [6, 1]]), (len(ids) - 1, 1, 1))
    )
    case = replace(case, groups=[always(group) for group in case.groups])
    metrics = run_update(workers, case, **EP2_TP2, logprob_gap_limit=10, epochs=1)[0].metrics
    assert (metrics["moe/load_imbalance"], metrics["moe/idle_experts"]) == (4, 0.75)


def test_the_engines_routes_are_those_that_the_trainer_would_choose(train, tiny, rows_for):
    # Prompts of several cache blocks, some computed over two steps and some taken from the prefix cache.
    lengths = {"system_prompt": "Find x. " * 24, "max_num_batched_tokens": 48, "max_tokens": 6, "global_batch_size": 2}
    run = train(load=tiny("qwen3_moe"), data_path=rows_for("qwen3_moe"), routing_replay="engine", **lengths).folder
    assert_engine_agrees(run)
    assert column(run, "moe/replayed_routes") == [1, 1]
    assert column(run, "moe/differing_routes") == [0, 0]


def test_an_engine_whose_kernels_report_no_routes_is_noticed(workers, tiny, rows_for):
    def sample_without_capture(worker):
        worker.engine._runner.get_model().model.layers[1].mlp.experts.router.capture_fn = None
        worker.engine.submit(0, Prompt(np.int32([5, 6, 7])), samples=1, seed=0, max_tokens=1)
        with pytest.raises(SelfCheckError, match="did not return the experts"):
            worker.engine.step()

    group = workers.of(recipe(load=tiny("qwen3_moe"), data_path=rows_for("qwen3_moe"), routing_replay="engine"))
    group.build_rollout()
    group.run_on([0], sample_without_capture)


def test_a_group_holds_its_prompts_routes_once_as_bytes(replayed):
    group = replayed("engine")[0].groups[0]
    for same in (group, replace(group, number=7)):
        assert same.prompt_routes.nbytes == len(group.prompt.token_ids) * 2 * 2
        assert [response.routes.nbytes for response in same.responses] == [0, 0, 4 * 2 * 2, 11 * 2 * 2]
