"""A recipe's memory on each device, phase by phase, and on the host."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from mm_rl.config.schema import Config, Purpose
from mm_rl.models.architecture import Architecture
from mm_rl.planning.activations import FP32, CriticPass, Layer, StagePass, Tokens, tower_forward, tower_sizes
from mm_rl.planning.auxiliary import auxiliary_views, critic_view, teacher_views
from mm_rl.planning.engine_cache import sample_cache, step_tokens
from mm_rl.planning.fullest import actors_passes, fullest_micro_batches, passes_of
from mm_rl.planning.layout import stage_layers
from mm_rl.planning.state import critic_shards, dense_sizes, largest_weight, layer_experts, shards
from mm_rl.platform.memory import HOST_STEP_ENTRIES, pinned_size

GIB = 2**30
# Assumed sizes of what lies outside both torch's allocator and the engine's share.
_RUNTIME, _COMMUNICATORS, _GRAPHS = GIB, 2 * GIB, GIB
# Fragmentation is assumed to take the rest.
_TENSOR_SHARE = 0.95
PREFERRED_SHARE = 0.9
"""The planner's own choices fill this much of the room, since a plan is an estimate and assumes balanced experts."""
# torch's device allocator packs tensors below 10 MiB into blocks of 20 MiB, and gives each larger one its own.
_SMALL_TENSOR, _SHARED_BLOCK = 10 * 2**20, 20 * 2**20


@dataclass(frozen=True)
class Usage:
    """Bytes on one device at the peak of a phase."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    """Includes any other temporary tensor, such as weights on their way to the engine."""
    logits: int = 0
    """Includes the output head's temporary gradient."""
    kv_cache: int = 0

    @property
    def total(self) -> int:
        return sum(vars(self).values())

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(**{part: size + getattr(other, part) for part, size in vars(self).items()})


def _largest(usages: Iterable[Usage]) -> Usage:
    return max(usages, key=lambda usage: usage.total)


def trainer_width(config: Config) -> int:
    return 2 if config.model.bf16 else FP32


def engine_width(config: Config) -> int:
    return FP32 if config.engine_dtype == "float32" else 2


def trainer_state(config: Config, model: Architecture) -> list[Usage]:
    """What each stage holds between passes. The actor and the critic never hold their gradients at once."""
    # Adam's two moments, and in bf16 the masters.
    optimizer = FP32 * (3 if config.model.bf16 else 2) * (1 - config.optimizer.host_share)
    return [
        Usage(
            weights=(actor.held + critic.held) * trainer_width(config),
            gradients=max(actor.trained, critic.trained) * FP32,
            optimizer=round((actor.optimized + critic.optimized) * optimizer),
        )
        for actor, critic in zip(shards(config, model), critic_shards(config, model), strict=True)
    ]


def fullest_state(config: Config, model: Architecture) -> Usage:
    return _largest(trainer_state(config, model))


def device_size(config: Config, reported: Sequence[int]) -> int | None:
    """The recipe's size of a device, or else the smallest reported, in the tenths of a GiB that messages show."""
    size = config.run.device_gib or round(min(reported, default=0) / GIB, 1)
    return max(round(size * GIB), 1) if size else None


def reserve(config: Config) -> int:
    """The bytes of a device that no tensor can use. The engine's graphs stay while it sleeps."""
    communicates = config.layout.ranks > 1 or config.placement.rollout_only_ranks
    has_graphs = config.placement.engine_ranks and not config.engine_eager
    return _RUNTIME + _COMMUNICATORS * bool(communicates) + _GRAPHS * bool(has_graphs)


def rollout_room(config: Config, device: int) -> int:
    return max(device - reserve(config), 0)


def tensor_room(config: Config, device: int) -> float:
    return rollout_room(config, device) * _TENSOR_SHARE


def least_state(config: Config, model: Architecture) -> int:
    """A lower bound on all ranks' state in any layout: a trained parameter takes 16 bytes, or 4 beside the host."""
    tower, projector, dense = dense_sizes(model, 1, (model.decoder.layers,), 0)
    decoder = dense - tower - projector + model.decoder.layers * layer_experts(model)
    return round(decoder * (trainer_width(config) if config.lora.rank else 16 - 12 * config.optimizer.host_share))


def _passing(
    config: Config, model: Architecture, purpose: Purpose, kind: type[StagePass] = StagePass, onloaded: bool = False
) -> list[Usage]:
    """What one model's pass adds on each stage. A frozen model's weights are `onloaded` for it."""
    batches, usages = fullest_micro_batches(config, model.decoder, purpose), []
    for stage, (layers, shard) in enumerate(
        zip(stage_layers(config.layout, model), shards(config, model), strict=True)
    ):
        passes = (kind(config, model, stage, layers, batch) for batch in batches)
        moments = (moment for one in passes for moment in (one.training() if purpose == "update" else one.inference()))
        activations, logits = max(moments, key=sum)
        weights = shard.held * trainer_width(config) * onloaded
        usages.append(Usage(weights, activations=round(activations), logits=round(logits)))
    return usages


