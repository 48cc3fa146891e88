"""Parking tensors on the host. Their storage is freed in place, so that every view of it comes back too."""

from collections.abc import Iterable

import torch
from torch import Tensor

from mm_rl.platform.base import Platform


def _whole_storage(tensor: Tensor) -> Tensor:
    # In the tensor's own type: an NPU's storage remembers its type, and is resized by it.
    return tensor.data.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


class Parking:
    def __init__(self, platform: Platform, tensors: Iterable[Tensor], except_for: Iterable[Tensor] = ()) -> None:
        owners = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors}
        for tensor in except_for:
            owners.pop(tensor.untyped_storage().data_ptr(), None)
        self._platform, self._parked = platform, [_whole_storage(tensor) for tensor in owners.values()]
        self._copies: list[Tensor] = []

    def offload(self) -> None:
        pinned = self._platform.pins_host_memory
        self._copies = self._copies or [
            torch.empty(len(tensor), dtype=tensor.dtype, pin_memory=pinned) for tensor in self._parked
        ]
        for tensor, copy in zip(self._parked, self._copies, strict=True):
            # Blocking, because the source is freed next.
            copy.copy_(tensor)
            tensor.untyped_storage().resize_(0)
        self._platform.release_memory()

    def restore(self) -> None:
        for tensor, copy in zip(self._parked, self._copies, strict=True):
            tensor.untyped_storage().resize_(copy.nbytes)
            tensor.copy_(copy)
        # Pinning is slow, so those buffers are kept for the next turn.
        if not self._platform.pins_host_memory:
            self._copies = []
