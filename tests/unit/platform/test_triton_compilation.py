"""Triton's compiler needs no GPU. Here it gets the very arguments that a launch would give it."""

import contextlib
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from mm_rl.platform.cuda import CUDA_KERNELS
from mm_rl.platform.kernels import KernelSizes, kernel_faults

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="the interpreter compiles nothing")


@contextlib.contextmanager
def compiling_for(capability):
    """Launches compile their kernel, and do not run it."""
    from triton.backends.compiler import GPUTarget

    run, compiled, card = triton.JITFunction.run, {}, object()
    driver = SimpleNamespace(
        get_current_device=lambda: card,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def compile_only(function, *arguments, **options):
        kernel = run(function, *arguments, **options | {"warmup": True})
        compiled[kernel.hash] = kernel

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
    ):
        yield compiled


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.slow)])
@pytest.mark.parametrize("capability", [pytest.param(80, marks=pytest.mark.slow), 90])
def test_every_kernel_compiles_at_the_published_sizes(capability, dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with compiling_for(capability) as compiled:
        faults = kernel_faults(CUDA_KERNELS, torch.device("cpu"), dtype, KernelSizes())
        assert [text for text in faults.values() if "does not run" in text] == []
        count = len(compiled)
        # A micro-batch of another length needs no other binary.
        for tokens in (1, 16, 33):
            heads, logits = torch.zeros(tokens, 1, 4, 128, dtype=dtype), torch.zeros(tokens, 152_064, dtype=dtype)
            ids, values = torch.zeros(tokens + 1, dtype=torch.long)[1:], torch.zeros(tokens + 1)[1:]
            CUDA_KERNELS.rotary(heads, heads[:, :, :1], heads[:, :, :1])
            CUDA_KERNELS.swiglu(logits[:, : 2 * 18_944])
            CUDA_KERNELS.logprobs.statistics(logits, ids, 1.0, ids)
            CUDA_KERNELS.logprobs.gradients(logits, ids, 1.0, ids, values, values, values, None)
        assert len(compiled) == count
    names = {"_statistics_kernel", "_gradients_kernel", "_swiglu_kernel", "_rotary_kernel"}
    assert {kernel.name for kernel in compiled.values()} == names
    for kernel in compiled.values():
        assert f".target sm_{capability}" in kernel.asm["ptx"] and kernel.asm["cubin"].startswith(b"\x7fELF")