def _phases_by_stage(config: Config, model: Architecture, purpose: Purpose) -> dict[str, list[Usage]]:
    """The peak on each stage, for each model that makes this kind of pass."""
    added: dict[str, list[Usage]] = {}
    if purpose in actors_passes(config) or purpose not in passes_of(config):
        added[purpose] = _passing(config, model, purpose, onloaded=purpose == "reference" and config.builds_reference)
    if purpose == "reference" and (teachers := teacher_views(config, model)):
        each = [_passing(teacher.config, teacher.model, purpose, onloaded=True) for teacher in teachers]
        added["teacher"] = list(map(_largest, zip(*each, strict=True)))
    if purpose != "reference" and (critic := critic_view(config, model)):
        added["critic" if purpose == "update" else "values"] = _passing(
            critic.config, critic.model, purpose, CriticPass
        )
    # The ids and log-probs of the teacher's likeliest tokens stay for the iteration.
    tokens = (
        math.ceil(config.groups_per_iteration * config.samples_per_group / config.layout.dp)
        * config.sampling.max_tokens
    )
    kept = Usage(logits=2 * FP32 * tokens * config.distillation.candidates)
    states = [state + kept for state in trainer_state(config, model)]
    return {name: list(map(Usage.__add__, states, usages)) for name, usages in added.items()}


def passes_by_stage(config: Config, model: Architecture, purpose: Purpose) -> list[Usage]:
    return list(map(_largest, zip(*_phases_by_stage(config, model, purpose).values(), strict=True)))


def training_phases(config: Config, model: Architecture) -> dict[str, Usage]:
    """The peak of each model's passes, on the fullest stage."""
    phases = (phase for purpose in passes_of(config) for phase in _phases_by_stage(config, model, purpose).items())
    return {name: _largest(usages) for name, usages in phases}


def trainer_fits(config: Config, model: Architecture, device: int) -> bool:
    """Whether the actor fits a device. Checks its state first, which rules out most layouts quickly."""
    if fullest_state(config, model).total > tensor_room(config, device):
        return False
    return not shortages(config, model, training_phases(config, model), device)


def engine_weights(config: Config, model: Architecture) -> int:
    if not config.placement.engine_ranks:
        return 0
    tp, decoder = config.layout.engine_tp, model.decoder
    # With more ranks than key/value heads, each still holds a whole head.
    copied = 2 * decoder.attention_layers * decoder.head_dim * decoder.hidden * max(1 - decoder.kv_heads / tp, 0)
    experts = decoder.layers * layer_experts(model) / tp
    return round(dense_sizes(model, tp, (decoder.layers,), 0)[2] + copied + experts) * engine_width(config)


def cache_per_sample(config: Config, model: Architecture) -> int:
    """The KV cache and recurrent states of one sample of the engine's greatest length."""
    length = config.engine.max_length or config.longest_sample
    return sample_cache(model.decoder, length, config.layout.engine_tp, engine_width(config), config.platform)


def engine_phases(config: Config, model: Architecture, device: int | None) -> dict[str, Usage]:
    """The phases of the weight sync and the rollout. `receive` is on an engine's own device."""
    if not config.placement.rollout:
        return {}
    settings, tp = config.engine, config.layout.engine_tp
    bucket = min(settings.sync_bucket_mib * 2**20, model.parameters * trainer_width(config))
    # A bucket is gathered and put together, and then staged by the engine while the one before it is still held.
    sending = round(2 * max(bucket, largest_weight(model) * trainer_width(config)))
    # vLLM keeps a layer's experts until it has them all, and then its own shard of them twice.
    staging = sending + round(layer_experts(model) * (trainer_width(config) + 2 * engine_width(config) / tp))
    states = trainer_state(config, model) if config.placement.actor else []
    phases = {"sync": replace(_largest(states), activations=sending)} if states else {}
    if not config.placement.engine_ranks:
        return phases
    engine = _engine_at_work(config, model, device)
    if not config.placement.colocated:
        return phases | {"receive": replace(engine, activations=staging, logits=0), "rollout": engine}

    offloaded = {part: 0 for part in ("gradients", "optimizer") if getattr(settings, f"offload_{part}")}
    staying = [replace(state, **offloaded) for state in states]
    sync = _largest(staying) + Usage(engine.weights, activations=sending + staging)
    if settings.offload_parameters:
        staying = [replace(state, weights=0) for state in staying]
    return {"sync": sync, "rollout": _largest(staying) + engine}


def _engine_at_work(config: Config, model: Architecture, device: int | None) -> Usage:
    """Memory during generation. vLLM fills its fraction of a device with cache, or without a size all it can use."""
    settings, tp, width = config.engine, config.layout.engine_tp, engine_width(config)
    tokens = step_tokens(settings, model.decoder, tp, width, config.platform)
    image_tokens = max(tokens, config.data.max_prompt_tokens)
    decoding = Layer(model.decoder, Tokens.plain(tokens), width, tp).forward()
    activations = round(max(decoding, tower_forward(model, image_tokens, width, tp)))
    # The sampler holds logits, log-probs, probabilities and noise, each for the whole vocabulary.
    logits = 4 * FP32 * settings.max_sequences * model.vocabulary
    weights, one_sample = engine_weights(config, model), cache_per_sample(config, model)
    cache = settings.max_sequences * one_sample
    if device:
        cache = max(int(settings.memory_share * device) - weights - activations - logits, one_sample)
    return Usage(weights, activations=activations, logits=logits, kv_cache=cache)


