"""Rows with their first observations, for `mm-rl data` and the check of an environment before a run."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from mm_rl.config.settings.agent import AgentSettings
from mm_rl.data.prompts import PromptEncoder
from mm_rl.data.row import Row, Rows
from mm_rl.envs.environment import VALIDATION_SEEDS
from mm_rl.envs.runner import EnvironmentRunner, start_environments
from mm_rl.errors import InputError, RowError, RunError

_TRIES = 3


class ObservedRows:
    """Each row with what `reset` shows. It is reset twice, and a failure or a difference raises RowError."""

    def __init__(self, rows: Rows, runner: EnvironmentRunner[Any], encoder: PromptEncoder, validation: bool) -> None:
        self._rows, self._runner, self._encoder = rows, runner, encoder
        self._first_seed = VALIDATION_SEEDS if validation else 0

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        """An index beyond the rows gives an earlier row with another seed."""
        row = self._rows[index % len(self)]
        opening = self._runner.open_alone(row, self._first_seed + index, samples=2)
        for failure in opening.failures.values():
            raise RowError(f"{row.origin}: the environment failed: {failure.detail}.")
        return opening.observation.added_to(row, self._encoder.special_tokens)


@contextlib.contextmanager
def environment_on_trial(settings: AgentSettings, warn: Callable[[str], None]) -> Iterator[EnvironmentRunner[Any]]:
    """`start_environments`, for which a hang or a crash while the class loads counts as bad input."""
    with contextlib.ExitStack() as stack:
        try:
            runner = stack.enter_context(start_environments(settings, warn))
        except RunError as error:
            raise InputError(f"{error} Fix what the file does when imported.") from None
        yield runner


def check_environment(settings: AgentSettings, rows: Rows, encoder: PromptEncoder, warn: Callable[[str], None]) -> None:
    """Raises InputError unless the class loads, and one of a few rows gives a usable prompt. `rows` may be empty."""
    with environment_on_trial(settings, warn) as runner:
        observed, faults = ObservedRows(rows, runner, encoder, validation=False), []
        for attempt in range(_TRIES if len(rows) else 0):
            try:
                encoder.encode(observed[attempt * max(len(rows) // _TRIES, 1)])
                return
            except RowError as error:
                faults.append(error)
    if faults:
        raise InputError(f"{settings.environment} gave no usable first observation in {_TRIES} tries. {faults[0]}")
