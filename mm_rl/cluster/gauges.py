"""Measurements taken inside a worker: the device's matmul rate, and profiles."""

import time
from pathlib import Path

import torch

from mm_rl.platform.base import Platform


def matmul_rate(platform: Platform, dtype: torch.dtype) -> float:
    """FLOP/s of the best of several products, in sizes that grow until one takes 10 ms."""
    size, best = 256, 0.0
    while True:
        matrix, seconds = torch.full((size, size), 0.5, dtype=dtype, device=platform.device), []
        product = torch.empty_like(matrix)
        for _ in range(5):
            start = time.perf_counter()
            # Reading an entry waits for the device.
            torch.mm(matrix, matrix.T, out=product)[0, 0].item()
            seconds.append(time.perf_counter() - start)
        best = max(best, 2 * size**3 / min(seconds))
        if min(seconds) > 0.01 or size == 8192:
            return best
        size *= 2


class Profile:
    """Starts when it is made."""

    def __init__(self, platform: Platform) -> None:
        self._profiler = platform.profiler()
        self._profiler.start()

    def finish(self, path: Path) -> None:
        self._profiler.stop()
        path.parent.mkdir(parents=True, exist_ok=True)
        self._profiler.export_chrome_trace(str(path))
