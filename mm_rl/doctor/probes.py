"""Checks that run inside each worker. Each raises if the device is wrong, and else says what it did."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from mm_rl.errors import SelfCheckError
from mm_rl.platform.attention import Segments, check_kernel, portable_attention, with_gradients
from mm_rl.platform.detect import current_platform
from mm_rl.platform.kernels import KernelSizes, kernel_faults
from mm_rl.training.offload import Offloader

_PRECISIONS = (torch.bfloat16, torch.float32)
_OFFLOADED_BYTES = 256 * 2**20


def attention(_: Any) -> str:
    platform = current_platform()
    for dtype in _PRECISIONS:
        check_kernel(platform.attention, platform.device, dtype)
    # What a small case cannot show: a group longer than the NPU's fixed mask, and more windows than fit one call.
    prompt, index, windows = 2100, np.r_[0:2100, 0:2170, 0:2100, 2170:2200], np.resize([4, 1, 3], 1200)
    group = Segments(np.array([prompt, 70, 30]), np.array([0, 70, 30]) + prompt, causal=True, key_index=index)
    _compare_with_portable("a long group", group, head_size=128)
    _compare_with_portable("many windows", Segments(windows, windows, causal=False), head_size=80)
    return "forward and backward, in bf16 and fp32; a long group and many windows in bf16"


def _compare_with_portable(case: str, segments: Segments, head_size: int) -> None:
    platform, generator, tokens = current_platform(), torch.Generator().manual_seed(0), segments.query_lengths.sum()
    inputs = [torch.randn(tokens, heads, head_size, generator=generator).bfloat16() for heads in (2, 1, 1, 2)]
    on_device = with_gradients(platform.attention, segments, inputs, platform.device, torch.bfloat16)
    on_host = with_gradients(portable_attention, segments, inputs, "cpu", torch.float32)
    for found, wanted in zip(on_device, on_host, strict=True):
        # By token, since the values of late tokens are far smaller than those of early ones.
        sizes = wanted.flatten(1).norm(dim=1)
        error = float(((found - wanted).flatten(1).norm(dim=1) / (sizes + sizes.mean())).max())
        if not error < 0.05:
            raise SelfCheckError(f"With {case}, the attention kernel is off by {error:.3g} of a token's values.")


def fused_kernels(_: Any) -> str | None:
    platform = current_platform()
    kernels = platform.kernels.needed_for(KernelSizes())
    for dtype in _PRECISIONS:
        if faults := kernel_faults(kernels, platform.device, dtype, KernelSizes()):
            raise SelfCheckError(f"{' '.join(faults.values())} A run would use the slower portable form.")
    return f"{', '.join(fused)}: forward and backward, in bf16 and fp32" if (fused := kernels.fused) else None


def collectives(_: Any) -> str | None:
    """Checks the collectives that Megatron and the weight sync use against known results."""
    rank, ranks, device = dist.get_rank(), dist.get_world_size(), current_platform().device
    if ranks == 1:
        return None
    for dtype in (*_PRECISIONS, torch.int64):
        # Small, so that bf16 sums them exactly.
        table = (torch.arange(ranks * ranks * 3).view(ranks, ranks * 3) % 5 - 2).to(dtype)
        own = table[rank].to(device, copy=True)
        summed, largest, sent, received = (own.clone() for _ in range(4))
        gathered, scattered = own.new_empty(table.numel()), own.new_empty(3)
        dist.all_reduce(summed)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        dist.broadcast(sent, ranks - 1)
        dist.all_gather_into_tensor(gathered, own)
        dist.reduce_scatter_tensor(scattered, own.clone())
        ring = [dist.P2POp(dist.isend, own, (rank + 1) % ranks), dist.P2POp(dist.irecv, received, (rank - 1) % ranks)]
        for request in dist.batch_isend_irecv(ring[::-1] if rank % 2 else ring):
            request.wait()
        for name, found, wanted in (
            ("all-reduce", summed, table.sum(0)),
            ("all-reduce of the maximum", largest, table.amax(0)),
            ("broadcast", sent, table[-1]),
            ("all-gather", gathered, table.flatten()),
            ("reduce-scatter", scattered, table.sum(0).view(ranks, 3)[rank]),
            ("send and receive", received, table[rank - 1]),
        ):
            if not torch.equal(found.cpu(), wanted):
                raise SelfCheckError(f"The {name} of {dtype} gives a wrong result on rank {rank}.")
    return f"reduce, gather, scatter, broadcast and send over {dist.get_backend()}, {ranks} ranks"


def offload(_: Any) -> str:
    platform = current_platform()
    original = torch.arange(_OFFLOADED_BYTES // 4, dtype=torch.int32).float()
    tensor = original.to(platform.device, copy=True)
    offloader = Offloader(platform, [tensor])
    with platform.freeing(_OFFLOADED_BYTES, "Offloading"):
        offloader.offload()
    offloader.onload()
    if not torch.equal(tensor.cpu(), original):
        raise SelfCheckError("An offloaded tensor came back changed.")
    freed = "was freed on the device and " if platform.engine_sleeps else ""
    return f"{_OFFLOADED_BYTES // 2**20} MiB {freed}came back unchanged"
