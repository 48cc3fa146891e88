"""`vllm serve` processes, driven by submit, abort and step like the engine in this process."""

import asyncio
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Any

import torch

from mm_rl.config.roles import RolloutConfig
from mm_rl.config.settings.rollout import SamplingSettings
from mm_rl.data.group import Prompt, Response
from mm_rl.data.prompts import PromptEncoder
from mm_rl.models.assets import Assets
from mm_rl.rollout.replica import sampling_arguments
from mm_rl.rollout.served import wire
from mm_rl.rollout.served.checks import context_length
from mm_rl.rollout.served.router import Router
from mm_rl.runtime.functions import BackgroundLoop
from mm_rl.sync.folder import hold

_STEP_SECONDS = 0.01


class ServedEngine:
    """Generates on external servers. One thread calls it, and the requests run in their own event loop."""

    def __init__(self, config: RolloutConfig, assets: Assets, encoder: PromptEncoder) -> None:
        self._config, self._model, self._images = config, assets.architecture, encoder.image_format
        self._stop_ids = assets.stop_token_ids(encoder.tokenizer.eos_token_id)
        self.weight_version: int | None = None
        self._running: dict[int, Future[tuple[Response, ...]]] = {}
        self._some_finished = threading.Event()
        self._held: IO[bytes] | None = None
        self._loop, self._closed = BackgroundLoop("servers"), False

        async def connect() -> Router:
            return Router(config, assets)

        self._router = self._loop.start(connect()).result()

    def submit(
        self,
        request: int,
        prompt: Prompt,
        samples: int,
        seed: int | None,
        max_tokens: int | None = None,
        sampling: SamplingSettings | None = None,
    ) -> None:
        """Adds a request. Without a seed the response is greedy."""
        assert self.weight_version is not None, "the servers have no weights yet"
        room = context_length(self._config) - len(prompt.token_ids)
        limit = min(max_tokens or self._config.sampling.max_tokens, room)
        responses = self._generate(prompt, samples, seed, limit, sampling or self._config.sampling)
        self._running[request] = future = self._loop.start(responses)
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
        """The servers do not return their image features."""

    def load_folder(self, folder: Path, version: int) -> None:
        """Loads a folder that `write_version` wrote. Running requests go on under the new weights."""
        previous, self._held, self.weight_version = self._held, hold(folder), None
        try:
            self._loop.start(self._router.load(folder.absolute())).result()
        finally:
            if previous:
                previous.close()
        self.weight_version = version

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._running.clear()
        self._loop.start(self._router.close()).result()
        self._loop.close()
        if self._held:
            self._held.close()

    async def _generate(
        self, prompt: Prompt, samples: int, seed: int | None, max_tokens: int, settings: SamplingSettings
    ) -> tuple[Response, ...]:
        router, dtype, features = self._router, getattr(torch, self._config.dtype), None
        salt = router.weights.stamp
        if prompt.images:
            fields = router.facts.image_fields
            features = await asyncio.to_thread(wire.pack_images, prompt, self._images, fields, dtype, salt)

        async def ask(count: int, seed: int | None) -> tuple[Response, ...]:
            return await router.ask(
                wire.route_of(prompt),
                wire.request_body(prompt, self._sampling(settings, count, seed, max_tokens), features, salt),
                count,
                lambda answer: wire.read_responses(answer, count, max_tokens, self._model.vocabulary),
            )

        if not router.proxied:
            return await ask(samples, seed)
        # A prefill server transfers the cache of one response. vLLM too gives sample i the seed + i.
        parts = [asyncio.create_task(ask(1, None if seed is None else seed + index)) for index in range(samples)]
        try:
            return tuple(response for (response,) in await asyncio.gather(*parts))
        finally:
            for part in parts:
                part.cancel()

    def _sampling(self, settings: SamplingSettings, samples: int, seed: int | None, max_tokens: int) -> dict[str, Any]:
        """Every sampling parameter, because a server takes missing values from its model's generation_config.json."""
        return sampling_arguments(settings, samples, seed, max_tokens, self._stop_ids) | {
            "repetition_penalty": 1.0,
            # /v1/completions raises this to -100, which leaves such a token less than fp32 can tell from nothing.
            "logit_bias": dict.fromkeys(self._model.banned_ids, -1e30),
            "logprobs": 0,
        }
