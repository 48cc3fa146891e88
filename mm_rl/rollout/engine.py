"""vLLM in this process, driven by submit, abort and step."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm import EngineArgs, SamplingParams
from vllm.inputs import mm_input, tokens_input
from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.llm_engine import LLMEngine

from mm_rl.config.schema import Config
from mm_rl.data.group import Prompt, Response
from mm_rl.data.prompts import PromptEncoder
from mm_rl.errors import SelfCheckError
from mm_rl.models.assets import Assets
from mm_rl.platform.base import Platform
from mm_rl.platform.patches.vllm_image_features import KeptFeatures
from mm_rl.platform.patches.vllm_logprobs import logprobs_before_truncation
from mm_rl.rollout.weight_sync import load_and_verify

_MAX_IMAGES = 999


class Engine:
    """All ranks build theirs together. The ranks of one replica must make the same calls."""

    def __init__(
        self, config: Config, assets: Assets, encoder: PromptEncoder, platform: Platform, ranks_on_node: int
    ) -> None:
        self._config, self._model, self._platform = config, assets.architecture, platform
        self._images, self._dtype = encoder.image_format, getattr(torch, config.engine_dtype)
        self._stop_ids = assets.stop_token_ids(encoder.tokenizer.eos_token_id)
        self.weight_version: int | None = None
        self.sleeping_bytes = 0
        """What sleep gave back to the device, which torch goes on counting."""
        settings, decoder = config.engine, self._model.decoder
        length = settings.max_length or config.longest_sample
        token_bytes = 2 * decoder.layers * max(decoder.kv_heads // config.layout.engine_tp, 1) * decoder.head_dim
        full_cache = (settings.max_sequences + 1) * (length + 128) * token_bytes * self._dtype.itemsize
        arguments = EngineArgs(
            model=str(assets.tokenizer_folder),
            hf_config_path=str(assets.config_folder),
            trust_remote_code=config.model.trust_remote_code,
            load_format="dummy",
            config_format="hf",
            tokenizer_mode="hf",
            # Where a config is silent, transformers may assume a tied head, and vLLM would drop the real one.
            hf_overrides={"tie_word_embeddings": self._model.tied},
            dtype=config.engine_dtype,
            distributed_executor_backend="external_launcher",
            tensor_parallel_size=config.layout.engine_tp,
            enable_expert_parallel=config.layout.engine_ep > 1,
            enable_return_routed_experts=config.model.routing_replay == "engine",
            seed=config.sampling.seed % 2**31,
            max_model_len=length,
            max_num_seqs=settings.max_sequences,
            max_num_batched_tokens=settings.max_batched_tokens or max(2048, settings.max_sequences),
            enforce_eager=settings.eager,
            enable_prefix_caching=True,
            async_scheduling=False,
            # Nothing is inherited from the checkpoint's generation_config.json.
            generation_config="vllm",
            logprobs_mode="processed_logprobs",
            limit_mm_per_prompt={"image": _MAX_IMAGES, "video": 0},
            # Images arrive processed. These settings only size vLLM's encoder budget.
            mm_processor_kwargs=self._images.engine_processor_arguments(config.data.max_prompt_tokens),
            mm_processor_cache_gb=0,
            disable_log_stats=True,
            **platform.engine_arguments(
                memory_share=settings.memory_share,
                full_cache_bytes=full_cache,
                ranks_on_node=ranks_on_node,
                weight_bytes=self._model.parameters * self._dtype.itemsize // config.layout.engine_tp,
            ),
        )
        self._vllm = LLMEngine.from_engine_args(arguments)
        self._runner = self._vllm.model_executor.driver_worker.worker.model_runner
        platform.adapt_engine(self._runner)
        keeps = self._model.tower and config.model.freezes_image_encoder and settings.feature_cache_mib
        self._features = KeptFeatures(self._runner, settings.feature_cache_mib * 2**20) if keeps else None
        if config.sampling.truncates:
            logprobs_before_truncation(self._runner.sampler)

    def submit(
        self, request: int, prompt: Prompt, samples: int, seed: int | None, max_tokens: int | None = None
    ) -> None:
        """Without a seed the response is greedy."""
        sampling, greedy = self._config.sampling, seed is None
        parameters = SamplingParams(
            n=samples,
            seed=seed,
            temperature=0.0 if greedy else sampling.temperature,
            top_p=sampling.top_p,
            top_k=max(sampling.top_k, 0),
            min_p=sampling.min_p,
            max_tokens=max_tokens or sampling.max_tokens,
            ignore_eos=sampling.ignore_eos,
            stop_token_ids=[] if sampling.ignore_eos else self._stop_ids,
            logit_bias=dict.fromkeys(self._model.banned_ids, -1e30) or None,
            logprobs=0,
            flat_logprobs=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        self._vllm.add_request(str(request), self._engine_input(prompt), parameters)

    def abort(self, requests: Iterable[int]) -> None:
        self._vllm.abort_request([str(request) for request in requests])

    def step(self) -> list[tuple[int, tuple[Response, ...]]]:
        """The requests that finished in this step."""
        finished = [output for output in self._vllm.step() if output.finished]
        if self._config.model.routing_replay == "engine":
            for output in finished:
                _check_routes(output)
        return [
            (int(output.request_id), tuple(map(_response, sorted(output.outputs, key=lambda sample: sample.index))))
            for output in finished
        ]

    def image_features(self, prompt: Prompt) -> Tensor | None:
        """Of a prompt that has run, if they are kept and in the trainer's precision."""
        if self._features is None or not prompt.images or (self._dtype == torch.bfloat16) != self._config.model.bf16:
            return None
        kept = [features for image in prompt.images if (features := self._features.get(_hash(image))) is not None]
        return torch.cat(kept) if len(kept) == len(prompt.images) else None

    def load_weights(self, tensors: Iterable[tuple[str, Tensor]], version: int) -> None:
        self.weight_version = None
        load_and_verify(
            self._runner, ((name, t.to(self._platform.device, self._dtype)) for name, t in tensors), self._model
        )
        self._reset_caches()
        self._check_caches_empty()
        self.weight_version = version

    def sleep(self) -> None:
        if self._platform.engine_sleeps:
            weights = sum(parameter.nbytes for parameter in self._runner.get_model().parameters())
            cache = sum(tensor.size for tensor in self._runner.kv_cache_config.kv_cache_tensors)
            with self._platform.freeing(weights + cache, "The engine's sleep"):
                self._vllm.sleep(level=1)
            self.sleeping_bytes = weights + cache

    def wake(self, tag: str) -> None:
        """`tag` is "weights" or "kv_cache"."""
        if self._platform.engine_sleeps:
            with self._platform.waking_engine(self._runner):
                self._vllm.wake_up([tag])

    def _reset_caches(self) -> None:
        # Unfinished responses keep their tokens, and are computed again under the new weights.
        self._vllm.reset_prefix_cache(reset_running_requests=True)
        self._vllm.reset_mm_cache()
        self._vllm.reset_encoder_cache()

    def _check_caches_empty(self) -> None:
        scheduler = self._vllm.engine_core.engine_core.scheduler
        for name, entries in (
            ("prefix", len(scheduler.kv_cache_manager.block_pool.cached_block_hash_to_block)),
            ("image encoder", len(scheduler.encoder_cache_manager.cached) + len(self._runner.encoder_cache)),
        ):
            if entries:
                raise SelfCheckError(f"The engine's {name} cache still holds results of the previous weights.")

    def _engine_input(self, prompt: Prompt) -> Any:
        """Already tokenised, expanded and resized, so that the engine cannot see a prompt other than the trainer's."""
        token_ids = prompt.token_ids.tolist()
        if not prompt.images:
            return tokens_input(token_ids)
        items, hashes, places = [], [], []
        for image, (start, length) in zip(prompt.images, prompt.image_spans, strict=True):
            inputs = self._images.model_inputs(torch.from_numpy(image))
            inputs["pixel_values"] = inputs["pixel_values"].to(self._dtype)
            fields = self._vllm.renderer.get_mm_processor()._get_mm_fields_config(inputs, {})
            items += MultiModalKwargsItems.from_hf_inputs(inputs, fields)["image"]
            hashes.append(_hash(image))
            is_feature = torch.from_numpy(prompt.token_ids[start : start + length] == self._model.image_token_id)
            places.append(PlaceholderRange(start, length, None if is_feature.all() else is_feature))
        return mm_input(token_ids, MultiModalKwargsItems({"image": items}), {"image": hashes}, {"image": places})


def _hash(image: np.ndarray) -> str:
    return f"{image.shape}{hashlib.sha256(image.data).hexdigest()}"


def _check_routes(output: Any) -> None:
    """A back end whose kernels do not report their routes gives none, or leaves vLLM's buffer of zeros."""
    for sample in output.outputs:
        routes, inputs = sample.routed_experts, len(output.prompt_token_ids) + len(sample.token_ids) - 1
        if routes is None or len(routes) != inputs or (routes[..., 1:] == routes[..., :1]).any():
            raise SelfCheckError(
                "The engine did not return the experts of every token. Set actor_config.routing_replay to trainer."
            )


def _response(sample: Any) -> Response:
    token_ids = np.array(sample.token_ids, np.int32)
    logprobs = np.array(sample.logprobs.logprobs, np.float32)[sample.logprobs.start_indices]
    return Response(
        token_ids,
        logprobs,
        np.ones(len(token_ids), bool),
        truncated=sample.finish_reason == "length",
        routes=sample.routed_experts,
    )
