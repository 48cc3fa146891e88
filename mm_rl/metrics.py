"""An iteration's metrics, and the progress of a worker."""

import contextlib
import time
from collections.abc import Iterable, Iterator

Metrics = dict[str, float]

_last_progress = time.monotonic()


def note_progress() -> None:
    """A worker calls this after each micro-batch, engine step or tensor, so that a long call is no hang."""
    global _last_progress
    _last_progress = time.monotonic()


def seconds_without_progress() -> float:
    return time.monotonic() - _last_progress


@contextlib.contextmanager
def timed(metrics: Metrics, phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    metrics[f"timing/{phase}"] = metrics.get(f"timing/{phase}", 0.0) + time.perf_counter() - start


def mean_of(name: str, values: Iterable[float]) -> Metrics:
    """The mean as a metric, or no metric if there are no values."""
    listed = list(values)
    return {name: sum(listed) / len(listed)} if listed else {}


def spread_of(prefix: str, values: Iterable[float]) -> Metrics:
    listed = list(values)
    extremes = {f"{prefix}/max": max(listed), f"{prefix}/min": min(listed)} if listed else {}
    return mean_of(f"{prefix}/mean", listed) | extremes
