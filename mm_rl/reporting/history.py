"""What a run keeps of each iteration: a line in `metrics.jsonl` and a file in `rollouts/`."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mm_rl.files import remove_partials, write_atomically
from mm_rl.reporting import rollouts
from mm_rl.reporting.rollouts import LoggedGroup, LoggedSample

__all__ = ["METRICS_FILE", "REPORT_FILE", "LoggedGroup", "LoggedSample", "RunHistory", "read_metrics"]

METRICS_FILE = "metrics.jsonl"
REPORT_FILE = "report.html"


class RunHistory:
    """Records each iteration exactly once, however often the run is killed and resumed.

    Construction forgets every iteration after `resume_after`, or all of them for None.
    """

    def __init__(self, folder: Path, resume_after: int | None) -> None:
        self._folder = folder
        self._path = folder / METRICS_FILE
        self._pending: dict[int, bytes] = {}
        self._size, self._last = 0, -1  # The length of the whole lines on disk, and the latest iteration among them.
        last = -1 if resume_after is None else resume_after
        folder.mkdir(parents=True, exist_ok=True)
        for name in (METRICS_FILE, REPORT_FILE):
            remove_partials(folder, name)
        remove_partials(folder / rollouts.FOLDER, "iter_*")
        self._rewrite({iteration: line for iteration, line, _ in _whole_lines(self._path) if iteration <= last})
        for iteration, path in rollouts.rollout_files(folder).items():
            if iteration > last:
                path.unlink()

    def append(self, metrics: Mapping[str, float], groups: Sequence[LoggedGroup] = ()) -> None:
        """Record an iteration. After an OSError its line waits for the next `append` or `flush`; its groups do not."""
        iteration = int(metrics["iteration"])
        values = {name: _strict(value) for name, value in metrics.items() if name != "iteration"}
        self._pending[iteration] = json.dumps({"iteration": iteration, **values}, allow_nan=False).encode() + b"\n"
        self.flush()
        if groups:
            rollouts.write_rollouts(self._folder, iteration, groups)

    def flush(self) -> None:
        """Write the lines that an OSError held back."""
        if not self._pending:
            return
        if min(self._pending) > self._last:
            self._extend(b"".join(line for _, line in sorted(self._pending.items())))
            self._last = max(self._pending)
        else:
            self._rewrite({iteration: line for iteration, line, _ in _whole_lines(self._path)} | self._pending)
        self._pending.clear()

    def _rewrite(self, lines: dict[int, bytes]) -> None:
        content = b"".join(line for _, line in sorted(lines.items()))
        if not self._path.exists() or self._path.read_bytes() != content:
            write_atomically(self._path, content)
        self._size = len(content)
        self._last = max(lines, default=-1)

    def _extend(self, content: bytes) -> None:
        # Unbuffered, so that closing the file cannot write the rest of a line that was taken back.
        with self._path.open("ab", buffering=0) as file:
            start = min(self._size, file.seek(0, os.SEEK_END))
            try:
                if file.tell() > start:  # An earlier failure could not take its bytes back.
                    file.truncate(start)
                written = 0
                while written < len(content):
                    written += file.write(content[written:])
                os.fsync(file.fileno())
            except OSError:
                with contextlib.suppress(OSError):
                    file.truncate(start)
                raise
        self._size = start + len(content)


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """A dict for each iteration, in order. A value that was not finite is None; torn lines are left out."""
    records = {iteration: record for iteration, _, record in _whole_lines(folder / METRICS_FILE)}
    return [records[iteration] for iteration in sorted(records)]


def _whole_lines(path: Path) -> Iterator[tuple[int, bytes, dict[str, Any]]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                record = json.loads(line)
                iteration = record["iteration"] = int(record["iteration"])
            except (ValueError, TypeError, KeyError, OverflowError):
                continue
            yield iteration, line.rstrip() + b"\n", record


def _strict(value: float) -> float | None:
    if isinstance(value, int):
        return int(value)
    return float(value) if math.isfinite(value) else None
