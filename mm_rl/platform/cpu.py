"""CPU: gloo for collectives, and no engine sleep."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

import psutil
import torch

from mm_rl.errors import InputError
from mm_rl.platform.base import Platform
from mm_rl.platform.cuda import CUDA_KERNELS
from mm_rl.platform.patches import megatron_on_cpu, torch_on_cpu, vllm_delta_net, vllm_on_cpu

_HEAD_SIZES = (32, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512)


class CpuPlatform(Platform):
    name = "cpu"
    collective_backend = "gloo"
    ray_resource = None
    engine_sleeps = False
    pins_host_memory = False
    device = torch.device("cpu")

    def __init__(self) -> None:
        # Triton's interpreter runs CUDA's kernels here, slowly, so that they can be tested.
        if os.environ.get("TRITON_INTERPRET") == "1":
            self.kernels, self.default_environment = CUDA_KERNELS, {**self.default_environment, "TRITON_INTERPRET": "1"}

    def environment(self, *, eager: bool, deterministic: bool) -> dict[str, str]:
        # vLLM's sampler compiles itself for most of a minute, even in eager mode.
        return {"CUDA_VISIBLE_DEVICES": "", **({"TORCHDYNAMO_DISABLE": "1"} if eager else {})}

    def check_head_size(self, size: int) -> None:
        if size not in _HEAD_SIZES:
            raise InputError(f"vLLM on a CPU needs attention heads of one of the sizes {_HEAD_SIZES}, not {size}.")

    def prepare_device(self) -> None:
        megatron_on_cpu.apply()
        torch_on_cpu.one_gloo_loop()
        torch_on_cpu.kept_heap()
        torch_on_cpu.one_openmp_team()

    def prepare_bf16(self) -> None:
        torch_on_cpu.wide_bf16_products()

    def engine_arguments(
        self, *, memory_share: float, full_cache_bytes: int, ranks_on_node: int, weight_bytes: int = 0
    ) -> dict[str, Any]:
        vllm_on_cpu.keep_linear_weights()
        vllm_on_cpu.no_eager_warm_up()
        vllm_on_cpu.own_shared_memory()
        vllm_on_cpu.plain_cpu_experts()
        vllm_delta_net.plain_cpu_delta_net()
        vllm_delta_net.keep_chunked_prefill()
        vllm_delta_net.copy_states_on_host()
        # Nothing leaves host memory by offloading, so half of it stays with the trainer.
        allowed = int(psutil.virtual_memory().total * memory_share / ranks_on_node / 2)
        return {
            "kv_cache_memory_bytes": min(full_cache_bytes, allowed),
            "skip_mm_profiling": True,
            # The default of 128 hides short prompts from the prefix cache.
            "block_size": 32,
        }

    def adapt_engine(self, model_runner: Any) -> None:
        # Again, since building the engine sets the count for all threads.
        torch_on_cpu.one_openmp_team()
        vllm_on_cpu.unpacked_tied_head(model_runner.get_model())
        vllm_on_cpu.capture_routes(model_runner)
        # In bf16 those kernels triple the train-rollout mismatch.
        if model_runner.model_config.enforce_eager and model_runner.model_config.dtype == torch.float32:
            vllm_on_cpu.eager_cpu_kernels(model_runner.get_model())

    def release_memory(self) -> None:
        pass

    def take_peak_memory(self) -> int:
        peak = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
        return int(peak[1]) * 1024 if peak else psutil.Process().memory_info().rss
