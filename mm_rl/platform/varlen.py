"""Segments as the calls of a variable-length attention kernel, which takes cumulative lengths."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mm_rl.platform.attention import Segments
from mm_rl.platform.upload import upload


@dataclass(frozen=True)
class VarlenKernel:
    bounds: Callable[[np.ndarray, torch.device], Any]
    """Segments' lengths in the form that `attend` takes. Made once for all layers."""
    attend: Callable[[Tensor, Tensor, Tensor, Any, Any, bool], Tensor]
    """query, key, value, the queries' and the keys' bounds, causal"""
    max_segments: int
    max_tokens: int

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
        if self not in segments.plans:
            segments.plans[self] = self._plan(segments, query.device)
        plan = segments.plans[self]
        assert isinstance(plan, _Plan)
        if plan.key_index is not None:
            key, value = key.index_select(0, plan.key_index), value.index_select(0, plan.key_index)
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        if len(plan.bounds) == 1:
            return self.attend(query, key, value, *plan.bounds[0], segments.causal)
        calls = zip(query.split(plan.queries), key.split(plan.keys), value.split(plan.keys), plan.bounds, strict=True)
        return torch.cat([self.attend(q, k, v, *bounds, segments.causal) for q, k, v, bounds in calls])

    def _plan(self, segments: Segments, device: torch.device) -> "_Plan":
        calls = [(segments.query_lengths[call], segments.key_lengths[call]) for call in self._calls(segments)]
        return _Plan(
            None if segments.key_index is None else upload(segments.key_index, device),
            [int(queries.sum()) for queries, _ in calls],
            [int(keys.sum()) for _, keys in calls],
            [(self.bounds(queries, device), self.bounds(keys, device)) for queries, keys in calls],
        )

    def _calls(self, segments: Segments) -> Iterator[slice]:
        """A segment has no more queries than keys, so the keys decide what fits."""
        start = 0
        while start < len(segments.key_lengths):
            ends = segments.key_lengths[start : start + self.max_segments].cumsum()
            count = max(int(np.searchsorted(ends, self.max_tokens, side="right")), 1)
            yield slice(start, start + count)
            start += count


@dataclass(frozen=True)
class _Plan:
    key_index: Tensor | None
    queries: list[int]
    keys: list[int]
    bounds: list[tuple[Any, Any]]
