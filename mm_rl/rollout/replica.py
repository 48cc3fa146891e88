"""Feeds the requested rows to the engine and turns its output into groups."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from mm_rl.config.roles import RolloutConfig
from mm_rl.config.settings.rollout import SamplingSettings
from mm_rl.data.chat import opens_thinking
from mm_rl.data.dataset import Dataset
from mm_rl.data.group import Group, GroupShape, Prompt, Response
from mm_rl.data.prompts import PromptEncoder
from mm_rl.data.row import Row
from mm_rl.data.sampler import derive_seed
from mm_rl.data.skips import Skip
from mm_rl.envs.environment import Observation
from mm_rl.errors import RowError
from mm_rl.metrics import Metrics, timed
from mm_rl.rewards.verifier import RewardInput
from mm_rl.rollout.episode import Episode, RolloutClock
from mm_rl.rollout.messages import Action, GroupRequest, Sampled, StepInput, StepOutput

_Loaded = tuple[Row, Prompt] | Skip
# With these, vLLM looks for stop strings in the text that an episode sees, special tokens included.
_AS_WRITTEN = {"skip_special_tokens": False, "spaces_between_special_tokens": False, "include_stop_str_in_output": True}
_PROBE_SAMPLES, _PROBE_TOKENS = 4, 16


class Generator(Protocol):
    """What a replica needs of vLLM, which runs in this process or on external servers."""

    weight_version: int | None

    def submit(
        self,
        request: int,
        prompt: Prompt,
        samples: int,
        seed: int | None,
        max_tokens: int | None = None,
        sampling: SamplingSettings | None = None,
    ) -> None: ...

    def abort(self, requests: Iterable[int]) -> None: ...

    def step(self) -> list[tuple[int, tuple[Response, ...]]]: ...

    def image_features(self, prompt: Prompt) -> Tensor | None: ...


def sampling_arguments(
    settings: SamplingSettings, samples: int, seed: int | None, max_tokens: int | None, stop_ids: Sequence[int]
) -> dict[str, Any]:
    """The arguments of vLLM's `SamplingParams` that every `Generator` passes. Without a seed they are greedy."""
    return {
        "n": samples,
        "seed": seed,
        "temperature": 0.0 if seed is None else settings.temperature,
        "top_p": settings.top_p,
        "top_k": max(settings.top_k, 0),
        "min_p": settings.min_p,
        "max_tokens": max_tokens or settings.max_tokens,
        "ignore_eos": settings.ignore_eos,
        "stop_token_ids": [] if settings.ignore_eos else stop_ids,
    } | ({"stop": list(settings.stop), **_AS_WRITTEN} if settings.stop else {})


@dataclass
class _Running:
    row: Row
    prompt: Prompt
    weight_version: int
    observation: Observation
    episodes: list[Episode] = field(default_factory=list)


