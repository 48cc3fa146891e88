"""Group-normalised advantages, and the filter that keeps the groups that have any."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

FilterResult = Literal["kept", "all_right", "all_wrong", "all_equal"]


def group_advantages(rewards: Sequence[float], divide_by_std: bool = True) -> np.ndarray:
    values = np.asarray(rewards, np.float64)
    # The mean of equal floats can differ from them by a rounding error, which the division would blow up.
    if values.max() == values.min():
        return np.zeros_like(values)
    return (values - values.mean()) / (values.std(ddof=1) + 1e-6 if divide_by_std else 1)


def judge_group(scores: Sequence[float], correct: Sequence[bool], min_spread: float = 0.0) -> FilterResult:
    """`scores` are a verifier's own: a length penalty would make wrong answers look different."""
    if max(scores) - min(scores) > min_spread:
        return "kept"
    return "all_right" if all(correct) else "all_equal" if any(correct) else "all_wrong"
