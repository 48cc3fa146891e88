"""Sums within each sample of packed tokens.

`samples` [L] names each token's sample. A sample's tokens are consecutive, and all present.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def sample_sum(values: Tensor, samples: Tensor, rejected: Tensor | None = None) -> Tensor:
    """For each token, the sum of `values` [L] over those tokens of its sample that are not rejected."""
    values = values.float() if rejected is None else values.float().masked_fill(rejected, 0)
    index = (samples != samples.roll(1)).cumsum(0)
    return values.new_zeros(len(samples) + 1).index_add(0, index, values)[index]


def sample_mean(values: Tensor, samples: Tensor, rejected: Tensor | None = None) -> Tensor:
    lengths = sample_sum(samples.new_ones(len(samples)), samples, rejected)
    return sample_sum(values, samples, rejected) / lengths.clamp(min=1)


def is_last(samples: Tensor) -> Tensor:
    """Whether each token ends its sample."""
    last = samples != samples.roll(-1)
    last[-1:] = True
    return last


def discounted_sums(values: Tensor, samples: Tensor, discount: float) -> Tensor:
    """x_t + discount x_t+1 + discount² x_t+2 + ..., up to the end of each sample."""
    sums, reach = values.clone(), 1
    # Each round doubles the number of terms in a sum.
    while reach < len(sums):
        sums[:-reach] += (discount**reach * sums[reach:]).where(samples[:-reach] == samples[reach:], 0)
        reach *= 2
    return sums