class Replica:
    """One engine's queue. What the engine gets at each step depends on the driver's calls alone, never on the clock.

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
        """`publish` stores a group and returns a reference to it."""
        self._engine, self._dataset, self._encoder, self._publish = engine, dataset, encoder, publish
        self._config = config
        # Enough to keep the engine full. Later rows are decoded while it works.
        self._max_submitted = 2 * config.engine.max_sequences * max(len(config.servers.addresses), 1)
        self._loader = ThreadPoolExecutor(max(config.data.loader_threads, 1), "loader")
        self.timings, self.clock = Metrics(), RolloutClock()
        self._ahead: dict[int, Future[_Loaded]] = {}
        self._waiting: dict[GroupRequest, Future[_Loaded]] = {}
        self._observations: dict[GroupRequest, Observation] = {}
        """The first observations of the groups that wait."""
        self._running: dict[GroupRequest, _Running] = {}
        self._requests: dict[int, tuple[GroupRequest, int | None]] = {}
        """By the engine's request number: the group, and in an episode its sample."""
        self._request_numbers = itertools.count()
        self._needs = frozenset[str]()
        self._last_prompt: Prompt | None = None
        self._finished_early: list[tuple[int, tuple[Response, ...]]] = []
        """The requests that finished during a probe."""

    def load_ahead(self, rows: Iterable[int]) -> None:
        """Starts loading the training rows that are about to be requested."""
        if self._config.agent.environment:  # A prompt then needs its first observation.
            return
        self._ahead = {
            row: self._ahead.get(row) or self._loader.submit(self._load, GroupRequest(0, row, 0, None)) for row in rows
        }

    def advance(self, work: StepInput, steps: int) -> StepOutput:
        output, self._needs = StepOutput(), work.needs
        self.clock.resume()
        self._abort(work.abort)
        for request in work.submit:
            ready = None if request.validation else self._ahead.pop(request.row, None)
            self._observations[request] = observation = work.observations.get(request, Observation())
            self._waiting[request] = ready or self._loader.submit(self._load, request, observation)
        for (request, sample), step in work.replies.items():
            if request in self._running:
                self._running[request].episodes[sample].take_step(step)
                self._continue_episode(request, sample, output)
        for _ in range(steps):
            self._submit_waiting(output)
            if not self._requests:
                break
            with timed(self.timings, "generate"):
                early, self._finished_early = [one for one in self._finished_early if one[0] in self._requests], []
                done = early or self._engine.step()
            for number, responses in done:
                self._take(*self._requests.pop(number), responses, output)
        return replace(output, idle=not (self._requests or self._waiting))

    def probe(self, first_number: int, move_to_front: Callable[[int], None] | None) -> list[Sampled]:
        """Short responses to the last prompt, at once: a group from the engine, or one for each external server.

        There are none before the first prompt, or if they would have to wait behind unfinished responses.
        """
        prompt, version = self._last_prompt, self._engine.weight_version
        if prompt is None or version is None or (self._requests and not move_to_front):
            return []
        numbers = [next(self._request_numbers) for _ in self._config.servers.addresses or [None]]
        tokens = min(_PROBE_TOKENS, self._config.sampling.max_tokens)
        for number in numbers:
            self._engine.submit(number, prompt, _PROBE_SAMPLES, derive_seed(version, "probe", number), tokens)
        if move_to_front:
            move_to_front(_PROBE_SAMPLES)
        done: dict[int, tuple[Response, ...]] = {}
        while not done.keys() >= set(numbers):
            done.update(self._engine.step())
        groups = [Group(own, prompt, done.pop(number), version) for own, number in enumerate(numbers, first_number)]
        self._finished_early += done.items()
        return [
            Sampled(
                GroupRequest(group.number, 0, _PROBE_SAMPLES, None), GroupShape.of(group), [], [], self._publish(group)
            )
            for group in groups
        ]

    def abort_all(self) -> None:
        self._abort([*self._waiting, *self._running])

    def _abort(self, requests: Sequence[GroupRequest]) -> None:
        for request in requests:
            if loading := self._waiting.pop(request, None):
                loading.cancel()
            self._observations.pop(request, None)
            self._running.pop(request, None)
        if requests and (aborted := [n for n, (owner, _) in self._requests.items() if owner not in self._running]):
            self._engine.abort(aborted)
            self._requests = {n: owner for n, owner in self._requests.items() if owner[0] in self._running}

    def _submit_waiting(self, output: StepOutput) -> None:
        # Episodes that wait for their environment do not count, so others take their place.
        submitted = sum(request.samples if sample is None else 1 for request, sample in self._requests.values())
        while self._waiting and submitted < self._max_submitted:
            request = next(iter(self._waiting))
            observation = self._observations.pop(request)
            if isinstance(loaded := self._waiting.pop(request).result(), Skip):
                output.finished.append((request, loaded))
                continue
            assert self._engine.weight_version is not None, "the engine ran before it had weights"
            running = self._running[request] = _Running(*loaded, self._engine.weight_version, observation)
            submitted += request.samples
            self._last_prompt = running.prompt
            if self._config.agent.has_episodes:
                running.episodes = [
                    Episode(running.prompt, self._encoder, self._config, self.clock) for _ in range(request.samples)
                ]
                for sample in range(request.samples):
                    self._continue_episode(request, sample, output)
            else:
                self._engine.submit(
                    self._new_request(request, None),
                    running.prompt,
                    request.samples,
                    request.seed,
                    None,
                    request.sampling,
                )

    def _new_request(self, request: GroupRequest, sample: int | None) -> int:
        self._requests[number := next(self._request_numbers)] = request, sample
        return number

    def _take(
        self, request: GroupRequest, sample: int | None, responses: tuple[Response, ...], output: StepOutput
    ) -> None:
        if sample is None:
            output.finished.append((request, self._finish(request, responses)))
        elif (text := (episode := self._running[request].episodes[sample]).take_turn(responses[0])) is not None:
            output.actions.append(Action(request, sample, text, episode.age))
        else:
            self._continue_episode(request, sample, output)

    def _continue_episode(self, request: GroupRequest, sample: int, output: StepOutput) -> None:
        episodes = self._running[request].episodes
        if (episode := episodes[sample]).outcome is None:
            seed = None if request.seed is None else derive_seed(request.seed, sample, episode.turn_count)
            self._engine.submit(
                self._new_request(request, sample), episode.context, 1, seed, episode.turn_tokens, request.sampling
            )
        elif all(episode.outcome for episode in episodes):
            output.finished.append((request, self._finish(request, tuple(episode.response for episode in episodes))))

    def _load(self, request: GroupRequest, observation: Observation | None = None) -> _Loaded:
        try:
            row = request.given_row or self._dataset.rows(request.validation)[request.row]
            if observation and observation.parts:
                row = observation.added_to(row, self._encoder.special_tokens)
            return row, self._encoder.encode(row)
        except RowError as error:
            return Skip.of(error)

    def _starts_in_thinking(self, prompt: Prompt, response: Response, last_turn_length: int) -> bool:
        """Whether the chat template opened `<think>` before the last turn."""
        before = np.r_[prompt.token_ids[-16:], response.token_ids[:-last_turn_length][-16:]]
        return opens_thinking(self._encoder.decode(before, special_tokens=True))

    def _finish(self, request: GroupRequest, responses: tuple[Response, ...]) -> Sampled:
        running = self._running.pop(request)
        row, prompt, episodes = running.row, running.prompt, running.episodes
        group = Group(request.number, prompt, responses, running.weight_version, self._engine.image_features(prompt))
        # Only an episode's last turn is scored: a tool's text is not the model's answer.
        scored = [(e.last_turn, e.turn_count, e.result) for e in episodes] or [
            (r.token_ids, 1, None) for r in responses
        ]
        reward_inputs = [
            RewardInput(
                response=self._encoder.decode(token_ids, special_tokens=False),
                raw_response=(raw := self._encoder.decode(token_ids, special_tokens=True)),
                answer=row.answer,
                data_source=row.data_source,
                extra_info=row.extra_info,
                image_sizes=prompt.original_sizes,
                resized_image_sizes=prompt.image_sizes,
                prompt=row.question,
                num_turns=turns,
                environment=result,
                response_length=len(response.token_ids),
                is_chat=row.is_chat,
                starts_in_thinking=(opened := self._starts_in_thinking(prompt, response, len(token_ids))),
                cut_off_in_thinking=response.truncated and opened and "</think>" not in raw,
                token_ids=list(map(int, token_ids)) if "token_ids" in self._needs else [],
                images=row.images,
                messages=row.messages,
                columns=row.columns,
            ).keeping(self._needs)
            for (token_ids, turns, result), response in zip(scored, responses, strict=True)
        ]
        return Sampled(
            request=request,
            shape=GroupShape.of(group),
            reward_inputs=reward_inputs,
            truncated=[response.truncated for response in responses],
            group=None if request.validation else self._publish(group),
            weight_version=running.weight_version,
            transcripts=[episode.transcript for episode in episodes],
            observation=running.observation,
            warnings=self._encoder.row_warnings(row),
            videos=prompt.videos,
        )
