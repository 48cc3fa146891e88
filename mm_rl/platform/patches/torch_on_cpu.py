"""Patches to torch and glibc for workers on a CPU.

wide_bf16_products: on a CPU without bf16 instructions, torch multiplies bf16 matrices in a plain, slow loop.
one_gloo_loop: each gloo group starts a thread that wakes a hundred times a second, even when idle. Megatron and vLLM
make some forty groups, whose threads interrupt those that compute. With the patch, a process's groups use one thread.
one_openmp_team: each thread that runs a torch operator keeps its own OpenMP team, and gloo's and the loaders' threads
do. With more such threads than cores, libgomp sleeps after each operator, and decoding takes half as long again.
kept_heap: glibc releases freed memory at once, so each pass on a CPU faults its activations in again.
"""

import ctypes
import functools
import os
import platform
import threading
import warnings
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroupGloo, distributed_c10d

# Below this, widening the other matrix costs more than it saves.
_LEAST_ROWS = 8
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_MIB = 2**20


def _product(left: Tensor, right: Tensor) -> Tensor:
    # `out=` is another operator, which keeps torch's own kernel.
    if left.dtype == right.dtype == torch.bfloat16 and len(left) >= _LEAST_ROWS:
        return torch.mm(left.float(), right.float(), out=left.new_empty(0, dtype=torch.float32)).bfloat16()
    return torch.mm(left, right, out=left.new_empty(0))


@functools.cache
def wide_bf16_products() -> torch.library.Library | None:
    """Multiplies in fp32 and rounds once, as an accelerator does. It lasts as long as the cache holds the library."""
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return None
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        library.impl("mm", _product, "CPU")
    return library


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


def kept_heap() -> None:
    """Blocks of up to 32 MiB, the most that glibc allows, are kept for reuse, as a device's allocator does."""
    if platform.libc_ver()[0] == "glibc":
        # The pad is a whole heap of a thread, or glibc would delete each one that falls empty.
        for option, size in ((_MMAP_THRESHOLD, 32 * _MIB), (_TOP_PAD, 64 * _MIB), (_TRIM_THRESHOLD, 1024 * _MIB)):
            ctypes.CDLL(None).mallopt(option, size)


def one_openmp_team() -> None:
    """The calling thread keeps its thread count, and threads that have not yet computed get 1."""
    # Reading the count fixes it for this thread.
    torch.get_num_threads()
    # vLLM replaces torch.set_num_threads by a warning.
    (other := threading.Thread(target=torch._C.set_num_threads, args=(1,))).start()
    other.join()
