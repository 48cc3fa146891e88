"""A recipe's memory on the host."""

import math
from collections import Counter
from collections.abc import Iterator

from mm_rl.config.schema import Config
from mm_rl.models.architecture import Architecture
from mm_rl.planning.activations import tower_sizes
from mm_rl.planning.memory import (
    engine_weights,
    engine_width,
    fullest_state,
    gib,
    trainer_width,
    training_phases,
)
from mm_rl.platform.memory import pinned_size

# torch's device allocator packs tensors below 10 MiB into blocks of 20 MiB, and gives each larger one its own.
_SMALL_TENSOR, _SHARED_BLOCK = 10 * 2**20, 20 * 2**20


def _pinned_engine(config: Config, model: Architecture) -> int:
    """Sleep at level 1 pins each block of the device's allocator alone. vLLM fuses weights as Megatron does."""
    tp, tensors = config.layout.engine_tp, Counter[object]()
    for weight in model.weights:
        if weight.expert is None:
            tensors[weight.name] = math.prod(weight.shard_shape(tp))
        else:
            # A layer's experts are stacked.
            tensors[weight.stage, weight.size] += weight.size // tp
    sizes = [size * engine_width(config) for size in tensors.values()]
    blocks = math.ceil(sum(size for size in sizes if size < _SMALL_TENSOR) / _SHARED_BLOCK)
    return blocks * pinned_size(_SHARED_BLOCK) + sum(pinned_size(size) for size in sizes if size >= _SMALL_TENSOR)


def pinned_memory(config: Config, model: Architecture, platform: str) -> dict[str, int]:
    """For one of the trainer's devices. Only the engine's copy is rounded: the trainer pins powers of two."""
    if not config.placement.actor:
        return {}
    state, settings, shares = fullest_state(config, model), config.engine, config.placement.colocated
    reference = config.builds_reference and bool(config.placement.rollout)
    copies_engine = shares and config.sleep_level_on(platform) == 1
    engine = engine_weights(config, model) * copies_engine
    return {
        "weights": state.weights * (settings.offload_parameters * shares + reference),
        "optimizer": state.optimizer * settings.offload_optimizer * shares,
        "engine_weights": engine,
        "rounding": max(_pinned_engine(config, model) - engine, 0) if copies_engine else 0,
    }


def host_memory(config: Config, model: Architecture) -> dict[str, int]:
    """Bytes of tensors on the host for one of the trainer's devices, on the fullest stage."""
    if not config.placement.actor:
        return {}
    state = fullest_state(config, model)
    prompts = math.ceil(config.groups_per_iteration / config.layout.dp)
    patches = tower_sizes(model)[0] * prompts * config.data.max_prompt_tokens * config.data.multimodal
    tower_width = model.tower.hidden if model.tower else 0
    # A checkpoint holds the masters and the moments; in fp32 the masters are the weights.
    checkpoint = state.optimizer if config.model.bf16 else state.optimizer * 3 // 2
    parts = pinned_memory(config, model, config.platform) | {
        # The pixels are shared by a node's ranks of one DP replica; a frozen tower's output is kept by each.
        "images": patches * 3 * model.patch**2 // config.layout.tp
        + patches * tower_width * trainer_width(config) * config.model.freeze_tower,
        "checkpoint": checkpoint,
    }
    if (experts := model.decoder.experts) and config.model.routing_replay != "none":
        tokens = config.data.max_prompt_tokens + config.samples_per_group * config.sampling.max_tokens
        parts["routes"] = prompts * tokens * model.decoder.layers * experts.top_k
    return parts


def host_warnings(config: Config, model: Architecture, ranks: int, host: int, on_cpu: bool) -> Iterator[str]:
    """For a node of `host` bytes with so many ranks. On a CPU the trainer and the engine are both there at once."""
    if on_cpu:
        trainer = max((usage.total for usage in training_phases(config, model).values()), default=0)
        per_rank = trainer + engine_weights(config, model)
    else:
        per_rank = sum(host_memory(config, model).values())
    if ranks * per_rank > host:
        yield (
            f"By the plan, this node's {ranks} ranks need {gib(ranks * per_rank)} of host memory, and it has "
            f"{gib(host)}. Use more nodes or a smaller model; `mm-rl plan` lists the parts."
        )
