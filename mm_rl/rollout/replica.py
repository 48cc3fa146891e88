"""Feeds drawn rows to the engine and turns its output into groups."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from mm_rl.config.roles import RolloutConfig
from mm_rl.data.dataset import Dataset
from mm_rl.data.group import Group, GroupShape, Prompt, Response
from mm_rl.data.prompts import PromptEncoder
from mm_rl.data.row import Row
from mm_rl.data.sampler import derive_seed
from mm_rl.data.skips import Skip
from mm_rl.errors import RowError
from mm_rl.metrics import Metrics, timed
from mm_rl.rewards.verifier import RewardInput
from mm_rl.rollout.episode import Episode
from mm_rl.rollout.messages import GroupRequest, Sampled, StepInput, StepOutput, ToolRequest

_Loaded = tuple[Row, Prompt] | Skip


class Generator(Protocol):
    """vLLM, in this process or behind addresses."""

    weight_version: int | None

    def submit(
        self, request: int, prompt: Prompt, samples: int, seed: int | None, max_tokens: int | None = None
    ) -> None: ...

    def abort(self, requests: Iterable[int]) -> None: ...

    def step(self) -> list[tuple[int, tuple[Response, ...]]]: ...

    def image_features(self, prompt: Prompt) -> Tensor | None: ...


@dataclass
class _Running:
    row: Row
    prompt: Prompt
    weight_version: int
    episodes: list[Episode] = field(default_factory=list)


class Replica:
    """What the engine gets, and at which step, depends on the calls alone and never on the clock.

    So the ranks of one replica stay in step without talking, and a run can be repeated exactly.
    """

    def __init__(
        self,
        engine: Generator,
        dataset: Dataset,
        encoder: PromptEncoder,
        config: RolloutConfig,
        publish: Callable[[Group], Any],
    ) -> None:
        self._engine, self._dataset, self._encoder, self._publish = engine, dataset, encoder, publish
        self._config = config
        # Enough to keep the engine full. Later rows are decoded while it works.
        self._max_submitted = 2 * config.engine.max_sequences * max(len(config.servers.addresses), 1)
        self._loader = ThreadPoolExecutor(max(config.data.loader_threads, 1), "loader")
        self.timings = Metrics()
        self._ahead: dict[int, Future[_Loaded]] = {}
        self._waiting: dict[GroupRequest, Future[_Loaded]] = {}
        self._running: dict[GroupRequest, _Running] = {}
        self._requests: dict[int, tuple[GroupRequest, int | None]] = {}
        """Each request's draw, and in an episode its sample."""
        self._request_numbers = itertools.count()
        self._needs = frozenset[str]()

    def load_ahead(self, rows: Iterable[int]) -> None:
        """Start on training rows that are about to be drawn."""
        self._ahead = {
            row: self._ahead.get(row) or self._loader.submit(self._load, GroupRequest(0, row, 0, None)) for row in rows
        }

    def advance(self, orders: StepInput, steps: int) -> StepOutput:
        tick, self._needs = StepOutput(), orders.needs
        self._abort(orders.abort)
        for draw in orders.submit:
            ready = None if draw.validation else self._ahead.pop(draw.row, None)
            self._waiting[draw] = ready or self._loader.submit(self._load, draw)
        for reply in orders.replies:
            if reply.draw in self._running:
                self._running[reply.draw].episodes[reply.sample].take_results(reply.results)
                self._go_on(reply.draw, reply.sample, tick)
        for _ in range(steps):
            self._submit_waiting(tick)
            if not self._requests:
                break
            with timed(self.timings, "generate"):
                done = self._engine.step()
            for request, responses in done:
                self._take(*self._requests.pop(request), responses, tick)
        return replace(tick, idle=not (self._requests or self._waiting))

    def abort_all(self) -> None:
        self._abort([*self._waiting, *self._running])

    def _abort(self, draws: Sequence[GroupRequest]) -> None:
        for draw in draws:
            if loading := self._waiting.pop(draw, None):
                loading.cancel()
            self._running.pop(draw, None)
        if draws and (aborted := [n for n, (draw, _) in self._requests.items() if draw not in self._running]):
            self._engine.abort(aborted)
            self._requests = {n: owner for n, owner in self._requests.items() if owner[0] in self._running}

    def _submit_waiting(self, tick: StepOutput) -> None:
        # Episodes that wait for a tool do not count, so others take their place.
        submitted = sum(draw.samples if sample is None else 1 for draw, sample in self._requests.values())
        while self._waiting and submitted < self._max_submitted:
            draw = next(iter(self._waiting))
            if isinstance(loaded := self._waiting.pop(draw).result(), Skip):
                tick.finished.append((draw, loaded))
                continue
            assert self._engine.weight_version is not None, "the engine ran before it had weights"
            running = self._running[draw] = _Running(*loaded, self._engine.weight_version)
            submitted += draw.samples
            if self._config.agent.tools:
                running.episodes = [Episode(running.prompt, self._encoder, self._config) for _ in range(draw.samples)]
                for sample in range(draw.samples):
                    self._go_on(draw, sample, tick)
            else:
                self._engine.submit(self._new_request(draw, None), running.prompt, draw.samples, draw.seed)

    def _new_request(self, draw: GroupRequest, sample: int | None) -> int:
        self._requests[request := next(self._request_numbers)] = draw, sample
        return request

    def _take(self, draw: GroupRequest, sample: int | None, responses: tuple[Response, ...], tick: StepOutput) -> None:
        if sample is None:
            tick.finished.append((draw, self._finish(draw, responses)))
        elif calls := (episode := self._running[draw].episodes[sample]).take_turn(responses[0]):
            tick.requests.append(ToolRequest(draw, sample, calls, episode.age))
        else:
            self._go_on(draw, sample, tick)

    def _go_on(self, draw: GroupRequest, sample: int, tick: StepOutput) -> None:
        episodes = self._running[draw].episodes
        if (episode := episodes[sample]).outcome is None:
            seed = None if draw.seed is None else derive_seed(draw.seed, sample, episode.turn_count)
            self._engine.submit(self._new_request(draw, sample), episode.context, 1, seed, episode.turn_tokens)
        elif all(episode.outcome for episode in episodes):
            tick.finished.append((draw, self._finish(draw, tuple(episode.response for episode in episodes))))

    def _load(self, draw: GroupRequest) -> _Loaded:
        try:
            row = draw.given_row or self._dataset.rows(draw.validation)[draw.row]
            return row, self._encoder.encode(row)
        except RowError as error:
            return Skip.of(error)

    def _ends_in_thinking(self, prompt: Prompt, response: Response, last_turn_length: int) -> bool:
        """Whether the chat template opened `<think>` before the last turn, and the turn does not close it."""
        before, turn = np.split(response.after(prompt).token_ids, [-last_turn_length])
        opened = self._encoder.decode(before[-16:], special_tokens=True).rstrip().endswith("<think>")
        return opened and "</think>" not in self._encoder.decode(turn, special_tokens=True)

    def _finish(self, draw: GroupRequest, responses: tuple[Response, ...]) -> Sampled:
        running = self._running.pop(draw)
        row, prompt, episodes = running.row, running.prompt, running.episodes
        group = Group(draw.number, prompt, responses, running.weight_version, self._engine.image_features(prompt))
        # Only an episode's last turn is graded: a tool's words are not the model's answer.
        graded = [(e.last_turn, e.turn_count) for e in episodes] or [(r.token_ids, 1) for r in responses]
        attempts = [
            RewardInput(
                response=self._encoder.decode(token_ids, special_tokens=False),
                raw_response=self._encoder.decode(token_ids, special_tokens=True),
                answer=row.answer,
                data_source=row.data_source,
                extra_info=row.extra_info,
                image_sizes=prompt.original_sizes,
                resized_image_sizes=prompt.image_sizes,
                prompt=row.question,
                num_turns=turns,
                response_length=len(response.token_ids),
                is_chat=row.is_chat,
                cut_off_in_thinking=response.truncated and self._ends_in_thinking(prompt, response, len(token_ids)),
                token_ids=list(map(int, token_ids)) if "token_ids" in self._needs else [],
                images=row.images,
                messages=row.messages,
                columns=row.columns,
            ).keeping(self._needs)
            for (token_ids, turns), response in zip(graded, responses, strict=True)
        ]
        return Sampled(
            draw=draw,
            shape=GroupShape.of(group),
            attempts=attempts,
            truncated=[response.truncated for response in responses],
            group=None if draw.validation else self._publish(group),
            weight_version=running.weight_version,
            transcripts=[episode.transcript for episode in episodes],
        )
