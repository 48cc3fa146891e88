"""Small helpers for building an iteration's metrics."""

import contextlib
import time
from collections.abc import Iterable, Iterator

Metrics = dict[str, float]


@contextlib.contextmanager
def timed(metrics: Metrics, phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    metrics[f"timing/{phase}"] = metrics.get(f"timing/{phase}", 0.0) + time.perf_counter() - start


def mean_of(name: str, values: Iterable[float]) -> Metrics:
    """Empty where there are no values."""
    listed = list(values)
    return {name: sum(listed) / len(listed)} if listed else {}


def spread_of(prefix: str, values: Iterable[float]) -> Metrics:
    listed = list(values)
    extremes = {f"{prefix}/max": max(listed), f"{prefix}/min": min(listed)} if listed else {}
    return mean_of(f"{prefix}/mean", listed) | extremes
