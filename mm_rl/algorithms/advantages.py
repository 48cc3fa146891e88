"""The advantage estimators, listed in `ESTIMATORS`, and the filter that keeps the groups that have any advantage."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import numpy as np

from mm_rl.config.settings.learning import LossSettings

FilterResult = Literal["kept", "all_right", "all_wrong", "all_equal"]


def group_advantages(rewards: Sequence[float], divide_by_std: bool = True) -> np.ndarray:
    values = np.asarray(rewards, np.float64)
    # The mean of equal floats can differ from them by a rounding error, which the division would blow up.
    if values.max() == values.min():
        return np.zeros_like(values)
    return (values - values.mean()) / (values.std(ddof=1) + 1e-6 if divide_by_std else 1)


ESTIMATORS: dict[str, Callable[[Sequence[float]], np.ndarray]] = {
    "grpo": group_advantages,
    "dr_grpo": partial(group_advantages, divide_by_std=False),
}
"""Each maps one group's rewards to its samples' advantages."""


def estimate_advantages(rewards: Sequence[float], settings: LossSettings) -> np.ndarray:
    """One group's advantages. As in TRL, a response without a score (NaN) has none, and no part in the others'."""
    values, advantages = np.asarray(rewards, np.float64), np.zeros(len(rewards))
    if (scored := ~np.isnan(values)).any():
        advantages[scored] = ESTIMATORS["grpo" if settings.divide_by_std else "dr_grpo"](values[scored].tolist())
    return advantages


def judge_group(scores: Sequence[float], correct: Sequence[bool], min_spread: float = 0.0) -> FilterResult:
    """Whether the filter keeps a group. `scores` exclude the length penalty, which makes wrong answers differ."""
    if max(scores) - min(scores) > min_spread:
        return "kept"
    return "all_right" if all(correct) else "all_equal" if any(correct) else "all_wrong"
