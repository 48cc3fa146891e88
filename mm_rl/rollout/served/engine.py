"""`vllm serve` processes, driven by submit, abort and step like the engine in this process."""

import asyncio
import threading
from collections.abc import Coroutine, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Any, TypeVar

import torch

from mm_rl.config.roles import RolloutConfig
from mm_rl.data.group import Prompt, Response
from mm_rl.data.prompts import PromptEncoder
from mm_rl.models.assets import Assets
from mm_rl.rollout.served import wire
from mm_rl.rollout.served.fleet import Fleet
from mm_rl.rollout.served.requirements import context_length
from mm_rl.sync.folder import hold

_STEP_SECONDS = 0.01
_Result = TypeVar("_Result")


class ServedEngine:
    """For one thread. The requests run in an event loop of their own."""

    def __init__(self, config: RolloutConfig, assets: Assets, encoder: PromptEncoder) -> None:
        self._config, self._model, self._images = config, assets.architecture, encoder.image_format
        self._stop_ids = assets.stop_token_ids(encoder.tokenizer.eos_token_id)
        self.weight_version: int | None = None
        self._running: dict[int, Future[tuple[Response, ...]]] = {}
        self._some_finished = threading.Event()
        self._held: IO[bytes] | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="servers", daemon=True)
        self._thread.start()

        async def connect() -> Fleet:
            return Fleet(config, assets)

        self._fleet = self._start(connect()).result()

    def submit(
        self, request: int, prompt: Prompt, samples: int, seed: int | None, max_tokens: int | None = None
    ) -> None:
        """Without a seed the response is greedy."""
        assert self.weight_version is not None, "the servers have no weights yet"
        room = context_length(self._config) - len(prompt.token_ids)
        limit = min(max_tokens or self._config.sampling.max_tokens, room)
        self._running[request] = future = self._start(self._generate(prompt, samples, seed, limit))
        future.add_done_callback(lambda _: self._some_finished.set())

    def abort(self, requests: Iterable[int]) -> None:
        for request in requests:
            if future := self._running.pop(request, None):
                future.cancel()

    def step(self) -> list[tuple[int, tuple[Response, ...]]]:
        """The requests that have finished, after a short wait if none has."""
        self._some_finished.wait(_STEP_SECONDS)
        self._some_finished.clear()
        finished = [request for request, future in self._running.items() if future.done()]
        return [(request, self._running.pop(request).result()) for request in finished]

    def image_features(self, prompt: Prompt) -> None:
        """They stay in the servers."""

    def load_folder(self, folder: Path, version: int) -> None:
        """From `write_version`. Running requests go on under the new weights."""
        previous, self._held, self.weight_version = self._held, hold(folder), None
        try:
            self._start(self._fleet.load(folder.absolute())).result()
        finally:
            if previous:
                previous.close()
        self.weight_version = version

    def close(self) -> None:
        if self._loop.is_closed():
            return
        self._running.clear()
        self._start(self._fleet.close()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        if self._held:
            self._held.close()

    def _start(self, work: Coroutine[Any, Any, _Result]) -> Future[_Result]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _generate(self, prompt: Prompt, samples: int, seed: int | None, max_tokens: int) -> tuple[Response, ...]:
        fleet, dtype, features = self._fleet, getattr(torch, self._config.dtype), None
        salt = fleet.weights.stamp
        if prompt.images:
            fields = fleet.facts.image_fields
            features = await asyncio.to_thread(wire.pack_images, prompt, self._images, fields, dtype, salt)

        async def ask(count: int, seed: int | None) -> tuple[Response, ...]:
            return await fleet.ask(
                wire.route_of(prompt),
                wire.request_body(prompt, self._sampling(count, seed, max_tokens), features, salt),
                count,
                lambda answer: wire.read_responses(answer, count, max_tokens, self._model.vocabulary),
            )

        if not fleet.proxied:
            return await ask(samples, seed)
        # A prefill server hands over the cache of one response. vLLM too gives sample i the seed + i.
        parts = [asyncio.create_task(ask(1, None if seed is None else seed + index)) for index in range(samples)]
        try:
            return tuple(response for (response,) in await asyncio.gather(*parts))
        finally:
            for part in parts:
                part.cancel()

    def _sampling(self, samples: int, seed: int | None, max_tokens: int) -> dict[str, Any]:
        """In full, because a server fills gaps from its model's generation_config.json."""
        sampling = self._config.sampling
        return {
            "n": samples,
            "seed": seed,
            "temperature": 0.0 if seed is None else sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": max(sampling.top_k, 0),
            "min_p": sampling.min_p,
            "repetition_penalty": 1.0,
            "max_tokens": max_tokens,
            "ignore_eos": sampling.ignore_eos,
            "stop_token_ids": [] if sampling.ignore_eos else self._stop_ids,
            # /v1/completions raises this to -100, which leaves such a token less than fp32 can tell from nothing.
            "logit_bias": dict.fromkeys(self._model.banned_ids, -1e30),
            "logprobs": 0,
        }
