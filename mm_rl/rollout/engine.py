"""vLLM in this process, driven by submit, abort and step, and its checks at start-up."""

import contextlib
import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.inputs import mm_input, tokens_input
from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.llm_engine import LLMEngine

from mm_rl.config.roles import RolloutConfig
from mm_rl.config.settings.rollout import EngineSettings, SamplingSettings
from mm_rl.data.group import Prompt, Response, Visual
from mm_rl.data.prompts import PromptEncoder
from mm_rl.errors import DefaultFailed, InputError, SelfCheckError
from mm_rl.metrics import note_progress
from mm_rl.models.architecture import Architecture
from mm_rl.models.assets import Assets
from mm_rl.platform.base import Platform
from mm_rl.platform.patches.vllm_delta_net import whole_block_of_images
from mm_rl.platform.patches.vllm_images import KeptFeatures, zero_deepstack_inputs
from mm_rl.platform.patches.vllm_sampler import RecordingSampler
from mm_rl.rollout.engine_arguments import engine_arguments
from mm_rl.rollout.replica import sampling_arguments
from mm_rl.rollout.visual_inputs import cache_key, engine_inputs, modality, pixel_hash
from mm_rl.sync.verified_load import load_and_verify

_SAMPLING_ON_HOST = "The sampler failed its check on this device, so tokens are chosen on the host, which is slow."
_PROMPTS, _TOKENS = 8, 4
_check_requests = itertools.count(-1, -1)
"""Negative, so that none is a replica's."""


