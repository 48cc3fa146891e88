"""When a run must stop, so that its checkpoint is whole before `exit_duration_in_mins` have passed."""

import math
import time
from collections.abc import Callable

# Responses grow, so an iteration may take longer than any before it.
_ITERATION_MARGIN = 1.25
# Until a save has been timed, it is assumed to take this share of the budget, or these seconds if they are fewer.
_ASSUMED_SAVE_SHARE, _ASSUMED_SAVE_SECONDS = 0.05, 300


class TimeBudget:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.minutes: float | None = None
        self.iterations = 0
        """Those that have ended since the budget began."""
        self._clock, self._began, self._spent = clock, clock(), False
        self._longest_iteration = self._longest_save = 0.0

    def note_iteration(self, seconds: float, save_seconds: float) -> None:
        """`save_seconds` is the duration of a save that has ended since the last call, or 0."""
        self.iterations += 1
        self._longest_iteration = max(self._longest_iteration, seconds)
        self._longest_save = max(self._longest_save, save_seconds)
        self._spent |= self._seconds_left() < _ITERATION_MARGIN * self._longest_iteration

    def spent(self) -> bool:
        """Whether the next iteration would not fit, or the present one has reached the time kept for saving."""
        self._spent |= self._seconds_left() < 0
        return self._spent

    def _seconds_left(self) -> float:
        if self.minutes is None:
            return math.inf
        budget = 60 * self.minutes
        save = self._longest_save or min(_ASSUMED_SAVE_SHARE * budget, _ASSUMED_SAVE_SECONDS)
        # The last save may have to wait for a running one.
        return self._began + budget - 2 * save - self._clock()
