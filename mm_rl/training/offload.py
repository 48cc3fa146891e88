"""Offloading tensors to the host. Their storage is freed in place, so that every view of it comes back too."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from mm_rl.platform.base import Platform
from mm_rl.platform.memory import pinned_blocks


def _whole_storage(tensor: Tensor) -> Tensor:
    # In the tensor's own type: an NPU's storage remembers its type, and is resized by it.
    return tensor.data.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def _host_copies(tensors: list[Tensor], pinned: bool) -> list[list[Tensor]]:
    """Host buffers for the tensors, laid end to end in blocks that the pinned allocator does not round up."""
    unused: dict[torch.dtype, list[Tensor]] = {}
    for dtype in {tensor.dtype for tensor in tensors}:
        sizes = pinned_blocks(sum(tensor.nbytes for tensor in tensors if tensor.dtype == dtype))
        unused[dtype] = [torch.empty(size // dtype.itemsize, dtype=dtype, pin_memory=pinned) for size in sizes]

    def take(count: int, blocks: list[Tensor]) -> Iterator[Tensor]:
        while count:
            block = blocks.pop(0)
            if len(block) > count:
                blocks.insert(0, block[count:])
            yield block[:count]
            count -= min(len(block), count)

    return [list(take(len(tensor), unused[tensor.dtype])) for tensor in tensors]


def _paired(tensor: Tensor, copies: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(tensor.split_with_sizes([len(copy) for copy in copies]), copies, strict=True)


class Offloader:
    def __init__(self, platform: Platform, tensors: Iterable[Tensor], except_for: Iterable[Tensor] = ()) -> None:
        owners = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors}
        for tensor in except_for:
            owners.pop(tensor.untyped_storage().data_ptr(), None)
        self._platform, self._tensors = platform, [_whole_storage(tensor) for tensor in owners.values()]
        self._copies: list[list[Tensor]] = []
        """For each tensor, the consecutive parts of its copy."""

    def offload(self, unchanged: bool = False) -> None:
        """Tensors that are `unchanged` since they were onloaded are not copied again, if their copies were kept."""
        copying = not (unchanged and self._copies)
        self._copies = self._copies or _host_copies(self._tensors, self._platform.pins_host_memory)
        for tensor, copies in zip(self._tensors, self._copies, strict=True):
            for part, copy in _paired(tensor, copies) if copying else ():
                # Blocking, because the source is freed next.
                copy.copy_(part)
            tensor.untyped_storage().resize_(0)
        self._platform.release_memory()

    def onload(self) -> None:
        for tensor, copies in zip(self._tensors, self._copies, strict=True):
            tensor.untyped_storage().resize_(tensor.nbytes)
            for part, copy in _paired(tensor, copies):
                part.copy_(copy)
        # Pinning is slow, so those buffers are kept for the next offload.
        if not self._platform.pins_host_memory:
            self._copies = []

    @contextlib.contextmanager
    def onloaded(self) -> Iterator[None]:
        """Holds frozen weights on the device for a pass."""
        self.onload()
        yield
        self.offload(unchanged=True)
