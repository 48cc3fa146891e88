"""Pinned host memory. The allocators of torch and torch_npu round each block up to a power of two, and keep it."""

_LARGEST_PIECE = 2**30


def pinned_size(requested: int) -> int:
    """The bytes that one allocation takes."""
    return requested and 1 << (requested - 1).bit_length()


def pinned_pieces(total: int) -> list[int]:
    """Powers of two that add up to `total` bytes, so that none is rounded."""
    whole, rest = divmod(total, _LARGEST_PIECE)
    return [_LARGEST_PIECE] * whole + [1 << bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1]
