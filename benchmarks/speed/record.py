"""What one run of a contender reports."""

import hashlib
import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")


@dataclass
class Record:
    startup_seconds: float = 0.0
    step_seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    metrics: list[dict[str, float]] = field(default_factory=list)
    """mm_rl's own, per step."""
    work: dict[str, object] = field(default_factory=dict)
    """Must be equal on all sides."""

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, path: Path) -> "Record":
        return cls(**json.loads(path.read_text()))


def describe_work(
    *,
    prompts: Iterable[Sequence[int]],
    response_lengths: Sequence[int],
    advantages: Sequence[float],
    updates: int,
    threads: int,
    dtype: str,
    trained_parameters: int,
) -> dict[str, object]:
    """`prompts` has the ids that the engine saw, once for each sample."""
    assert len(advantages) == len(response_lengths)
    assert all(advantages), "a sample has no advantage"
    listed = sorted(list(map(int, ids)) for ids in prompts)
    return {
        "prompt_ids": hashlib.sha256(json.dumps(listed).encode()).hexdigest(),
        "prompt_tokens": sum(map(len, listed)),
        "samples": len(response_lengths),
        "response_tokens": sum(response_lengths),
        "updates": updates,
        "threads": threads,
        "dtype": dtype,
        "trained_parameters": trained_parameters,
    }


def warm(per_step: list[Item]) -> list[Item]:
    """The first step fills caches and allocators."""
    return per_step[1:]


def step_summary(records: Sequence[Record]) -> dict[str, float]:
    seconds = [step for record in records for step in warm(record.step_seconds)]
    return {
        "median_seconds": statistics.median(seconds),
        "min_seconds": min(seconds),
        "max_seconds": max(seconds),
        "startup_seconds": statistics.median(record.startup_seconds for record in records),
        "peak_bytes": max(record.peak_bytes for record in records),
    }
