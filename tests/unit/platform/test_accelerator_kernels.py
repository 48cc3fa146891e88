"""The Ascend and CUDA kernels through strict doubles, against the portable path. No device runs here."""

import dataclasses
import sys

import numpy as np
import pytest
import torch
from vendor_doubles import npu_operators
from vendor_doubles.flash_attention import flash_on_cpu

from mm_rl.errors import SelfCheckError
from mm_rl.platform import ascend as ascend_platform
from mm_rl.platform.ascend import AscendPlatform
from mm_rl.platform.attention import Segments, check_kernel, portable_attention
from mm_rl.platform.cuda import CudaPlatform
from mm_rl.platform.detect import platform_name
from mm_rl.platform.kernels import Kernels, KernelSizes, kernel_faults

pytestmark = pytest.mark.skipif(platform_name() != "cpu", reason="the doubles stand in for a device")
CPU = torch.device("cpu")


@pytest.fixture
def ascend():
    npu_operators.register()
    npu_operators.CALLS.clear()
    return AscendPlatform()


@pytest.fixture
def flash():
    with flash_on_cpu() as backward_passes:
        yield backward_passes


@pytest.fixture
def cuda(flash, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    return CudaPlatform()


def shared_prompts(*groups):
    """Each group is a prompt's length and its responses'."""
    queries, keys, index, start = [], [], [], 0
    for prompt, *responses in groups:
        seen = np.arange(start, start + prompt)
        for number, length in enumerate([prompt, *responses]):
            index.append(np.r_[seen, start : start + length] if number else seen)
            queries.append(length)
            keys.append(len(index[-1]))
            start += length
    return Segments(np.array(queries), np.array(keys), causal=True, key_index=np.concatenate(index))


def apart(lengths, causal):
    return Segments(np.array(lengths), np.array(lengths), causal)


def results(kernel, segments, dtype, head_size=16, precision=None):
    generator, tokens = torch.Generator().manual_seed(0), int(segments.query_lengths.sum())
    # Slices of one tensor, as Megatron's are, with three query heads per key head.
    fused, cotangent = (torch.randn(tokens, n, head_size, generator=generator).to(dtype) for n in (10, 6))
    fused = fused.to(precision or dtype).requires_grad_()
    output = kernel(*fused.split([6, 2, 2], 1), dataclasses.replace(segments, plans={}))
    return output.detach().float(), torch.autograd.grad(output, fused, cotangent.to(output))[0].float()


def assert_like_portable(kernel, segments, dtype, head_size=16):
    wanted = results(portable_attention, segments, dtype, head_size, precision=torch.float32)
    limit = 1e-5 if dtype == torch.float32 else 0.03
    torch.testing.assert_close(results(kernel, segments, dtype, head_size), wanted, atol=limit, rtol=limit)


CASES = {
    "shared prompts": shared_prompts((9, 1, 14, 3), (1, 1, 2), (30, 5)),
    "one sample per segment": apart([5, 1, 33], causal=True),
    "windows": apart([16, 4, 8, 1], causal=False),
    "one token": apart([1], causal=True),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ascend_attention(ascend, case, dtype):
    assert_like_portable(ascend.attention, CASES[case], dtype)
    assert npu_operators.CALLS == {"npu_fusion_attention": 1}


def test_ascend_attention_splits_more_windows_than_one_call_takes(ascend):
    assert_like_portable(ascend.attention, apart(np.resize([2, 1, 3], 1100), causal=False), torch.float32)
    assert npu_operators.CALLS["npu_fusion_attention"] == 2


def test_ascend_attention_splits_by_gathered_keys(ascend):
    small = dataclasses.replace(ascend_platform.fusion_attention, max_tokens=35)
    # The calls have 9 + 10, 23 + 12, 1 + 2 + 3, 30 and 35 keys.
    assert_like_portable(small, CASES["shared prompts"], torch.float32)
    assert npu_operators.CALLS["npu_fusion_attention"] == 5


def test_ascend_attention_keeps_a_million_keys_per_call():
    calls = []

    def note(query, key, *_):
        calls.append(len(key))
        return query

    segments, ones = shared_prompts((10_000, *[1] * 150)), torch.ones(10_150, 1, 1)
    dataclasses.replace(ascend_platform.fusion_attention, attend=note)(ones, ones, ones, segments)
    assert sum(calls) == segments.key_lengths.sum() and len(calls) == 2 and max(calls) <= 10**6


@pytest.mark.parametrize("case", CASES)
def test_cuda_attention(cuda, flash, case):
    assert_like_portable(cuda.attention, CASES[case], torch.bfloat16)
    assert flash == [False]


@pytest.mark.parametrize(
    ("dtype", "head_size", "capability"),
    [
        (torch.float32, 16, (8, 0)),
        (torch.bfloat16, 20, (8, 0)),
        (torch.bfloat16, 224, (8, 6)),
        (torch.bfloat16, 16, (7, 5)),
    ],
)
def test_cuda_falls_back_where_flash_cannot_apply(cuda, flash, monkeypatch, dtype, head_size, capability):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    assert_like_portable(cuda.attention, CASES["windows"], dtype, head_size)
    assert flash == []


def test_a_deterministic_run_takes_flashs_deterministic_backward_pass(cuda, flash):
    cuda.configure(deterministic=True)
    try:
        results(cuda.attention, CASES["windows"], torch.bfloat16)
        assert flash == [True]
        # Or vLLM's operators without a deterministic form would raise.
        assert torch.is_deterministic_algorithms_warn_only_enabled()
    finally:
        cuda.configure(deterministic=False)


def test_the_start_up_check_passes_both_and_catches_a_top_left_mask(ascend, cuda, monkeypatch):
    for platform in (ascend, cuda):
        check_kernel(platform.attention, CPU, torch.bfloat16)
    monkeypatch.setattr(ascend_platform, "_BOTTOM_RIGHT_CAUSAL", 2)
    with pytest.raises(SelfCheckError, match="causal attention kernel is wrong"):
        check_kernel(ascend.attention, CPU, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fused_kernels_match_the_portable_ones(ascend, dtype):
    assert kernel_faults(ascend.kernels, CPU, dtype, KernelSizes()) == {}
    assert set(npu_operators.CALLS) == {"npu_rms_norm", "npu_swiglu", "npu_rotary_mul", "npu_grouped_matmul"}
    assert ascend.kernels.swiglu(torch.empty(0, 8)).shape == (0, 4)


LOGITS = Kernels().logprobs
WRONG = {
    "another epsilon": {"rms_norm": lambda hidden, weight, _: Kernels().rms_norm(hidden, weight, 1e-6)},
    "gate and up swapped": {"swiglu": lambda both: Kernels().swiglu(both.roll(both.shape[-1] // 2, -1))},
    "turned backwards": {"rotary": lambda heads, cos, sin: Kernels().rotary(heads, cos, -sin)},
    "only the gradient": {"swiglu": lambda both: 2 * (right := Kernels().swiglu(both)) - right.detach()},
    "not a number": {"swiglu": lambda both: Kernels().swiglu(both) * torch.nan},
    "nothing excluded": {
        "logprobs": LOGITS._replace(statistics=lambda x, ids, *rest: LOGITS.statistics(x, ids[:0], *rest))
    },
    "no temperature": {
        "logprobs": LOGITS._replace(gradients=lambda x, ids, _, *rest: LOGITS.gradients(x, ids, 1, *rest))
    },
    "no entropy gradient": {"logprobs": LOGITS._replace(gradients=lambda *given: LOGITS.gradients(*given[:-1], None))},
    "overwrites": {"weight_gradient": lambda x, d, into: into.copy_(d.float().T @ x.float())},
    "rounds to bf16": {"weight_gradient": lambda x, d, into: into.add_(d.T @ x)},
}


@pytest.mark.parametrize("fault", WRONG)
def test_the_start_up_check_catches_a_wrong_fused_kernel(fault):
    ((name, text),) = kernel_faults(Kernels(**WRONG[fault]), CPU, torch.bfloat16, KernelSizes()).items()
    assert name in WRONG[fault] and f"fused {name} kernel is wrong" in text


def test_without_triton_only_its_kernels_fail_the_check(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    faults = kernel_faults(CudaPlatform().kernels, CPU, torch.bfloat16, KernelSizes())
    assert list(faults) == ["swiglu", "rotary", "logprobs"]
    assert all("does not run on cpu (ModuleNotFoundError" in text for text in faults.values())
