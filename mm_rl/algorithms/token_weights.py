"""The weights that sum per-token terms to a mini-batch's loss. Without torch, so that planning is light."""

from collections.abc import Sequence

import numpy as np


def token_weights(loss_tokens: Sequence[int], token_level: bool) -> np.ndarray:
    """The weight of one token of each sample, given the token counts of a whole mini-batch."""
    counts = np.asarray(loss_tokens, np.float64)
    if token_level:
        return np.full_like(counts, 1 / max(counts.sum(), 1))
    return 1 / (np.maximum(counts, 1) * max(np.count_nonzero(counts), 1))
