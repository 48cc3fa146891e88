"""Everything that a run tells: terminal, metrics file, trackers and report. None of it may end the run."""

import contextlib
import time
from collections.abc import Iterator, Sequence

from mm_rl.checkpoint.run_folder import RunFolder
from mm_rl.config.loading import resolved_recipe
from mm_rl.config.schema import Config
from mm_rl.errors import InputError
from mm_rl.metrics import Metrics
from mm_rl.reporting.console import RunDisplay
from mm_rl.reporting.history import LoggedGroup, RunHistory, read_metrics
from mm_rl.reporting.report import write_report
from mm_rl.reporting.trackers import Trackers

_REPORT_SECONDS = 30


class RunLogger:
    def __init__(self, folder: RunFolder, display: RunDisplay, history: RunHistory, trackers: Trackers) -> None:
        self.display, self._folder, self._history, self._trackers = display, folder, history, trackers
        self._next_report = 0.0

    def record(self, metrics: Metrics, groups: Sequence[LoggedGroup] = ()) -> None:
        self.display.iteration(metrics)
        self._trackers.log(metrics)
        try:
            self._history.append(metrics, groups)
        except OSError as error:
            self.display.warn(f"Could not write the metrics ({error}); trying again after the next iteration.")
        if time.monotonic() >= self._next_report:
            self.refresh_report()

    def flush(self) -> None:
        """Raises `OSError`. A checkpoint must not get ahead of the metrics."""
        self._history.flush()

    def refresh_report(self) -> None:
        self._next_report = time.monotonic() + _REPORT_SECONDS
        try:
            write_report(self._folder.path)
        except (OSError, InputError) as error:
            self.display.warn(f"Could not write the report: {error}")


@contextlib.contextmanager
def open_logger(
    config: Config, folder: RunFolder, display: RunDisplay, resume_after: int | None
) -> Iterator[RunLogger]:
    history = RunHistory(folder.path, resume_after)
    display.resume(read_metrics(folder.path))
    with Trackers(config.run, folder.run_id, resolved_recipe(config), resume_after, display.warn) as trackers:
        journal = RunLogger(folder, display, history, trackers)
        yield journal
        journal.refresh_report()