def device_phases(config: Config, model: Architecture, device: int | None = None) -> dict[str, Usage]:
    """All phases, in the order of an iteration."""
    return engine_phases(config, model, device) | training_phases(config, model)


def shortages(config: Config, model: Architecture, phases: dict[str, Usage], device: int) -> list[str]:
    """Why these phases do not fit a device of so many bytes; empty if they do."""
    found = []
    for name, usage in phases.items():
        if usage.total > (room := (rollout_room if usage.kv_cache else tensor_room)(config, device)):
            found.append(f"{name} needs {gib(usage.total)}, and there is room for {gib(room)}")
        elif name == "rollout":
            engine = engine_weights(config, model) + usage.activations + usage.logits + usage.kv_cache
            if engine > (share := config.engine.memory_share * device):
                key = config.engine.key_of("memory_share")
                found.append(f"the engine needs {gib(engine)} for one sample, and {key} gives it {gib(share)}")
    return found


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / 2**20:.0f} MiB"


def _pinned_engine(config: Config, model: Architecture) -> int:
    """Pinned bytes of sleep at level 1, which pins each allocator block alone. vLLM fuses as Megatron does."""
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


def _fullest_weights(config: Config, model: Architecture) -> int:
    return max(shard.held for shard in shards(config, model)) * trainer_width(config)


def pinned_memory(config: Config, model: Architecture, platform: str) -> dict[str, int]:
    """Pinned bytes for one device. Only the engine's copy is rounded, since the trainer pins powers of two."""
    if not config.placement.actor:
        return {}
    state, settings, colocated = fullest_state(config, model), config.engine, config.placement.colocated
    reference = config.builds_reference and bool(config.placement.rollout)
    copies_engine = colocated and config.sleep_level_on(platform) == 1
    engine = engine_weights(config, model) * copies_engine
    teachers = sum(_fullest_weights(teacher.config, teacher.model) for teacher in teacher_views(config, model))
    return {
        "weights": state.weights * settings.offload_parameters * colocated
        + _fullest_weights(config, model) * reference,
        **({"teachers": teachers} if teachers else {}),
        "optimizer": state.optimizer * settings.offload_optimizer * colocated,
        "engine_weights": engine,
        "rounding": max(_pinned_engine(config, model) - engine, 0) if copies_engine else 0,
    }


def _saved_state(config: Config, model: Architecture) -> dict[str, int]:
    """The optimizer on the host, which a save reads in place, and the copy of the rest, which lasts until written."""
    stages, share = zip(shards(config, model), critic_shards(config, model), strict=True), config.optimizer.host_share
    actor, critic = max(stages, key=lambda both: both[0].optimized + both[1].optimized)
    state = 3 * FP32 * (actor.optimized + critic.optimized)
    # One of the ranks that hold the same frozen weights saves them. LoRA's base is not saved.
    frozen = (actor.held - actor.trained) * (not config.lora.rank) + critic.held - critic.trained
    frozen //= config.layout.dp * config.layout.cp
    parts = {"checkpoint": round(state * (1 - share)) + frozen * trainer_width(config)}
    return parts | ({"host_optimizer": round(state * share) + FP32 * HOST_STEP_ENTRIES} if share else {})


def host_memory(config: Config, model: Architecture) -> dict[str, int]:
    """Bytes of tensors on the host for one of the trainer's devices, on the fullest stage."""
    if not config.placement.actor:
        return {}
    prompts = math.ceil(config.groups_per_iteration / config.layout.dp)
    # A video has two frames in each patch, where an image has one.
    frames = 2 if model.video else 1
    batches = 1 + config.placement.staleness * config.placement.colocated
    patches = tower_sizes(model)[0] * prompts * config.data.max_prompt_tokens * config.data.multimodal
    towers = [(config, model), *((view.config, view.model) for view in auxiliary_views(config, model))]
    widths = (
        one.tower.hidden * (1 + len(one.deepstack)) for own, one in towers if one.tower and own.model.freeze_tower
    )
    parts = pinned_memory(config, model, config.platform) | {
        # The pixels are shared by a node's ranks of one DP replica; a frozen tower's output is kept by each.
        "images": batches * patches * frames * 3 * model.patch**2 // config.layout.tp
        + patches * sum(widths) * trainer_width(config),
    }
    parts |= _saved_state(config, model)
    if (experts := model.decoder.experts) and config.model.routing_replay != "none":
        tokens = config.data.max_prompt_tokens + config.samples_per_group * config.sampling.max_tokens
        parts["routes"] = prompts * tokens * model.decoder.layers * experts.top_k
    return parts


def host_warnings(config: Config, model: Architecture, ranks: int, host: int, on_cpu: bool) -> Iterator[str]:
    """Warns if the ranks exceed a node of `host` bytes. On a CPU, trainer and engine are both resident at once."""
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
