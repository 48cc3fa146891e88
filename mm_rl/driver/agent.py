"""Running single episodes on given messages, with the engine alone."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

from mm_rl.config.schema import Config
from mm_rl.config.settings.reward import RewardSettings
from mm_rl.data.messages import place_markers
from mm_rl.data.record import CellError
from mm_rl.data.row import Row
from mm_rl.data.skips import Skip
from mm_rl.driver.evaluation import engine_alone
from mm_rl.driver.preflight import check_inputs
from mm_rl.errors import InputError
from mm_rl.rollout.messages import GroupRequest


class Agent:
    """`config` is one for scoring. One call at a time."""

    def __init__(self, config: Config, warn: Callable[[str], None]) -> None:
        # It reads no data and grades nothing.
        config = config.changed({("data", "files"): (), ("data", "validation_sets"): {}})
        self._context = check_inputs(config.model_copy(update={"reward": RewardSettings()}), warn, trains=False)
        self._stack, self._numbers, self._warn = contextlib.ExitStack(), itertools.count(), warn

    def __enter__(self) -> Self:
        self._scheduler = self._stack.enter_context(engine_alone(self._context, self._warn))
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    def invoke(
        self, messages: list[dict[str, str]], images: Sequence[bytes] = (), seed: int | None = None
    ) -> dict[str, Any]:
        """Greedy without a seed. Raises `InputError` where the model cannot take the messages."""
        turns, system = [dict(message) for message in messages], self._context.config.data.system_prompt
        if not any(turn["role"] == "user" for turn in turns):
            raise InputError("The request has no user message. Add one.")
        if system and all(turn["role"] != "system" for turn in turns):
            turns.insert(0, {"role": "system", "content": system})
        try:
            place_markers(turns, len(images))
        except CellError as error:
            raise InputError(f"The request: {error}") from None
        row = Row("The request", turns, answer="0", images=tuple(images))
        outcomes = self._scheduler.advance(
            [GroupRequest(next(self._numbers), 0, 1, seed, validation=True, given_row=row)]
        )
        while not outcomes:
            outcomes = self._scheduler.advance()
        ((_, outcome),) = outcomes
        if isinstance(outcome, Skip):
            raise InputError(outcome.message)
        sampled = outcome.sampled
        (attempt,), (tokens,) = sampled.attempts, sampled.shape.response_lengths
        if sampled.transcripts:
            ending = sampled.transcripts[0].outcome
        else:
            ending = "context_limit" if sampled.truncated[0] else "answered"
        return {"response": attempt.response, "turns": attempt.num_turns, "outcome": ending, "tokens": tokens}
