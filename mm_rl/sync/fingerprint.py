"""A checksum of a tensor's bits that depends on where each entry lies."""

import functools

import numpy as np
import torch
from torch import Tensor

_CHUNK = 2**18


@functools.lru_cache(64)
def _multipliers(count: int, seed: int, device: torch.device) -> Tensor:
    """Odd and random. More of them begin with the same ones."""
    return torch.from_numpy(np.random.PCG64(seed).random_raw(count).view(np.int64) | 1).to(device)


def fingerprint(tensor: Tensor) -> Tensor:
    """A wrapping int64 sum, in which each row and column has its own multiplier. Further rows of zeros add nothing.

    The last dimension is the columns. A vector is one column.
    """
    matrix = tensor.detach() if tensor.ndim > 1 else tensor.detach()[:, None]
    bits = matrix.view(torch.int16 if tensor.element_size() == 2 else torch.int32)
    columns = _multipliers(bits.shape[-1], 0, bits.device)
    # Small chunks stay in a CPU's cache; a device wants few launches.
    height = max((_CHUNK if bits.is_cpu else _CHUNK * 128) // bits.shape[1:].numel(), 1)
    wide = (chunk.long() for chunk in bits.split(height))
    rows = torch.cat([(chunk + columns).mul_(chunk).sum(-1).flatten() for chunk in wide])
    return rows.mul_(_multipliers(len(rows), 1, bits.device)).sum()
