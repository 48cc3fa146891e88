"""A run's progress: a live display on a terminal, plain lines anywhere else."""

import contextlib
import errno
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, Self, TextIO, cast

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from mm_rl.reporting.terminal import duration, is_finite, number, percent, printable

# Long enough to hold several validations, short enough to follow responses that grow.
_PACE_WINDOW = 50
_FIGURES = (
    ("reward/mean", "reward", "{:+.3f}".format),
    ("train/accuracy", "accuracy", percent),
    ("val/accuracy", "validation", percent),
    ("train/loss", "loss", "{:.3f}".format),
    ("val/loss", "validation loss", "{:.3f}".format),
    ("response_length/mean", "length", "{:.0f}".format),
    ("e2e_tps", "tokens/s", number),
)


class RunDisplay:
    def __init__(self, total_iterations: int) -> None:
        self.total = total_iterations
        self._out, self._err = _SafeStream(sys.stdout), _SafeStream(sys.stderr)
        self._done: int | None = None
        self._latest: dict[str, float] = {}
        self._seconds: deque[float] = deque(maxlen=_PACE_WINDOW)
        self._phase = ""
        self._live: Live | None = None
        self._spinner = Spinner("dots" if self._out.encoding.lower().startswith("utf") else "line", style="cyan")

    def __enter__(self) -> Self:
        if self._out.isatty():
            console = Console(file=cast(TextIO, self._out), markup=False, emoji=False, highlight=False)
            if console.is_interactive:
                self._live = Live(self._render(), console=console, refresh_per_second=4)
                self._live.start(refresh=True)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self.status("")
            self._live.stop()
            self._live = None

    def resume(self, earlier: Iterable[Mapping[str, Any]]) -> None:
        """Take in the lines of `read_metrics`, to show position and time left before the next iteration ends."""
        for metrics in earlier:
            self._take(metrics)
        self._refresh()

    def status(self, text: str) -> None:
        """Name the present phase. Only a terminal shows it."""
        self._phase = " ".join(printable(text).split())
        self._refresh()

    def note(self, text: str) -> None:
        self._print(printable(text), self._out)

    def warn(self, text: str) -> None:
        self._print(f"warning: {printable(text)}", self._err, style="yellow")

    def iteration(self, metrics: Mapping[str, float]) -> None:
        self._take(metrics)
        self._refresh()
        # On a terminal only validations stay on the screen, where they form a short learning curve.
        if not self._live or "val/accuracy" in metrics or "val/loss" in metrics:
            self._print(self._line(metrics), self._out)

    def _take(self, metrics: Mapping[str, Any]) -> None:
        finite = {name: value for name, value in metrics.items() if is_finite(value)}
        self._done = int(metrics["iteration"])
        self._latest |= finite
        if "timing/all" in finite:
            self._seconds.append(finite["timing/all"] + finite.get("timing/validation", 0.0))

    def _time_left(self) -> list[str]:
        if not self._seconds or self._done is None or self._done >= self.total:
            return []
        return [f"{duration(fmean(self._seconds) * (self.total - self._done))} left"]

    def _line(self, metrics: Mapping[str, float]) -> str:
        parts = [f"iteration {self._done}/{self.total}"]
        parts += [f"{label} {show(metrics[name])}" for name, label, show in _FIGURES if is_finite(metrics.get(name))]
        sampled = (name for name in metrics if name.startswith("val/avg@") and is_finite(metrics[name]))
        parts += [f"{name.removeprefix('val/')} {percent(metrics[name])}" for name in sampled]
        if is_finite(metrics.get("timing/all")):
            parts.append(f"took {duration(metrics['timing/all'])}")
        return "  ".join(parts if self._live else parts + self._time_left())

    def _print(self, text: str, stream: "_SafeStream", style: str = "") -> None:
        if self._live:
            self._live.console.print(Text(text, style=style), soft_wrap=True)
        else:
            stream.write(text + "\n")
            stream.flush()

    def _refresh(self) -> None:
        if self._live:
            self._live.update(self._render(), refresh=True)

    def _render(self) -> RenderableType:
        rows: list[RenderableType] = []
        if self._done is not None:
            pace = [f"{duration(fmean(self._seconds))} each"] if self._seconds else []
            bar = Table.grid(padding=(0, 2))
            bar.add_row(
                ProgressBar(self.total, self._done, width=30, complete_style="cyan", finished_style="green"),
                Text("  ".join([f"{self._done}/{self.total}", *pace, *self._time_left()]), no_wrap=True),
            )
            figures = [
                Text.assemble((f"{label} ", "dim"), (show(self._latest[name]), "bold"))
                for name, label, show in _FIGURES
                if name in self._latest
            ]
            rows += [bar, Text("  ").join(figures)]
        if self._phase:
            self._spinner.update(text=Text(self._phase))
            rows.append(self._spinner)
        return Group(*rows)


class _SafeStream:
    """A text stream whose failures do not reach the run: a closed pipe, a lost terminal, a full disk."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.encoding = getattr(stream, "encoding", None) or "utf-8"

    def isatty(self) -> bool:
        try:
            return self._stream.isatty()
        except ValueError:
            return False

    def fileno(self) -> int:
        return self._stream.fileno()

    def write(self, text: str) -> int:
        with self._guarded():
            self._stream.write(text.encode(self.encoding, "backslashreplace").decode(self.encoding))
        return len(text)

    def flush(self) -> None:
        with self._guarded():
            self._stream.flush()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            # The reader is gone for good. Any other print, and Python's flush at exit, would fail in the same way.
            if isinstance(error, OSError) and error.errno in (errno.EPIPE, errno.EIO):
                with contextlib.suppress(OSError, ValueError), Path(os.devnull).open("wb") as nowhere:
                    os.dup2(nowhere.fileno(), self.fileno())
