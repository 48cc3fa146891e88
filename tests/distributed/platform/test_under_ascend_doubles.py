"""Training, saving, resuming and the engine, with the Ascend adapter over doubles. This is no run on an NPU."""

import contextlib
import json
import os
import sys

import pytest
import torch
from ray import cloudpickle
from support.material import COIN, recipe
from support.updates import assert_same_update, fixed_rollout, run_update, train_on, weights_of
from vendor_doubles import npu_operators
from vendor_doubles.ascend_engine import EventStub
from vendor_doubles.ascend_workers import ascend_workers

import mm_rl
from mm_rl.doctor.cycle import Cycle
from mm_rl.doctor.devices import check_workers, doctor_recipe
from mm_rl.driver.preflight import check_inputs
from mm_rl.errors import SelfCheckError
from mm_rl.platform.detect import current_platform, platform_name
from mm_rl.workers.actor import ActorWorker

pytestmark = [
    pytest.mark.skipif(platform_name() != "cpu", reason="the doubles stand in for a device"),
    pytest.mark.xdist_group("ascend"),
]
cloudpickle.register_pickle_by_value(sys.modules[__name__])

KEYS = {
    "use_fused_rmsnorm": "npu_rms_norm",
    "use_fused_swiglu": "npu_swiglu",
    "use_fused_rotary_pos_emb": "npu_rotary_mul",
}
FUSED = dict.fromkeys(KEYS, True) | {"num_npus": 2}
BOTH = [0, 1]


@pytest.fixture(scope="module")
def ascend(workers, tmp_path_factory):
    workers.start_ray()
    doubled = ascend_workers(tmp_path_factory.mktemp("ascend_logs"))
    doubled.of(recipe(load="unused", num_npus=2))
    yield doubled
    doubled.close()


def forget_calls(_):
    npu_operators.CALLS.clear()


def operators_called(ascend):
    return set(ascend.last.run_on([0], lambda _: dict(npu_operators.CALLS))[0])


@pytest.mark.parametrize(
    "layout",
    [
        {"tensor_model_parallel_size": 2, "sequence_parallel": True, "recompute_granularity": "full"},
        {"pipeline_model_parallel_size": 2, "share_prompt": False},
    ],
    ids=["tp2-sp-recompute", "pp2-unshared"],
)
def test_the_update_is_the_oracles(ascend, qwen, mixed_rows, layout):
    case = fixed_rollout(qwen(), mixed_rows)
    assert_same_update(run_update(ascend, case, forget_calls, **FUSED, **layout), case.expected)
    assert operators_called(ascend) == {"npu_fusion_attention", *KEYS.values()}
    assert ascend.last.run_on([0], lambda worker: type(worker.actor.optimizer._adam).__module__) == ["mindspeed.adamw"]


def test_experts_take_the_grouped_product(ascend, tiny, rows_for):
    case = fixed_rollout(tiny("qwen3_moe"), rows_for("qwen3_moe"))
    assert_same_update(run_update(ascend, case, forget_calls, **FUSED, expert_model_parallel_size=2), case.expected)
    assert operators_called(ascend) == set(npu_operators.SCHEMAS)


@pytest.mark.parametrize("key", KEYS)
def test_each_key_selects_its_kernel_alone(ascend, qwen, mixed_rows, key):
    case = fixed_rollout(qwen(), mixed_rows)
    assert_same_update(run_update(ascend, case, forget_calls, num_npus=2, **{key: True}), case.expected)
    assert operators_called(ascend) == {"npu_fusion_attention", KEYS[key]}


@contextlib.contextmanager
def in_workers(ascend, find_owner, name, value):
    """Replaces an attribute in both workers for a while."""

    def replace(worker):
        worker._replaced = getattr(find_owner(), name)
        setattr(find_owner(), name, value)

    ascend.last.run_on(BOTH, replace)
    try:
        yield
    finally:
        ascend.last.run_on(BOTH, lambda worker: setattr(find_owner(), name, worker._replaced))


def test_a_wrong_fused_kernel_gives_way_to_the_portable_one(ascend, qwen):
    group = ascend.of(recipe(load=qwen(), **FUSED))
    swapped = lambda self, dim: self.chunk(2, dim)[0] * torch.nn.functional.silu(self.chunk(2, dim)[1])  # noqa: E731
    with in_workers(ascend, lambda: npu_operators, "npu_swiglu", swapped):
        group.build_actor()
    for fused, (warning,) in group.actors.call(ActorWorker.kernel_report).result():
        assert fused == ["rms_norm", "rotary"] and "fused swiglu kernel is wrong" in warning


def test_parameters_that_miss_the_device_stop_the_start(ascend, qwen):
    def build_with_another_device(worker):
        from mm_rl.models.layers.model import VisionLanguageModel

        # Megatron's layers still go to the CPU, as they would if MindSpeed's patches had not taken hold.
        platform, config = current_platform(), worker.worker(ActorWorker).config
        platform.device = torch.device("meta")
        try:
            VisionLanguageModel(
                worker.worker(ActorWorker).assets.architecture, config.model, config.layout, [2], platform.kernels
            )
        finally:
            platform.device = torch.device("cpu")

    group = ascend.of(recipe(load=qwen(), num_npus=2))
    group.build_actor()
    with pytest.raises(SelfCheckError, match=r"put .*linear_proj.weight on cpu, not on meta"):
        group.run_on([0], build_with_another_device)


