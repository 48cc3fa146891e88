"""A progress bar on standard error, or a line per tenth where that is not a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress


@contextlib.contextmanager
def progress_bar(label: str, total: float) -> Iterator[Callable[[float], None]]:
    if sys.stderr.isatty():
        with Progress(console=Console(stderr=True), transient=True) as progress:
            task = progress.add_task(label, total=total)
            yield lambda amount: progress.advance(task, amount)
        return
    done, tenths = 0.0, 0

    def advance(amount: float) -> None:
        nonlocal done, tenths
        done += amount
        if (now := min(int(10 * done / total + 1e-9), 10)) > tenths:
            tenths = now
            print(f"{label}: {10 * tenths}%", file=sys.stderr, flush=True)

    yield advance
