"""Settings of the engine, its sampling, and external engines."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, cast

from omegaconf import OmegaConf
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from mm_rl.config.settings.declaration import GENERATE, SAMPLING, Settings, key
from mm_rl.config.settings.model import ModelSettings

_SAME_NAMES = "dtype enforce_eager async_scheduling gpu_memory_utilization max_model_len max_num_seqs"
_OWN_KEYS = {name: GENERATE + name for name in _SAME_NAMES.split()} | {
    "max_num_batched_tokens": GENERATE + "max_num_batched_tokens",
    "tensor_parallel_size": GENERATE + "infer_tensor_parallel_size",
    "enable_expert_parallel": GENERATE + "infer_expert_parallel_size",
    "seed": SAMPLING + "seed",
    "enable_return_routed_experts": "actor_config.routing_replay",
    "trust_remote_code": ModelSettings.key_of("trust_remote_code"),
}
_REASONS = {
    "would give the engine another model than the trainer's": "model tokenizer hf_config_path revision code_revision "
    "tokenizer_revision config_format tokenizer_mode skip_tokenizer_init hf_overrides model_impl runner convert "
    "disable_sliding_window language_model_only enable_lora model_weights",
    "would defeat the verified weight sync": "load_format model_loader_extra_config quantization quantization_config "
    "cpu_offload_gb offload_backend offload_group_size enable_eplb moe_backend weight_transfer_config "
    "kv_transfer_config ec_transfer_config kv_offloading_size kernel_config.moe_backend "
    "additional_config.weight_nz_mode",
    "would change the sampler or its log-probs": "logprobs_mode generation_config override_generation_config "
    "logits_processors speculative_config spec_method spec_model spec_tokens additional_config.enable_reduce_sample "
    "additional_config.enable_async_exponential",
    "would change the images that the engine sees": "limit_mm_per_prompt mm_processor_kwargs mm_processor_cache_gb "
    "enable_mm_embeds mm_encoder_only video_pruning_rate",
    "conflicts with how the workers hold their devices": "distributed_executor_backend pipeline_parallel_size "
    "data_parallel_size decode_context_parallel_size prefill_context_parallel_size nnodes worker_cls "
    "worker_extension_cls scheduler_cls enable_sleep_mode enable_cumem_allocator disable_custom_all_reduce "
    "compilation_config.pass_config.fuse_allreduce_rms",
}
_RESERVED = {name: f"is set by {own}" for name, own in _OWN_KEYS.items()}
_RESERVED |= {name: reason for reason, names in _REASONS.items() for name in names.split()}
_NESTED = ("compilation_config", "additional_config")


def _dotted_names(tree: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in tree.items():
        yield f"{prefix}{name}"
        if isinstance(value, dict):
            yield from _dotted_names(value, f"{prefix}{name}.")


class EngineSettings(Settings):
    """Engine and offload"""

    dtype: Literal["bfloat16", "float32"] | None = key(
        GENERATE + "dtype", None, "Precision; default: the trainer's, and on Ascend bf16"
    )
    max_sequences: PositiveInt = key(GENERATE + "max_num_seqs", 256, "Responses in progress per replica")
    max_length: PositiveInt | None = key(
        GENERATE + "max_model_len", None, "Context length; default and least: `max_prompt_length` + `max_tokens`"
    )
    max_batched_tokens: PositiveInt | None = key(
        GENERATE + "max_num_batched_tokens",
        None,
        "Tokens per engine step; default: 2048, or two of Qwen3.5's cache blocks",
    )
    memory_share: float = key(GENERATE + "gpu_memory_utilization", 0.8, "Fraction of the device's memory", gt=0, le=1)
    eager: bool | None = key(
        GENERATE + "enforce_eager",
        None,
        "True: no graphs. False: compilation and graphs. Default: graphs for decoding on CUDA, and none elsewhere",
    )
    async_scheduling: bool = key(
        GENERATE + "async_scheduling", False, "On CUDA: prepare the next engine step while this one runs"
    )
    sleep_level: Annotated[int, Field(ge=1, le=2)] | None = key(
        GENERATE + "sleep_level",
        None,
        "1 copies a sleeping engine's weights to the host, and 2 drops them. Default: 2 on CUDA, else 1",
    )
    vllm_arguments: dict[str, Any] = key(GENERATE + "engine_kwargs", {}, "Further arguments of vLLM's engine")
    sync_bucket_mib: PositiveFloat = key(GENERATE + "sync_bucket_mib", 256.0, "Weights in transit at once, in MiB")
    feature_cache_mib: float = key(
        GENERATE + "feature_cache_mib", 1024.0, "Host memory per rank for a frozen tower's and projector's output", ge=0
    )
    offload_optimizer: bool = key(
        GENERATE + "offload_train_optimizer", True, "Offload optimizer state during rollout; on a device, planned"
    )
    offload_gradients: bool = key(
        GENERATE + "offload_train_grad", True, "Free the gradients during rollout; on a device, planned"
    )
    offload_parameters: bool = key(
        GENERATE + "offload_train_param", True, "Offload the parameters during rollout; on a device, planned"
    )

    @field_validator("vllm_arguments")
    @classmethod
    def _leave_correctness_alone(cls, given: dict[str, Any]) -> dict[str, Any]:
        nested = OmegaConf.create()
        for name, value in given.items():
            # An override names a nested argument with dots.
            OmegaConf.update(nested, name.lstrip("-").replace("-", "_"), value)
        arguments = cast(dict[str, Any], OmegaConf.to_container(nested))
        refused = [f"{name} {_RESERVED[name]}" for name in _dotted_names(arguments) if name in _RESERVED]
        refused += [f"{name} must be a mapping" for name in _NESTED if not isinstance(arguments.get(name, {}), dict)]
        if refused:
            raise ValueError("; ".join(refused))
        return arguments


class SamplingSettings(Settings):
    """Sampling"""

    max_tokens: PositiveInt = key(SAMPLING + "max_tokens", 1024, "Greatest response length")
    temperature: float = key(SAMPLING + "temperature", 1.0, "Divides the logits, in training too", ge=0.01)
    top_p: float = key(SAMPLING + "top_p", 1.0, "Sample from the likeliest tokens of this total mass", gt=0, le=1)
    top_k: int = key(SAMPLING + "top_k", -1, "Sample from this many likeliest tokens; -1 or 0: all", ge=-1)
    min_p: float = key(SAMPLING + "min_p", 0.0, "Skip tokens below this fraction of the likeliest one's", ge=0, le=1)
    ignore_eos: bool = key(SAMPLING + "ignore_eos", False, "Always sample `max_tokens` tokens")
    stop: tuple[Annotated[str, Field(min_length=1, max_length=1024)], ...] = key(
        SAMPLING + "stop", (), "Strings that end a response or a turn, which keeps them", max_length=64
    )
    seed: NonNegativeInt = key(SAMPLING + "seed", 1234, "Seed from which each group's samples get their random streams")

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @field_validator("stop")
    @classmethod
    def _no_unread_escape(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        # Small letters after it are LaTeX, as in \neq.
        if any(re.search(r"\\n(?![a-z])", text) for text in given):
            raise ValueError(r"""only double quotes make \n a line break; in a shell, write 'stop=["\n"]'""")
        return given

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k > 0 or self.min_p > 0


class ServerSettings(Settings):
    """External engines"""

    addresses: tuple[str, ...] = key(
        GENERATE + "servers", (), "Addresses of `vllm serve` processes, or of their proxy, that do the rollout"
    )
    controlled: tuple[str, ...] = key(
        GENERATE + "control_servers", (), "Behind a proxy: every prefill and decode server, for reloads and resets"
    )
    weights_folder: str | None = key(
        GENERATE + "weights_dir", None, "Where the servers read each version's weights; default: `weights/` in `save`"
    )
    keep_weights: PositiveInt = key(GENERATE + "keep_last_weights", 2, "Newest versions to keep in `weights_dir`")
    retries: NonNegativeInt = key(GENERATE + "server_retries", 5, "Further tries of a failed request")
    timeout: PositiveFloat = key(
        GENERATE + "server_timeout", 1800.0, "Seconds that a request may take, or that no server may be usable"
    )
