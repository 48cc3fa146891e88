"""CUDA's kernels in the trainer. Where there is no GPU, Triton interprets them."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from support.families import write_family
from support.material import recipe, write_mixed_rows
from support.updates import assert_same_update, fixed_rollout, run_update
from support.workers import SharedWorkers

from mm_rl.driver.preflight import check_inputs
from mm_rl.driver.starting_point import find_starting_point
from mm_rl.driver.startup import build_workers
from mm_rl.platform.cuda import CUDA_KERNELS
from mm_rl.platform.detect import current_platform, platform_name
from mm_rl.platform.kernels import Kernels
from mm_rl.training.logprobs import Distribution, token_logprobs
from mm_rl.workers.actor import ActorWorker

pytestmark = [
    pytest.mark.skipif(platform_name() == "ascend", reason="Ascend has other kernels"),
    pytest.mark.xdist_group("triton"),
]
ALL, BOTH = ["swiglu", "rotary", "logprobs", "weight_gradient"], [0, 1]
PORTABLE = {f"use_fused_{name}": False for name in ("swiglu", "rotary_pos_emb", "logprobs", "weight_gradient")}
TP2 = {"num_npus": 2, "tensor_model_parallel_size": 2}


@pytest.fixture(scope="module")
def interpreting(workers, tmp_path_factory):
    """Other workers than the shared ones, since Triton reads the variable as it is imported."""
    if platform_name() == "cuda":
        yield workers
        return
    workers.start_ray()
    own = SharedWorkers(tmp_path_factory.mktemp("interpreted_logs"), {"TRITON_INTERPRET": "1"})
    yield own
    own.close()


@pytest.fixture
def fused(interpreting, workers):
    return interpreting


@pytest.fixture
def group(fused, qwen):
    return fused.of(recipe(load=qwen(), **TP2))


def assert_close(found, wanted, dtype):
    for own, true in zip(found, wanted, strict=True):
        assert (own.cpu() - true).abs().max() <= (2e-5 if dtype == torch.float32 else 0.02) * true.abs().max()


def assert_passes(group, check, ranks=(0,)):
    assert group.run_on(ranks, lambda _: check() or "passed") == ["passed"] * len(ranks)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_logprobs_of_the_real_vocabulary_at_tp2(group, dtype):
    def check():
        torch.manual_seed(0)
        size, device, first = 152_064, current_platform().device, 76_032 * dist.get_rank()
        # Eighths, whose products bf16 holds exactly.
        hidden, head = torch.randint(-2, 3, (5, 16)).double(), torch.randint(-8, 9, (size, 16)) / 8.0
        targets, weights = torch.tensor([0, 76_031, 76_032, 151_642, 9]), torch.randn(2, 5)
        banned = torch.cat([torch.arange(151_643, size), (hidden @ head.double().T).argmax(1)])
        whole = [tensor.double().requires_grad_() for tensor in (hidden, head)]
        log_p = (whole[0] @ whole[1].T / 0.7).index_fill(1, banned, -1e9).log_softmax(1)
        values = torch.stack([log_p[range(5), targets], -(log_p.exp() * log_p).sum(1)])
        d_hidden, d_head = torch.autograd.grad(values, whole, weights)

        own, excluded = slice(first, first + size // 2), banned[banned // (size // 2) == dist.get_rank()] - first
        for kernels in (Kernels(), CUDA_KERNELS):
            inputs = [tensor.detach().to(device, dtype).requires_grad_() for tensor in (hidden, head[own])]
            inputs[1].main_grad = torch.ones_like(inputs[1], dtype=torch.float32)
            policy = Distribution(0.7, first, excluded.to(device), dist.group.WORLD, 3 * size // 2, kernels)
            found = torch.stack(token_logprobs(*inputs, targets.to(device), policy))
            found.backward(weights.to(device))
            assert_close(found, values, torch.float32)
            head_gradient = inputs[1].main_grad - 1 if kernels.fused else inputs[1].grad
            assert_close([inputs[0].grad, head_gradient], [d_hidden, d_head[own]], dtype)
            assert not head_gradient[excluded].any()

    assert_passes(group, check, BOTH)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_swiglu_and_rotary_at_the_published_sizes(group, dtype):
    def check():
        from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import rotate_half

        def compare(kernel, definition, shape, *fixed):
            values, device = torch.randn(shape).to(dtype), current_platform().device
            own, true = values.to(device, copy=True).requires_grad_(), values.double().requires_grad_()
            outputs = kernel(own, *(one.to(device) for one in fixed)), definition(true, *fixed)
            cotangent = torch.randn(outputs[1].shape).to(dtype)
            for output in outputs:
                output.backward(cotangent.to(output))
            assert_close([outputs[0], own.grad], [outputs[1], true.grad], dtype)

        torch.manual_seed(0)
        for n in (11_008, 3_420 // 2):
            compare(CUDA_KERNELS.swiglu, lambda x, n=n: x[..., :n] * x[..., :n].sigmoid() * x[..., n:], (5, 1, 2 * n))
        for heads, size in ((28, 128), (1, 128), (16, 80)):
            angles = (9 * torch.randn(5, 1, 1, size // 2)).repeat(1, 1, 1, 2)
            rotation = angles.cos().to(dtype), angles.sin().to(dtype)
            compare(CUDA_KERNELS.rotary, lambda x, c, s: x * c + rotate_half(x) * s, (5, 1, heads, size), *rotation)

    assert_passes(group, check)


def test_rows_beyond_two_to_the_31_entries_and_a_nan(group):
    def check():
        device, stride = current_platform().device, 2**30 + 64
        # On a CPU only the three pages that are touched take memory.
        far = torch.empty(2 * stride + 64, dtype=torch.bfloat16, device=device).as_strided((3, 64), (stride, 1))
        near, ones = torch.randn(3, 64).to(far), torch.ones(3, device=device)
        policy = torch.tensor([1], device=device), 1.0, torch.tensor([0, 5, 63], device=device)
        angles = torch.full((3, 1, 1, 64), 0.5).to(far)
        for kernel in (
            CUDA_KERNELS.swiglu,
            lambda rows: CUDA_KERNELS.rotary(rows[:, None, None], angles, angles),
            lambda rows: CUDA_KERNELS.logprobs.statistics(rows, *policy),
            lambda rows: CUDA_KERNELS.logprobs.gradients(rows, *policy, ones, ones, ones, ones),
        ):
            assert torch.equal(kernel(far.copy_(near)), kernel(near.clone()))
        # It must reach the gradient's norm, so that the step is skipped.
        near[1, 7] = torch.nan
        assert CUDA_KERNELS.logprobs.statistics(near, *policy)[1].isnan().tolist() == [False, True, False]

    assert_passes(group, check)


slow = pytest.mark.slow
OVERLAPPED = {"num_npus": 2, "ddp_bucket_size": 2000}


@pytest.mark.parametrize(
    ("tied", "layout"),
    [
        pytest.param(True, TP2 | {"sequence_parallel": True}, id="tied-tp2-sp"),
        pytest.param(False, OVERLAPPED | {"recompute_granularity": "full"}, id="dp2-recompute", marks=slow),
        pytest.param(True, OVERLAPPED | {"micro_batch_size": 1}, id="tied-dp2", marks=slow),
        pytest.param(False, TP2, id="tp2", marks=slow),
        pytest.param(True, {"num_npus": 2, "pipeline_model_parallel_size": 2}, id="tied-pp2", marks=slow),
        pytest.param(False, OVERLAPPED | {"context_parallel_size": 2}, id="cp2", marks=slow),
    ],
)
def test_the_update_is_the_oracles(fused, qwen, tmp_path, tied, layout):
    rows = write_mixed_rows(tmp_path, (1, 0, 0, 0, 0, 0))
    case = fixed_rollout(qwen(tied=tied), rows, entropy_coeff=0.1, temperature=0.7)
    assert_same_update(run_update(fused, case, **layout), case.expected)
    assert fused.last.actors.call(ActorWorker.kernel_report).result() == [(ALL, [])] * 2


@slow
@pytest.mark.parametrize("layout", [OVERLAPPED, OVERLAPPED | {"expert_model_parallel_size": 2}], ids=["dp2", "ep2"])
def test_idle_experts_on_a_rank_with_only_filler(fused, tmp_path, layout):
    model, rows = write_family("qwen3_moe", tmp_path / "model"), write_mixed_rows(tmp_path, (0,) * 6)
    case = fixed_rollout(model, rows, mini_batch_size=1, lr=0.003)
    assert_same_update(run_update(fused, case, **layout), case.expected)


@slow
@pytest.mark.parametrize("layout", [OVERLAPPED, TP2 | {"sequence_parallel": True}], ids=["dp2", "tp2-sp"])
def test_lora_learns_as_on_the_portable_path(fused, qwen, tmp_path, layout):
    case = fixed_rollout(qwen(tied=True), write_mixed_rows(tmp_path, (1, 0, 0, 0, 0, 0)))
    keys = layout | {"lora_rank": 4, "recompute_granularity": "full"}
    portable = run_update(fused, case, **keys, **PORTABLE, overlap_grad_reduce=False)[0]
    assert min(portable.norms) > 0
    assert_same_update(run_update(fused, case, **keys), portable)


@slow
@pytest.mark.parametrize("tied", [False, True])
def test_bf16_follows_fp32(fused, qwen, tmp_path, tied):
    case = fixed_rollout(qwen(tied=tied), write_mixed_rows(tmp_path, (1, 0, 0, 0, 0, 0)))
    found = run_update(fused, case, **OVERLAPPED, bf16=True)[0].gradients[0]
    own, true = (torch.cat([side[name].flatten() for name in found]) for side in (found, case.expected.gradients[0]))
    assert (own - true).norm() < 0.05 * true.norm()


def test_a_key_keeps_a_kernel_portable_and_one_ranks_fault_reaches_all_and_the_console(
    fused, qwen, mixed_rows, tmp_path
):
    def break_rotary(worker):
        def fail(*_):
            raise RuntimeError("at 3:9:\nptxas fatal")

        worker.platform.kernels = dataclasses.replace(CUDA_KERNELS, rotary=fail)

    keys = {"load": qwen(), "data_path": mixed_rows, "stage": "sft", "use_fused_swiglu": False, "device_tflops": 1}
    context, notes, warnings = check_inputs(recipe(**keys, **TP2), print), [], []
    console = SimpleNamespace(status=print, note=notes.append, warn=warnings.append)
    group = fused.of(context.config)
    group.run_on([1], break_rotary)
    try:
        started = build_workers(context, (group, group), find_starting_point(context, None), tmp_path, console)
    finally:
        group.run_on([1], lambda worker: setattr(worker.platform, "kernels", CUDA_KERNELS))
    reports = started.actor.workers.call(ActorWorker.kernel_report).result()
    assert [kernels for kernels, _ in reports] == [["logprobs", "weight_gradient"]] * 2
    assert notes == ["Fused kernels: logprobs, weight_gradient."]
    assert len(warnings) == 1 and warnings[0].startswith("Rank 1: The fused rotary kernel does not run")
    assert "RuntimeError: ptxas fatal" in warnings[0]
