"""CUDA: NCCL and vLLM's sleep mode. Ray shows each worker one device."""

from typing import Any

import torch

from mm_rl.platform.base import Platform


class CudaPlatform(Platform):
    name = "cuda"
    collective_backend = "nccl"
    ray_resource = "GPU"
    engine_sleeps = True
    pins_host_memory = True
    device = torch.device("cuda", 0)

    def environment(self, *, eager: bool, deterministic: bool) -> dict[str, str]:
        return {"CUDA_DEVICE_MAX_CONNECTIONS": "1", **({"CUBLAS_WORKSPACE_CONFIG": ":4096:8"} if deterministic else {})}

    def activate(self) -> None:
        torch.cuda.set_device(self.device)

    def engine_arguments(self, *, memory_share: float, full_cache_bytes: int, ranks_on_node: int) -> dict[str, Any]:
        # The custom all-reduce needs to see its peers' devices.
        return {"gpu_memory_utilization": memory_share, "enable_sleep_mode": True, "disable_custom_all_reduce": True}

    def release_memory(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def take_peak_memory(self) -> int:
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak
