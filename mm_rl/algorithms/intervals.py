"""Accuracy over questions, with a 95% interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_Z = 1.959964


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def estimate(per_question: Sequence[float]) -> Estimate:
    """Wilson's interval for the mean of values in [0, 1].

    Samples of one question are not independent, so the unit is the question. Values between 0 and 1
    vary less than right-or-wrong ones, and so count as more questions.
    """
    count = float(len(per_question))
    mean = sum(per_question) / count
    if (variance := sum((value - mean) ** 2 for value in per_question) / count) > 1e-12:
        count *= mean * (1 - mean) / variance
    centre = (mean + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    reach = _Z * math.sqrt(mean * (1 - mean) / count + _Z**2 / (4 * count**2)) / (1 + _Z**2 / count)
    return Estimate(mean, max(centre - reach, 0.0), min(centre + reach, 1.0))