def test_a_run_resumes_exactly_and_its_checkpoint_trains_on_without_mindspeed(
    ascend, workers, qwen, mixed_rows, tmp_path
):
    # At a temperature, so that the gap shows if the engine reports raw log-probs.
    values = {"load": qwen(), "data_path": mixed_rows, "verifier_function": [COIN], "temperature": 0.6, **FUSED}
    values |= {"lr": 1e-3, "adam_eps": 0.01, "mini_batch_size": 2, "max_tokens": 4, "save_interval": 1}

    with ascend.lending():
        mm_rl.train(recipe(**values, save=tmp_path / "unbroken", train_iters=2))
    unbroken = ascend.last.run_on(BOTH, weights_of)[0]
    metrics = [json.loads(line) for line in (tmp_path / "unbroken/metrics.jsonl").read_text().splitlines()]
    assert max(row["rollout/logprob_gap_mean"] for row in metrics) < 0.02
    # The first checkpoint alone, as after a crash in the second iteration.
    checkpoint = tmp_path / "resumed/iter_0000001"
    checkpoint.parent.mkdir()
    for name in ("run.json", checkpoint.name):
        (tmp_path / "unbroken" / name).rename(checkpoint.parent / name)
    with ascend.lending():
        mm_rl.train(recipe(**values, save=checkpoint.parent, train_iters=2))
    assert json.loads((checkpoint.parent / "metrics.jsonl").read_text())["iteration"] == 2
    torch.testing.assert_close(ascend.last.run_on(BOTH, weights_of)[0], unbroken, atol=0, rtol=0)

    config = recipe(**values | {"global_batch_size": 6, "mini_batch_size": 3, "logprob_gap_limit": 10})
    groups, weights = fixed_rollout(qwen(), mixed_rows).groups, []
    for shared in (ascend, workers):
        group = shared.of(config)
        dp_ranks = group.build_actor(checkpoint, True)
        start = group.run_on(BOTH, weights_of)[0]
        train_on(group, dp_ranks, config, groups)
        weights.append({name: tensor - start[name] for name, tensor in group.run_on(BOTH, weights_of)[0].items()})
    assert group.run_on([0], lambda _: "mindspeed" in sys.modules) == [False]
    assert max(change.abs().max() for change in weights[0].values()) > 1e-4
    torch.testing.assert_close(*weights, atol=1e-6, rtol=0)


@pytest.fixture(scope="module")
def doctor_context(tmp_path_factory):
    return check_inputs(doctor_recipe(tmp_path_factory.mktemp("doctor"), ranks=2), print)


def test_the_doctor_passes_and_then_finds_a_sleep_that_frees_nothing(ascend, doctor_context):
    group = ascend.of(doctor_context.config)
    findings = list(check_workers(group, doctor_context))
    assert [finding for finding in findings if finding.status != "ok"] == []
    assert len(findings) == 7

    def after_the_engine(_):
        return torch.cuda.Event is EventStub, torch.compile.__module__, "flash_attn" in sys.modules, sys.argv[-1]

    assert group.run_on([0], after_the_engine) == [(False, "mindspeed.megatron_adaptor", False, "--help")]

    cycle = Cycle(group := ascend.of(doctor_context.config), doctor_context)
    cycle.build()
    group.run_on(BOTH, lambda worker: setattr(worker.engine._vllm, "sleep", lambda level, mode: None))
    with pytest.raises(SelfCheckError, match="The engine's sleep freed 0 MiB"):
        cycle.sleep_and_wake()


def test_the_doctor_reports_each_broken_part_and_skips_what_needs_it(ascend, doctor_context):
    import torch.distributed as dist

    from mm_rl.platform import ascend as ascend_platform

    def runtime():
        return type(torch.npu)

    with (
        in_workers(ascend, lambda: ascend_platform, "_BOTTOM_RIGHT_CAUSAL", 2),
        in_workers(ascend, lambda: npu_operators, "npu_rotary_mul", lambda self, r1, r2, **_: self * r1),
        in_workers(ascend, runtime, "empty_cache", lambda self: None),
        in_workers(ascend, lambda: dist, "all_reduce", lambda *_: None),
    ):
        findings = list(check_workers(ascend.of(doctor_context.config), doctor_context))
    assert [finding.status for finding in findings] == ["FAIL"] * 4 + ["skip"] * 3
    causes = ["causal attention", "fused rotary", "Offloading freed 0 MiB", "all-reduce of", "needs collectives"]
    assert all(cause in finding.text for cause, finding in zip(causes, findings, strict=False))


def test_a_nodes_ranks_are_in_the_order_of_their_devices(ascend):
    def place(_):
        return os.environ["RANK"], os.environ["ASCEND_RT_VISIBLE_DEVICES"]

    assert ascend.last.run_on(BOTH, place) == [("0", "9"), ("1", "10")]