class Engine:
    """One rank of vLLM. All ranks build theirs together, and those of one replica must make the same calls."""

    def __init__(
        self, config: RolloutConfig, assets: Assets, encoder: PromptEncoder, platform: Platform, ranks_on_node: int
    ) -> None:
        self._config, self._model, self._platform = config, assets.architecture, platform
        self._images, self._dtype = encoder.image_format, getattr(torch, config.dtype)
        self._stop_ids = assets.stop_token_ids(encoder.tokenizer.eos_token_id)
        self.weight_version: int | None = None
        self.sleeping_bytes = 0
        """What sleep gave back to the device, which torch goes on counting."""
        self.sleep_level = (config.engine.sleep_level or platform.sleep_level) if platform.engine_sleeps else None
        self._response_ids: dict[int, list[str]] = {}
        self._hashes: dict[int, str] = {}
        arguments = engine_arguments(config, assets, self._images, platform, ranks_on_node)
        # vLLM captures its graphs while it is built.
        capturing = _falling_back(config.engine, "eager", True, "Building the engine with graphs")
        with contextlib.nullcontext() if config.eager else capturing:
            self._vllm = LLMEngine.from_engine_args(arguments)
        self._runner = self._vllm.model_executor.driver_worker.worker.model_runner
        self._scheduler = self._vllm.engine_core.engine_core.scheduler
        platform.adapt_engine(self._runner)
        whole_block_of_images(self._scheduler)
        self._sampler = RecordingSampler(self._runner, self._scheduler, self._model.banned_ids)
        self.warnings = [] if self._sampler.on_device else [_SAMPLING_ON_HOST]
        cache_bytes = config.engine.feature_cache_mib * 2**20
        keeps = self._model.tower and config.model.freezes_image_encoder and cache_bytes
        self._features = KeptFeatures(self._runner, cache_bytes) if keeps else None
        _check_engine(self, config, self._model, platform.device)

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
        arguments = sampling_arguments(sampling or self._config.sampling, samples, seed, max_tokens, self._stop_ids)
        parameters = SamplingParams(
            **arguments, detokenize="stop" in arguments, output_kind=RequestOutputKind.FINAL_ONLY
        )
        self._vllm.add_request(str(request), self._engine_input(prompt), parameters)
        # vLLM's names for the responses of a request.
        self._response_ids[request] = (
            [f"{index}_{request}" for index in range(samples)] if samples > 1 else [str(request)]
        )

    def move_to_front(self, samples: int) -> None:
        """Puts the samples that were submitted last before all others that wait."""
        waiting = self._scheduler.waiting
        for request in list(waiting)[-samples:]:
            waiting.remove_request(request)
            waiting.prepend_request(request)

    def abort(self, requests: Iterable[int]) -> None:
        requests = list(requests)
        self._vllm.abort_request(list(map(str, requests)))
        for request in requests:
            for name in self._response_ids.pop(request, ()):
                self._sampler.logprobs.pop(name, None)

    def step(self) -> list[tuple[int, tuple[Response, ...]]]:
        """The requests that finished in this step."""
        note_progress()
        return [(int(output.request_id), self._responses(output)) for output in self._vllm.step() if output.finished]

    def image_features(self, prompt: Prompt) -> Tensor | None:
        """The encoder's output for a prompt that has run, if it is kept and in the trainer's precision."""
        if self._features is None or not prompt.images or (self._dtype == torch.bfloat16) != self._config.model.bf16:
            return None
        kept = [one for visual in prompt.visuals if (one := self._features.get(self._hash(visual))) is not None]
        return torch.cat(kept) if len(kept) == len(prompt.images) else None

    def load_weights(self, tensors: Iterable[tuple[str, Tensor]], version: int) -> None:
        self.weight_version = None
        load_and_verify(
            self._runner, ((name, t.to(self._platform.device, self._dtype)) for name, t in tensors), self._model
        )
        zero_deepstack_inputs(self._runner.get_model())
        self.reset_caches()
        self._check_caches_empty()
        self.weight_version = version

    def sleep(self) -> None:
        """Frees the weights and the KV cache. Level 2 keeps no copy, since a sync follows every wake.

        Unfinished responses keep their tokens, and vLLM computes their keys and values again after waking.
        """
        if self._platform.engine_sleeps:
            weights = sum(parameter.nbytes for parameter in self._runner.get_model().parameters())
            cache = sum(tensor.size for tensor in self._runner.kv_cache_config.kv_cache_tensors)
            with self._platform.freeing(weights + cache, "The engine's sleep"):
                self._vllm.sleep(level=self.sleep_level, mode="keep")
            self.sleeping_bytes = weights + cache

    def wake(self, tag: str) -> None:
        """`tag` is "weights" or "kv_cache"."""
        if self._platform.engine_sleeps:
            with self._platform.waking_engine(self._runner):
                self._vllm.wake_up([tag])

    def reset_caches(self) -> None:
        # Unfinished responses keep their tokens, and are computed again under the new weights.
        self._vllm.reset_prefix_cache(reset_running_requests=True)
        self._vllm.reset_mm_cache()
        self._vllm.reset_encoder_cache()

    def _check_caches_empty(self) -> None:
        scheduler = self._scheduler
        for name, entries in (
            ("prefix", len(scheduler.kv_cache_manager.block_pool.cached_block_hash_to_block)),
            ("image encoder", len(scheduler.encoder_cache_manager.cached) + len(self._runner.encoder_cache)),
        ):
            if entries:
                raise SelfCheckError(f"The engine's {name} cache still holds results of the previous weights.")

    def _responses(self, output: Any) -> tuple[Response, ...]:
        if self._config.model.routing_replay == "engine":
            _check_routes(output)
        names, samples = self._response_ids.pop(int(output.request_id)), sorted(output.outputs, key=lambda s: s.index)
        return tuple(
            Response(
                np.array(sample.token_ids, np.int32),
                np.array(self._sampler.logprobs.pop(name), np.float32),
                np.ones(len(sample.token_ids), bool),
                truncated=sample.finish_reason == "length",
                routes=sample.routed_experts,
            )
            for name, sample in zip(names, samples, strict=True)
        )

    def _engine_input(self, prompt: Prompt) -> Any:
        """The prompt for vLLM, already tokenised and resized, so that it cannot differ from the actor's."""
        token_ids = prompt.token_ids.tolist()
        if not prompt.images:
            return tokens_input(token_ids)
        items, hashes, places = (defaultdict[str, list[Any]](list) for _ in range(3))
        for visual in prompt.visuals:
            kind, start, length = modality(visual), visual.start, visual.length
            inputs = engine_inputs(visual, self._images, self._dtype)
            fields = self._vllm.renderer.get_mm_processor()._get_mm_fields_config(inputs, {})
            items[kind] += MultiModalKwargsItems.from_hf_inputs(inputs, fields)[kind]
            hashes[kind].append(self._hash(visual))
            is_feature = torch.from_numpy(np.isin(prompt.token_ids[start : start + length], self._model.feature_ids))
            places[kind].append(PlaceholderRange(start, length, None if is_feature.all() else is_feature))
        return mm_input(token_ids, MultiModalKwargsItems(dict(items)), dict(hashes), dict(places))

    def _hash(self, visual: Visual) -> str:
        """The image's hash, cached per array because an episode submits its images again in every turn."""
        if id(image := visual.pixels) not in self._hashes:
            self._hashes[id(image)] = pixel_hash(image)
            weakref.finalize(image, self._hashes.pop, id(image))
        return cache_key(visual, self._hashes[id(image)])


