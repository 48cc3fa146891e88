"""Text, numbers and progress bars as people read them."""

import contextlib
import math
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

from rich.console import Console
from rich.progress import Progress

# Control characters and bidirectional overrides; tabs and line ends stay.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with everything that could steer a terminal shown as an escape."""
    return _UNPRINTABLE.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def print_warning(text: str) -> None:
    print(f"warning: {printable(text)}", file=sys.stderr)


def is_finite(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)


def number(value: float) -> str:
    if 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    if 0 < abs(value) < 1e-3:
        mantissa, exponent = f"{value:.1e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{float(f'{value:.3g}') + 0.0:g}"  # Adding zero turns -0 into 0.


def percent(share: float) -> str:
    return f"{number(100 * share)}%" if 0 < share < 1e-3 else f"{share:.1%}"


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.1f}s" if seconds < 9.95 else f"{seconds:.0f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours:02d}h"
    return f"{hours}h {minutes:02d}m" if hours else f"{minutes}m {rest:02d}s"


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
