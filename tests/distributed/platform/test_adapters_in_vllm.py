"""The accelerators' adapters against the installed vLLM."""

import os

import torch
from support.material import recipe

from mm_rl.platform.ascend import AscendPlatform
from mm_rl.platform.cuda import CudaPlatform


def test_vllm_takes_both_platforms_arguments(workers, qwen):
    def as_vllm_reads_them(_):
        from vllm import EngineArgs

        needs = {"memory_share": 0.6, "full_cache_bytes": 1, "ranks_on_node": 8}
        kinds = (
            type("Idle", (kind,), {"device_memory": lambda _: (2**36, 2**36)})
            for kind in (CudaPlatform, AscendPlatform)
        )
        cuda, ascend = (EngineArgs(**kind().engine_arguments(**needs)) for kind in kinds)
        shared = [(one.enable_sleep_mode, one.gpu_memory_utilization) for one in (cuda, ascend)]
        return shared, cuda.compilation_config.pass_config.fuse_allreduce_rms

    found = workers.of(recipe(load=qwen(), num_npus=2)).run_on([0], as_vllm_reads_them)
    assert found == [([(True, 0.6)] * 2, False)]


def test_vllm_takes_the_trainers_stream(workers, qwen):
    def streams(_):
        from unittest import mock

        from vllm.utils import torch_utils

        current = []
        device = {"device_count": lambda: 1, "set_device": lambda _: None, "Stream": object}
        # vLLM's own wrapper, which an earlier CPU engine in this process has replaced by a no-op.
        device["set_stream"] = torch_utils._patched_set_stream
        with (
            mock.patch.multiple(torch.cuda, **device),
            mock.patch.multiple(torch_utils, prev_set_stream=current.append, _current_stream_tls=mock.Mock(value=None)),
            mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="0"),
        ):
            # As before vLLM's import, which wraps this function.
            with mock.patch.object(torch.cuda, "set_stream", current.append):
                (platform := CudaPlatform()).activate()
            trainers = current[-1]
            with platform.building_engine():
                return torch_utils.current_stream() is current[-1] is trainers

    assert workers.of(recipe(load=qwen(), num_npus=2)).run_on([0], streams) == [True]
