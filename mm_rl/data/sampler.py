"""The order of the training rows, as a pure function of a position, so that one integer resumes it."""

import functools
import hashlib
from collections.abc import Sequence

import numpy as np

_MIX_PERIOD = 10_000


def derive_seed(*parts: int | str) -> int:
    """A seed unrelated to that of any other `parts`; nearby integers would share vLLM's streams."""
    # NumPy's integers print differently from Python's.
    parts = tuple(part if isinstance(part, str) else int(part) for part in parts)
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


class Sampler:
    """Maps positions to rows. Unweighted files are one pool. A weighted file makes its own passes at its rate."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float] | None, shuffle: bool, seed: int) -> None:
        self._sizes = list(sizes) if weights else [sum(sizes)]
        self._shuffle, self._seed = shuffle, seed
        fractions = np.array(weights or [1.0]) / sum(weights or [1.0])
        self._per_period = np.maximum(1, np.round(fractions * _MIX_PERIOD)).astype(int)
        # Spacing each file's slots evenly keeps every range of positions close to the weights.
        slots = np.concatenate([np.arange(count) for count in self._per_period])
        pools = np.repeat(np.arange(len(fractions)), self._per_period)
        order = np.argsort((slots + 0.5) / self._per_period[pools], kind="stable")
        self._pools, self._slots = pools[order], slots[order]
        self._permutation = functools.lru_cache(2 * len(self._sizes))(self._make_permutation)

    def row_at(self, position: int) -> int:
        """The index into all files' rows, one file after another."""
        period, place = divmod(position, len(self._pools))
        pool = int(self._pools[place])
        epoch, row = divmod(period * int(self._per_period[pool]) + int(self._slots[place]), self._sizes[pool])
        return sum(self._sizes[:pool]) + (int(self._permutation(pool, epoch)[row]) if self._shuffle else row)

    def _make_permutation(self, pool: int, epoch: int) -> np.ndarray:
        # RandomState's stream is frozen across NumPy versions, which a resumed run relies on.
        return np.random.RandomState(derive_seed(self._seed, pool, epoch) % 2**32).permutation(self._sizes[pool])
