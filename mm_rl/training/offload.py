"""Parking tensors on the host. Their storage is freed in place, so that every view of it comes back too."""

from collections.abc import Iterable

import torch
from torch import Tensor

from mm_rl.platform.base import Platform


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Parking:
    def __init__(self, platform: Platform, tensors: Iterable[Tensor], except_for: Iterable[Tensor] = ()) -> None:
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        for tensor in except_for:
            storages.pop(tensor.untyped_storage().data_ptr(), None)
        self._platform, self._storages = platform, list(storages.values())
        self._copies: list[Tensor] = []

    def offload(self) -> None:
        pinned = self._platform.pins_host_memory
        self._copies = self._copies or [
            torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=pinned) for storage in self._storages
        ]
        for storage, copy in zip(self._storages, self._copies, strict=True):
            copy.copy_(_as_bytes(storage))
            storage.resize_(0)
        self._platform.release_memory()

    def restore(self) -> None:
        for storage, copy in zip(self._storages, self._copies, strict=True):
            storage.resize_(len(copy))
            _as_bytes(storage).copy_(copy)
        # Pinning is slow, so those buffers are kept for the next turn.
        if not self._platform.pins_host_memory:
            self._copies = []
