"""How many parameters one rank holds, and how many of them it trains."""

import functools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from mm_rl.config.schema import Config
from mm_rl.config.settings.model import LoraSettings, ModelSettings
from mm_rl.models.architecture import Architecture
from mm_rl.models.lora import adapters
from mm_rl.models.weight_map import Weight, stage_weights
from mm_rl.planning.auxiliary import critic_view
from mm_rl.planning.layout import stage_layers


@dataclass(frozen=True)
class Shard:
    held: int
    trained: int
    optimized: int
    """The parameters whose optimizer state is on this rank."""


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


@functools.lru_cache(64)
def _adapters_by_layer(model: Architecture, lora: LoraSettings, settings: ModelSettings, tp: int) -> Counter[int | str]:
    sizes = Counter[int | str]()
    for weight in adapters(model, lora, settings):
        sizes[weight.stage] += math.prod(weight.shard_shape(tp))
    return sizes


def trainer_shard(config: Config, model: Architecture, stages: tuple[int, ...], stage: int) -> Shard:
    layout, settings = config.layout, config.model
    tower, projector, dense = dense_sizes(model, layout.tp, stages, stage)
    experts = stages[stage] * layer_experts(model) // layout.ep
    held = dense + experts
    if config.lora.rank:
        first, sizes = sum(stages[:stage]), _adapters_by_layer(model, config.lora, settings, layout.tp)
        places = [*range(first, first + stages[stage]), *(["first"] if stage == 0 else [])]
        dense, experts = sum(sizes[place] for place in places), 0
        held += dense
    else:
        dense -= tower * settings.freeze_tower + projector * settings.freeze_projector
    # Optimizer state is sharded over the ranks that hold the same weights.
    copies = (
        (layout.dp * layout.cp, layout.ranks // (layout.pp * layout.ep)) if config.optimizer.distributed else (1, 1)
    )
    return Shard(held, dense + experts, -(-dense // copies[0]) + -(-experts // copies[1]))


def shards(config: Config, model: Architecture) -> list[Shard]:
    """One model's shard on each stage."""
    stages = stage_layers(config.layout, model)
    return [trainer_shard(config, model, stages, stage) for stage in range(len(stages))]


def critic_shards(config: Config, actor: Architecture) -> list[Shard]:
    """The critic's shard on each stage, which is empty without a critic."""
    if (critic := critic_view(config, actor)) is None:
        return [Shard(0, 0, 0)] * config.layout.pp
    *earlier, last = shards(critic.config, critic.model)
    layout, hidden = config.layout, critic.model.decoder.hidden
    # The value head takes the place of the output layer, unless that is this stage's embedding.
    output_layer = -(-critic.model.vocabulary // layout.tp) * hidden * (critic.model.untied or layout.pp > 1)
    change, copies = hidden + 1 - output_layer, layout.dp * layout.cp if config.optimizer.distributed else 1
    return [*earlier, Shard(last.held + change, last.trained + change, last.optimized + change // copies)]


def trained_parameters(config: Config, model: Architecture) -> int:
    if config.lora.rank:
        return sum(weight.size for weight in adapters(model, config.lora, config.model))
    tower, projector, _ = dense_sizes(model, 1, (model.decoder.layers,), 0)
    return model.parameters - tower * config.model.freeze_tower - projector * config.model.freeze_projector