def _check_routes(output: Any) -> None:
    """Refuses missing routes. A back end that does not report them gives none, or vLLM's buffer of zeros."""
    for sample in output.outputs:
        routes, inputs = sample.routed_experts, len(output.prompt_token_ids) + len(sample.token_ids) - 1
        if routes is None or len(routes) != inputs or (routes[..., 1:] == routes[..., :1]).any():
            raise SelfCheckError(
                "The engine did not return the experts of every token. Set actor_config.routing_replay to trainer."
            )


@contextlib.contextmanager
def _falling_back(settings: EngineSettings, field: str, safe_value: object, feature: str) -> Iterator[None]:
    """A failure in here asks the driver for new workers with the safe value, unless the recipe chose the feature."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = f"{feature} failed on this device: {str(error).strip().rstrip('.') or repr(error)}."
        if getattr(settings, field) is None:
            raise DefaultFailed(cause, settings.key_of(field), safe_value) from error
        raise SelfCheckError(f"{cause} Set {settings.key_of(field)} to {str(safe_value).lower()}.") from error


def _check_engine(engine: Engine, config: RolloutConfig, model: Architecture, device: torch.device) -> None:
    """Checks decoding graphs and sleep at level 2 on random weights. Leaves the engine awake, and without weights."""
    discards_weights = engine.sleep_level == 2 and config.colocated
    if config.eager and not discards_weights:
        return
    limit = config.mismatch_limit
    length = min(16, max(config.longest_sample - _TOKENS, 1))
    tokens = min(_TOKENS, config.longest_sample - length)
    allowed = np.setdiff1d(np.arange(model.vocabulary), model.banned_ids)
    prompts = list(np.random.default_rng(0).choice(allowed, (_PROMPTS, length)).astype(np.int32))

    def require_close(found: Sequence[float], wanted: Sequence[float], what: str) -> None:
        if not (mismatch := float(np.abs(np.subtract(found, wanted)).mean())) <= limit:
            raise SelfCheckError(f"log-probs differ by {mismatch:.3g} {what}")

    engine.load_weights(_random_weights(model, device), version=0)
    if config.eager:
        decoded = _greedy(engine, prompts, tokens)
    else:
        with _falling_back(config.engine, "eager", True, "Decoding with graphs"):
            decoded = _greedy(engine, prompts, tokens)
            # Without the cache, the last token comes from a prefill, which replays no decoding graph.
            engine.reset_caches()
            contexts = [np.r_[prompt, one.token_ids[:-1]] for prompt, one in zip(prompts, decoded, strict=True)]
            prefilled = [one.logprobs[0] for one in _greedy(engine, contexts, 1)]
            require_close([one.logprobs[-1] for one in decoded], prefilled, "from those of a prefill")
    if discards_weights:
        with _falling_back(config.engine, "sleep_level", 1, "Sleep at level 2"):
            engine.sleep()
            engine.wake("weights")
            engine.load_weights(_random_weights(model, device), version=0)
            engine.wake("kv_cache")
            woken = _greedy(engine, prompts, tokens)
            require_close([one.logprobs[-1] for one in woken], [one.logprobs[-1] for one in decoded], "after waking")
    engine.weight_version = None


def _random_weights(model: Architecture, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """The same on every rank, and scaled so that the logits depend on the context."""
    generator = torch.Generator(device).manual_seed(0)
    for weight in model.weights:
        for name, shape in weight.hf.items():
            if len(shape) == 1:
                yield name, torch.full(shape, float(not name.endswith("bias")), device=device)
            else:
                matrix = torch.empty(shape, dtype=torch.bfloat16, device=device)
                yield name, matrix.normal_(std=math.prod(shape[1:]) ** -0.5, generator=generator)


def _greedy(engine: Engine, prompts: Sequence[np.ndarray], tokens: int) -> list[Response]:
    numbers = [next(_check_requests) for _ in prompts]
    for number, prompt in zip(numbers, prompts, strict=True):
        engine.submit(number, Prompt(prompt), 1, None, tokens)
    finished: dict[int, tuple[Response, ...]] = {}
    while len(finished) < len(prompts):
        finished.update(engine.step())
    return [finished[number][0] for number in numbers]
