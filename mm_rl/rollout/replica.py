"""Feeds drawn rows to the engine and turns its output into groups."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from mm_rl.config.schema import Config
from mm_rl.data.dataset import Dataset
from mm_rl.data.group import Group, GroupShape, Prompt, Response
from mm_rl.data.prompts import PromptEncoder
from mm_rl.data.row import Row
from mm_rl.data.skips import Skip
from mm_rl.errors import RowError
from mm_rl.reporting.metrics import Metrics, timed
from mm_rl.rewards.grade import Attempt
from mm_rl.rollout.engine import Engine
from mm_rl.rollout.messages import Draw, Sampled

_Loaded = tuple[Row, Prompt] | Skip


class Replica:
    """What the engine gets, and at which step, depends on the calls alone and never on the clock.

    So the ranks of one replica stay in step without talking, and a run can be repeated exactly.
    """

    def __init__(
        self, engine: Engine, dataset: Dataset, encoder: PromptEncoder, config: Config, publish: Callable[[Group], Any]
    ) -> None:
        self._engine, self._dataset, self._encoder, self._publish = engine, dataset, encoder, publish
        # Enough to keep the engine full. Later rows are decoded while it works.
        self._max_submitted = 2 * config.engine.max_sequences
        self._loader = ThreadPoolExecutor(max(config.data.loader_threads, 1), "loader")
        self.timings = Metrics()
        self._ahead: dict[int, Future[_Loaded]] = {}
        self._waiting: deque[tuple[Draw, Future[_Loaded]]] = deque()
        self._running: dict[int, tuple[Draw, Row, Prompt]] = {}

    def load_ahead(self, rows: Iterable[int]) -> None:
        """Start on training rows that are about to be drawn."""
        self._ahead = {row: self._ahead.get(row) or self._loader.submit(self._load, row, False) for row in rows}

    def advance(self, admit: Sequence[Draw], abort_from: int | None, steps: int) -> list[Sampled | tuple[Draw, Skip]]:
        """Drop the draws numbered `abort_from` or higher, queue new ones, and run up to `steps` engine steps."""
        if abort_from is not None:
            self._abort(abort_from)
        for draw in admit:
            ready = None if draw.held_out else self._ahead.pop(draw.row, None)
            self._waiting.append((draw, ready or self._loader.submit(self._load, draw.row, draw.held_out)))
        finished: list[Sampled | tuple[Draw, Skip]] = []
        for _ in range(steps):
            finished += self._submit_waiting()
            if not self._running:
                break
            with timed(self.timings, "generate"):
                done = self._engine.step()
            finished += [self._finish(number, responses) for number, responses in done]
        return finished

    def _abort(self, first: int) -> None:
        while self._waiting and self._waiting[-1][0].number >= first:
            self._waiting.pop()[1].cancel()
        if aborted := [number for number in self._running if number >= first]:
            self._engine.abort(aborted)
            self._running = {number: entry for number, entry in self._running.items() if number < first}

    def _submit_waiting(self) -> list[tuple[Draw, Skip]]:
        skipped = []
        submitted = sum(draw.samples for draw, _, _ in self._running.values())
        while self._waiting and submitted < self._max_submitted:
            draw, future = self._waiting.popleft()
            if isinstance(loaded := future.result(), Skip):
                skipped.append((draw, loaded))
                continue
            self._engine.submit(draw.number, loaded[1], draw.samples, draw.seed)
            self._running[draw.number] = (draw, *loaded)
            submitted += draw.samples
        return skipped

    def _load(self, index: int, held_out: bool) -> _Loaded:
        try:
            row = (self._dataset.held_out if held_out else self._dataset.training)[index]
            return row, self._encoder.encode(row)
        except RowError as error:
            return Skip.of(error)

    def _finish(self, number: int, responses: tuple[Response, ...]) -> Sampled:
        draw, row, prompt = self._running.pop(number)
        assert self._engine.weight_version is not None, "the engine ran before it had weights"
        group = Group(number, prompt, responses, self._engine.weight_version, self._engine.image_features(prompt))
        attempts = [
            Attempt(
                response=self._encoder.decode(response.token_ids, special_tokens=False),
                raw_response=self._encoder.decode(response.token_ids, special_tokens=True),
                answer=row.answer,
                data_source=row.data_source,
                extra_info=row.extra_info,
                image_sizes=prompt.original_sizes,
                resized_image_sizes=prompt.image_sizes,
            )
            for response in responses
        ]
        reference = None if draw.held_out else self._publish(group)
        return Sampled(draw, GroupShape.of(group), attempts, [response.truncated for response in responses], reference)
