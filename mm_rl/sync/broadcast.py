"""The collective by which a pipeline stage sends its weights to engines on other devices."""

import json
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from mm_rl.errors import SelfCheckError
from mm_rl.platform.base import Platform
from mm_rl.sync.fingerprint import fingerprint

_COLUMNS = 4096


def _checksum(flat: Tensor) -> int:
    whole = len(flat) // _COLUMNS * _COLUMNS
    return int(fingerprint(flat[:whole].view(-1, _COLUMNS)) + fingerprint(flat[whole:]))


class WeightLink:
    """The process group of one sender, which is its rank 0, and all engine ranks. Both have other default groups."""

    def __init__(
        self, store: dist.Store, name: Any, rank: int, size: int, platform: Platform, timeout: timedelta
    ) -> None:
        # torch has no public way to make a group that is not part of the default one.
        self._group, _ = distributed_c10d._new_process_group_helper(
            size, rank, [], dist.Backend(platform.collective_backend), store, group_name=name, timeout=timeout
        )
        distributed_c10d._world.pg_group_ranks[self._group] = {rank: rank for rank in range(size)}
        self._device = platform.device

    def send(self, tensors: Iterable[tuple[str, Tensor]], bucket_bytes: float) -> None:
        bucket: dict[str, Tensor] = {}
        size = 0
        for name, tensor in tensors:
            if bucket and size + tensor.nbytes > bucket_bytes:
                self._send_bucket(bucket)
                bucket, size = {}, 0
            bucket[name] = tensor
            size += tensor.nbytes
        if bucket:
            self._send_bucket(bucket)
        self._send_bucket({})

    def receive(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        while True:
            length = int(self._share(torch.zeros(1, dtype=torch.int64)))
            header = self._share(torch.zeros(length, dtype=torch.uint8))
            listed, checksum = json.loads(header.cpu().numpy().tobytes())
            shapes = {name: torch.Size(shape) for name, shape in listed.items()}
            if not shapes:
                return
            sizes = [shape.numel() for shape in shapes.values()]
            flat = self._share(torch.empty(sum(sizes), dtype=dtype, device=self._device))
            if _checksum(flat) != checksum:
                raise SelfCheckError(f"The weights from {next(iter(shapes))} on changed on their way to the engine.")
            for (name, shape), part in zip(shapes.items(), flat.split(sizes), strict=True):
                yield name, part.view(shape)

    def _send_bucket(self, bucket: dict[str, Tensor]) -> None:
        flat = torch.cat([tensor.flatten() for tensor in bucket.values()]) if bucket else torch.empty(0)
        header = bytearray(json.dumps([{name: t.shape for name, t in bucket.items()}, _checksum(flat)]).encode())
        self._share(torch.tensor([len(header)]))
        self._share(torch.frombuffer(header, dtype=torch.uint8))
        if bucket:
            self._share(flat)

    def _share(self, tensor: Tensor) -> Tensor:
        dist.broadcast(tensor := tensor.to(self._device), 0, self._group)
        return tensor
