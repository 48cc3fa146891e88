"""The rows that a run skips, and the point at which they are too many."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from mm_rl.config.settings.data import DataSettings
from mm_rl.data.left_out import RowWarnings
from mm_rl.data.prompts import PromptEncoder, PromptTooLong
from mm_rl.data.record import Warn
from mm_rl.data.row import Rows
from mm_rl.errors import InputError, RowError

_PROBED_ROWS = 256
_WARNINGS_PER_KIND = 20


class TooManySkips(InputError):
    pass


@dataclass(frozen=True)
class Skip:
    kind: Literal["bad", "dropped"]
    message: str

    @classmethod
    def of(cls, error: RowError) -> "Skip":
        return cls("dropped" if isinstance(error, PromptTooLong) else "bad", str(error))


class SkipTracker:
    """Counts the skipped rows against their limits. A row counts once, however often it is sampled."""

    def __init__(self, total: int, settings: DataSettings, warn: Warn) -> None:
        self.rows: dict[str, set[int]] = {"bad": set(), "dropped": set()}
        self._total, self._settings, self._warn = total, settings, warn
        self._inherited: dict[str, list[int]] = {}

    def inherit(self, rows: dict[str, list[int]], load: Callable[[int], object]) -> None:
        """Takes a checkpoint's skipped rows. They may have been fixed, so they are read again before they count."""
        self.rows |= {kind: set(indices) for kind, indices in rows.items()}
        self._inherited, self._load = dict(rows), load

    def record(self, index: int, skip: Skip) -> None:
        rows = self.rows[skip.kind]
        if index not in rows and len(rows) < _WARNINGS_PER_KIND:
            self._warn(f"Skipping a row: {skip.message}")
        rows.add(index)
        if len(rows) > self._allowed_fraction(skip) * self._total:
            for earlier in self._inherited.pop(skip.kind, ()):
                with contextlib.suppress(RowError):
                    self._load(earlier)
                    rows.discard(earlier)
        if len(rows) > self._allowed_fraction(skip) * self._total:
            raise self._too_many(skip, self._total)

    def probe(self, rows: Rows, encoder: PromptEncoder, warnings: RowWarnings) -> set[str]:
        """Try rows from all over the data, to fail before any worker starts. Returns their data sources."""
        count, sources = min(len(rows), _PROBED_ROWS), set()
        for index in (number * len(rows) // count for number in range(count)):
            try:
                row = rows[index]
                sources.add(row.data_source)
                # Decoding so many videos would take minutes.
                (encoder.check if row.videos else encoder.encode)(row, functools.partial(warnings.add, row.origin))
                warnings.add(row.origin, *row.warnings)
            except RowError as error:
                skip = Skip.of(error)
                self.record(index, skip)
                # A sample must be well over the limit to show that the whole data is.
                if len(self.rows[skip.kind]) > min(2 * self._allowed_fraction(skip) * count + 8, count - 1):
                    raise self._too_many(skip, count) from None
        return sources

    def _allowed_fraction(self, skip: Skip) -> float:
        if skip.kind == "bad":
            return self._settings.max_bad_share
        return 0.0 if self._settings.truncation == "error" else self._settings.max_dropped_share

    def _too_many(self, skip: Skip, among: int) -> TooManySkips:
        if skip.kind == "dropped" and self._settings.truncation == "error":
            return TooManySkips(
                f"{skip.message}\nOr set {self._settings.key_of('truncation')} to drop or cut such rows."
            )
        state, field = ("unusable", "max_bad_share") if skip.kind == "bad" else ("too long", "max_dropped_share")
        return TooManySkips(
            f"{skip.message}\nAt least {len(self.rows[skip.kind])} of {among} rows are {state}, more than "
            f"{self._settings.key_of(field)} ({self._allowed_fraction(skip):g}) lets a run skip."
        )
