"""How many parameters one rank holds, and how many of them it trains."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from mm_rl.config.schema import Config
from mm_rl.config.settings.model import LoraSettings
from mm_rl.models.architecture import Architecture
from mm_rl.models.lora import adapters
from mm_rl.models.weight_map import Weight, stage_weights


@dataclass(frozen=True)
class Shard:
    held: int
    trained: int
    optimized: int
    """Those whose optimizer state is on this rank."""


@functools.lru_cache(8)
def _without_experts(model: Architecture) -> tuple[Weight, ...]:
    return tuple(weight for weight in model.weights if weight.expert is None)


def layer_experts(model: Architecture) -> int:
    """The parameters of all experts of one layer."""
    experts = model.decoder.experts
    return 3 * experts.count * experts.ffn * model.decoder.hidden if experts else 0


def largest_weight(model: Architecture) -> int:
    return max(weight.size for weight in _without_experts(model))


def _by_part(weights: Iterable[Weight], tp: int) -> tuple[int, int, int]:
    sizes = [(weight.name, math.prod(weight.shard_shape(tp))) for weight in weights]
    tower, projector, everything = (
        sum(size for name, size in sizes if name.startswith(part))
        for part in ("image_encoder.encoder.", "image_encoder.projector.", "")
    )
    return tower, projector, everything


@functools.lru_cache(4096)
def dense_sizes(model: Architecture, tp: int, stages: tuple[int, ...], stage: int) -> tuple[int, int, int]:
    """One rank's parameters outside the experts: of the tower, of the projector and all."""
    return _by_part(stage_weights(_without_experts(model), stages, stage).values(), tp)


_adapter_sizes: dict[tuple[Architecture, LoraSettings, bool, bool, int], dict[int | str, int]] = {}


def _adapters_by_layer(config: Config, model: Architecture) -> dict[int | str, int]:
    key = (model, config.lora, config.model.freeze_tower, config.model.freeze_projector, config.layout.tp)
    if key not in _adapter_sizes:
        sizes: dict[int | str, int] = {}
        for weight in adapters(model, config.lora, config.model):
            sizes[weight.stage] = sizes.get(weight.stage, 0) + math.prod(weight.shard_shape(config.layout.tp))
        _adapter_sizes[key] = sizes
    return _adapter_sizes[key]


def trainer_shard(config: Config, model: Architecture, stages: tuple[int, ...], stage: int) -> Shard:
    layout, settings = config.layout, config.model
    tower, projector, dense = dense_sizes(model, layout.tp, stages, stage)
    experts = stages[stage] * layer_experts(model) // layout.ep
    held = dense + experts
    if config.lora.rank:
        first, sizes = sum(stages[:stage]), _adapters_by_layer(config, model)
        places = [*range(first, first + stages[stage]), *(["first"] if stage == 0 else [])]
        dense, experts = sum(sizes.get(place, 0) for place in places), 0
        held += dense
    else:
        dense -= tower * settings.freeze_tower + projector * settings.freeze_projector
    # Optimizer state is shared out among the ranks that hold the same weights.
    copies = (
        (layout.dp * layout.cp, layout.ranks // (layout.pp * layout.ep)) if config.optimizer.distributed else (1, 1)
    )
    return Shard(held, dense + experts, -(-dense // copies[0]) + -(-experts // copies[1]))


def trained_parameters(config: Config, model: Architecture) -> int:
    if config.lora.rank:
        return sum(weight.size for weight in adapters(model, config.lora, config.model))
    tower, projector, _ = dense_sizes(model, 1, (model.decoder.layers,), 0)
    return model.parameters - tower * config.model.freeze_tower - projector * config.model.freeze_projector
