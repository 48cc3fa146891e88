"""The arguments with which vLLM is built in a worker."""

import dataclasses
import difflib
from collections.abc import Mapping
from typing import Any

from vllm import EngineArgs

from mm_rl.config.roles import RolloutConfig
from mm_rl.data.image_format import ImageFormat
from mm_rl.errors import InputError
from mm_rl.models.assets import Assets
from mm_rl.planning.engine_cache import sample_cache, step_tokens
from mm_rl.platform.base import Platform

_MAX_IMAGES = 999
# Graphs without compilation, which would take minutes at each start.
_DECODE_GRAPHS = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}


def engine_arguments(
    config: RolloutConfig, assets: Assets, images: ImageFormat, platform: Platform, ranks_on_node: int
) -> EngineArgs:
    settings, model, decoder = config.engine, assets.architecture, assets.architecture.decoder
    length = settings.max_length or config.longest_sample
    width = 2 if config.dtype == "bfloat16" else 4
    sample_bytes = sample_cache(decoder, length + 128, config.layout.tp, width, platform.name)
    full_cache = (settings.max_sequences + 1) * sample_bytes
    arguments = {
        "model": str(assets.tokenizer_folder),
        "hf_config_path": str(assets.config_folder),
        "trust_remote_code": config.model.trust_remote_code,
        "load_format": "dummy",
        "config_format": "hf",
        "tokenizer_mode": "hf",
        # Where a config is silent, transformers may assume a tied head, and vLLM would drop the real one.
        "hf_overrides": {"tie_word_embeddings": model.tied},
        "dtype": config.dtype,
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": config.layout.tp,
        "enable_expert_parallel": config.layout.ep > 1,
        "enable_return_routed_experts": config.model.routing_replay == "engine",
        "seed": config.sampling.seed % 2**31,
        "max_model_len": length,
        "max_num_seqs": settings.max_sequences,
        "max_num_batched_tokens": step_tokens(settings, decoder, config.layout.tp, width, platform.name),
        "enforce_eager": config.eager,
        "enable_prefix_caching": True,
        "async_scheduling": settings.async_scheduling,
        # Nothing is inherited from the checkpoint's generation_config.json.
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        # vLLM limits only what it processes itself. Its trial of the largest image also covers a video, which has
        # no more patches; a trial of its own largest video would be far larger than any prompt.
        "limit_mm_per_prompt": {"image": _MAX_IMAGES, "video": 0},
        # Images arrive processed. These settings only size vLLM's encoder budget.
        "mm_processor_kwargs": images.engine_processor_arguments(config.data.max_prompt_tokens),
        "mm_processor_cache_gb": 0,
        "disable_log_stats": True,
    }
    arguments |= platform.engine_arguments(
        memory_share=settings.memory_share,
        full_cache_bytes=full_cache,
        ranks_on_node=ranks_on_node,
        weight_bytes=model.parameters * width // config.layout.tp,
    )
    if settings.eager is None and not config.eager:
        arguments = _merged(arguments, _DECODE_GRAPHS)
        # By vLLM's default, batches above 512 would decode eagerly.
        if settings.max_sequences > 512 and "capture_size" not in str(settings.vllm_arguments):
            arguments["max_cudagraph_capture_size"] = -(-settings.max_sequences // 16) * 16
    known = [field.name for field in dataclasses.fields(EngineArgs)]
    for name in settings.vllm_arguments.keys() - known:
        hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, known, 1))
        raise InputError(f"{settings.key_of('vllm_arguments')}: vLLM has no argument {name}.{hint}")
    try:
        return EngineArgs(**_merged(arguments, settings.vllm_arguments))
    except (TypeError, ValueError) as error:
        raise InputError(f"vLLM refuses its arguments; see {settings.key_of('vllm_arguments')}: {error}") from None


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    return dict(base) | {
        name: _merged(base[name], value) if isinstance(value, dict) and isinstance(base.get(name), dict) else value
        for name, value in changes.items()
    }
