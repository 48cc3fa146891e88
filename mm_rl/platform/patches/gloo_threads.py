"""one_gloo_loop: each gloo group starts a thread that wakes a hundred times a second, even when idle.

Megatron and vLLM make some forty groups, whose threads keep interrupting the ones that compute.
Here all groups of a process share one.
"""

import functools
import os
from datetime import timedelta
from typing import Any

from torch.distributed import ProcessGroupGloo, distributed_c10d


@functools.cache
def _devices(interfaces: str) -> list[Any]:
    return [ProcessGroupGloo.create_device(interface=name) for name in interfaces.split(",")]


class _SharingGloo(ProcessGroupGloo):
    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        if not (interfaces := os.environ.get("GLOO_SOCKET_IFNAME")):
            super().__init__(store, rank, size, timeout)
            return
        options: Any = ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices, options._timeout = _devices(interfaces), timeout
        super().__init__(store, rank, size, options)


def one_gloo_loop() -> None:
    vars(distributed_c10d)["ProcessGroupGloo"] = _SharingGloo
