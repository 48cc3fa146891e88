"""Each patch to a dependency: the fault without it, and its absence with it."""

import contextlib
import importlib.machinery
import importlib.util
import inspect
import os
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from support.material import recipe

from mm_rl.platform.detect import platform_name

on_cpu = pytest.mark.skipif(platform_name() != "cpu", reason="a patch for the CPU")


def unpatched(module):
    """A second copy of a module, from its source."""
    spec = importlib.util.spec_from_file_location(module.__name__, module.__file__)
    spec.loader.exec_module(copy := importlib.util.module_from_spec(spec))
    return copy


def works(function, *arguments):
    with contextlib.suppress(RuntimeError, AssertionError):
        function(*arguments)
        return True
    return False


@pytest.fixture
def in_worker(workers, qwen):
    group = workers.of(recipe(load=qwen(), num_npus=2))
    return lambda function: group.run_on([0], lambda _: function())[0]


@on_cpu
def test_megatron_on_cpu_allocates_on_the_cpu_and_leaves_torch_alone(in_worker):
    def make_masks():
        from megatron.core.transformer import utils

        made = [works(module.get_default_causal_mask, 3) for module in (unpatched(utils), utils)]
        return made, works(torch.cuda.current_device), torch.ones(1).type()

    assert in_worker(make_masks) == ([False, True], False, "torch.FloatTensor")


@on_cpu
def test_megatron_on_cpu_passes_the_checks_of_tensor_types(in_worker):
    def clip():
        from megatron.core.optimizer import clip_grads

        from mm_rl.platform.patches.megatron_on_cpu import _claiming_cuda

        weight, patched = torch.ones(1), _claiming_cuda(clip_grads.clip_grad_by_total_norm_fp32)
        weight.grad = torch.tensor([4.0])
        return [works(function, [weight], 1.0, 4.0) for function in (patched.__wrapped__, patched)], float(weight.grad)

    assert in_worker(clip) == ([False, True], pytest.approx(1))


@on_cpu
def test_megatron_on_cpu_really_restores_the_generator(in_worker):
    def repeats():
        from megatron.core.tensor_parallel import random

        found = []
        for module in (unpatched(random), random):
            state, first = torch.get_rng_state(), torch.rand(3)
            # The queue is never worked off, and is emptied here only to leave the worker as it was.
            with mock.patch.object(torch.cuda, "_queued_calls", []):
                module._set_cuda_rng_state(state)
            found.append(torch.equal(torch.rand(3), first))
        return found

    assert in_worker(repeats) == [False, True]


@on_cpu
def test_megatron_on_cpu_compiles_nothing(in_worker):
    def compiles():
        from megatron.core import jit

        return [module.jit_fuser is torch.compile for module in (unpatched(jit), jit)]

    assert in_worker(compiles) == [True, False]


@on_cpu
def test_keep_linear_weights(in_worker):
    def entries_left():
        from vllm.model_executor.layers import utils

        from mm_rl.platform.patches.vllm_on_cpu import keep_linear_weights

        keep_linear_weights()
        patched, layers = utils.dispatch_cpu_unquantized_gemm, [torch.nn.Linear(32, 32) for _ in range(2)]
        for repack, layer in zip((inspect.getclosurevars(patched).nonlocals["repack"], patched), layers, strict=True):
            repack(layer.requires_grad_(False), remove_weight=True)
        return [layer.weight.numel() for layer in layers]

    without, kept = in_worker(entries_left)
    if without:
        pytest.skip("vLLM does not repack weights on this processor")
    assert kept == 32 * 32


@on_cpu
def test_own_shared_memory_is_unlinked(workers, qwen, mixed_rows):
    def mapped(_):
        files = {
            line.split(maxsplit=5)[5] for line in Path("/proc/self/maps").read_text().splitlines() if "cpushm" in line
        }
        return {file for file in files if file.startswith(f"/dev/shm/{os.environ['MASTER_PORT']}-")}

    group = workers.of(recipe(load=qwen(), data_path=mixed_rows, num_npus=2, infer_tensor_parallel_size=2))
    group.build_rollout()
    for files in group.run_on([0, 1], mapped):
        assert len(files) == 2 and all(file.endswith("(deleted)") for file in files)


def test_no_dashboard_process(workers):
    from ray._private import node

    workers.start_ray()
    for module, starts in ((unpatched(node), True), (node, False)):
        with mock.patch("ray._private.services.start_api_server", return_value=(None, None)) as start:
            module.Node.start_api_server(
                mock.MagicMock(**{"get_log_file_names.return_value": ("", "")}),
                include_dashboard=False,
                raise_on_failure=False,
            )
        assert start.called == starts
    commands = [child.as_dict(["cmdline"])["cmdline"] or [] for child in psutil.Process().children()]
    assert any("gcs_server" in word for command in commands for word in command[:1])
    assert not any(word.endswith("dashboard.py") for command in commands for word in command)


@on_cpu
def test_own_shared_memory(in_worker):
    def names_in_two_runs():
        from vllm.distributed.device_communicators import cpu_communicator

        from mm_rl.platform.patches.vllm_on_cpu import own_shared_memory

        own_shared_memory()
        original = unpatched(cpu_communicator)
        group, names = mock.Mock(unique_name="tp:0", ranks=[0, 1]), []
        for module in (original, cpu_communicator):
            for port in ("1", "2"):
                with mock.patch.dict("os.environ", VLLM_DIST_IDENT="//", MASTER_PORT=port):
                    names.append(module._CPUSHMDistributed.make_group_name(group))
        return len(set(names[:2])), len(set(names[2:]))

    assert in_worker(names_in_two_runs) == (1, 2)


@on_cpu
def test_one_openmp_team(in_worker):
    def counts():
        from concurrent.futures import ThreadPoolExecutor

        from mm_rl.platform.patches.torch_on_cpu import one_openmp_team

        def own_and_a_new_threads():
            with ThreadPoolExecutor(1) as new:
                return torch.get_num_threads(), new.submit(torch.get_num_threads).result()

        before = torch.get_num_threads()
        torch._C.set_num_threads(3)
        without = own_and_a_new_threads()
        one_openmp_team()
        patched = own_and_a_new_threads()
        torch._C.set_num_threads(before)
        return without, patched

    assert in_worker(counts) == ((3, 3), (3, 1))
