"""Whether a model can be split as a layout asks, and how its layers are assigned to the pipeline stages."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from mm_rl.config.model_file import SIZES, read_model_file
from mm_rl.config.placement import TrainLayout
from mm_rl.config.schema import Config
from mm_rl.config.settings.layout import LayoutSettings
from mm_rl.errors import InputError
from mm_rl.models.architecture import Architecture
from mm_rl.models.lora import adapted_modules, unadapted_parts
from mm_rl.planning.auxiliary import auxiliary_views
from mm_rl.planning.engine_cache import state_block


def split_layers(model: Architecture, stages: int, given: Sequence[int] | None, what: str) -> tuple[int, ...]:
    layers = model.decoder.layers
    if stages > layers:
        raise InputError(f"{stages} pipeline stages are more than the model's {layers} layers. Use fewer stages.")
    if given is None:
        # Later stages take the remainder, because the first also has the tower.
        return tuple((layers + stage) // stages for stage in range(stages))
    if len(given) != stages or sum(given) != layers or min(given) < 1:
        raise InputError(f"{what} is {list(given)}, but must be {stages} positive counts that sum to {layers} layers.")
    return tuple(given)


def stage_layers(layout: LayoutSettings | TrainLayout, model: Architecture) -> tuple[int, ...]:
    return split_layers(model, layout.pp, layout.stage_layers, LayoutSettings.key_of("stage_layers"))


def _undivided(model: Architecture, tp: int) -> Iterator[str]:
    decoder, tower = model.decoder, model.tower
    # Several ranks may share a key/value head, of whose weights each then holds a slice.
    shares_heads = tp % decoder.kv_heads == 0 and decoder.kv_heads * decoder.head_dim % tp == 0
    sizes = {
        "attention heads": decoder.heads,
        "key/value heads": tp if shares_heads else decoder.kv_heads,
        "hidden units": decoder.hidden,
        **({} if decoder.experts else {"MLP units": decoder.ffn}),
        **({"shared expert's MLP units": decoder.experts.shared_ffn} if decoder.experts else {}),
        **({"delta net key heads": decoder.delta_net.key_heads} if decoder.delta_net else {}),
        **({"tower heads": tower.heads, "tower MLP units": tower.ffn} if tower else {}),
    }
    return (f"{size} {name}" for name, size in sizes.items() if size % tp)


def check_tensor_parallel(model: Architecture, tp: int, what: str) -> None:
    if undivided := list(_undivided(model, tp)):
        possible = [n for n in range(1, model.decoder.heads + 1) if not any(_undivided(model, n))]
        raise InputError(f"{what} ({tp}) does not divide the model's {' or '.join(undivided)}. Choose from {possible}.")


def _size_of(model: Architecture, attribute: str) -> Any:
    """The size as a model file would write it; None where this family has no such size."""
    size: Any = model
    for name in attribute.split("."):
        size = getattr(size, name, None)
    return list(size) if isinstance(size, tuple) else size


def check_layout(config: Config, model: Architecture) -> None:
    """Checks the actor, and the critic and teachers, which are split over the same ranks."""
    others = auxiliary_views(config, model)
    if not model.decoder.experts and any(view.model.decoder.experts for view in others):
        config = config.changed({("layout", "ep"): 1})
    _check_model(config, model)
    for view in others:
        try:
            _check_model(view.config, view.model)
        except InputError as error:
            raise InputError(f"{view.title} has the actor's layout. {error}") from None


def _check_model(config: Config, model: Architecture) -> None:
    layout, settings = config.layout, config.model
    if settings.file:
        for name, size in read_model_file(settings.file).sizes.items():
            if size != (actual := _size_of(model, SIZES[name])):
                raise InputError(
                    f"{name} is {size} in the model file {settings.file}, but {actual} by the HF config. "
                    "Use this model's own file, or set model=null."
                )
    check_tensor_parallel(model, layout.tp, layout.key_of("tp"))
    check_tensor_parallel(model, layout.engine_tp, layout.key_of("engine_tp"))
    if problems := [*_context(config, model), *_experts(config, model), *_engine_step(config, model)]:
        raise InputError("\n".join(problems))
    stages = stage_layers(config.layout, model)
    chunked = settings.recompute == "full" and settings.recompute_method == "uniform"
    if chunked and any(count % settings.recompute_layers for count in stages):
        raise InputError(f"{settings.key_of('recompute_layers')} must divide each stage's layers {list(stages)}.")


def with_unadapted_parts_frozen(config: Config, model: Architecture) -> Config:
    adapted_modules(model, config.lora, config.model, config.layout.pp)
    return config.changed(
        {("model", name): on for name, on in unadapted_parts(model, config.lora, config.model).items()}
    )


def check_stored_experts(model: Architecture, tp: int, ep: int) -> None:
    """Checks the --tp and --ep of a conversion to a Megatron folder."""
    if problems := [*_expert_split(model, ep, "--ep"), *_expert_width(model, tp, "--tp")]:
        raise InputError("\n".join(problems))


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def heads_of_rank(model: Architecture, tp: int) -> dict[str, int]:
    """A TP rank's heads of each kind that context parallelism splits further."""
    net = model.decoder.delta_net
    return {"attention": model.decoder.heads // tp, **({"delta net key": net.key_heads // tp} if net else {})}


def _engine_step(config: Config, model: Architecture) -> Iterator[str]:
    width = 4 if config.engine_dtype == "float32" else 2
    block = state_block(model.decoder, config.layout.engine_tp, width, config.platform)
    if config.placement.rollout and (tokens := config.engine.max_batched_tokens) and tokens < block:
        yield (
            f"{config.engine.key_of('max_batched_tokens')} is {tokens}, but the engine reads this model's prompts in "
            f"blocks of up to {block} tokens. Raise it to that, or remove it."
        )


def _context(config: Config, model: Architecture) -> Iterator[str]:
    layout, by_kind = config.layout, heads_of_rank(model, config.layout.tp)
    for kind, heads in by_kind.items():
        if heads % layout.cp:
            yield (
                f"{layout.key_of('cp')} ({layout.cp}) does not divide the {heads} {kind} heads of a TP rank. "
                f"Choose from {_divisors(math.gcd(*by_kind.values()))}."
            )
    if layout.ranks % (layout.tp * layout.pp * layout.cp):
        yield (
            f"{layout.key_of('ranks')} ({layout.ranks}) must be a multiple of the tensor, pipeline and context "
            f"parallel sizes ({layout.tp} x {layout.pp} x {layout.cp})."
        )


def _expert_split(model: Architecture, ep: int, what: str) -> Iterator[str]:
    experts = model.decoder.experts
    if experts is None and ep > 1:
        yield f"{what} is {ep}, but the model has no experts. Set it to 1."
    elif experts and experts.count % ep:
        yield f"{what} ({ep}) does not divide the {experts.count} experts. Choose from {_divisors(experts.count)}."


def _expert_width(model: Architecture, tp: int, what: str) -> Iterator[str]:
    if (experts := model.decoder.experts) and experts.ffn % tp:
        yield f"{what} ({tp}) does not divide an expert's {experts.ffn} MLP units. Choose a size that does."


def _experts(config: Config, model: Architecture) -> Iterator[str]:
    layout, experts, replay = config.layout, model.decoder.experts, config.model.key_of("routing_replay")
    yield from _expert_split(model, layout.ep, layout.key_of("ep"))
    yield from _expert_split(model, layout.engine_ep, layout.key_of("engine_ep"))
    if experts is None:
        if config.model.routing_replay != "none":
            yield f"{replay} is {config.model.routing_replay}, but the model has no experts. Set it to none."
        for field, weight in zip(("balancing_weight", "z_loss_weight"), config.model.router_loss_weights, strict=True):
            if weight:
                yield f"{config.model.key_of(field)} is {weight}, but the model has no experts. Set it to 0."
        return
    # Experts are not split by TP, so any ranks of a stage can share them.
    if (stage := layout.ranks // layout.pp) % layout.ep:
        yield f"{layout.key_of('ep')} ({layout.ep}) must divide the {stage} ranks of a pipeline stage."
    if layout.tp > 1 and not layout.sequence_parallel:
        yield f"Experts with {layout.key_of('tp')} above 1 need {layout.key_of('sequence_parallel')}. Set it to true."
    if layout.engine_ep not in (1, layout.engine_tp):
        yield (
            f"{layout.key_of('engine_ep')} ({layout.engine_ep}) must be 1 or equal {layout.key_of('engine_tp')} "
            f"({layout.engine_tp}): the engine spreads experts over the ranks of one replica."
        )
    if layout.engine_ep == 1:
        yield from _expert_width(model, layout.engine_tp, layout.key_of("engine_tp"))
    if config.model.routing_replay == "trainer" and config.loss.rollout_as_old:
        yield (
            f"{replay} is trainer, but {config.loss.key_of('rollout_as_old')} skips the pass that would record the "
            "routes. Set it to engine."
        )
    if config.model.routing_replay == "engine" and (config.servers.addresses or config.servers.controlled):
        yield f"{replay} is engine, but routes are not taken from external servers. Set it to trainer."
    if config.model.routing_replay == "engine" and experts.top_k == 1:
        yield f"{replay} is engine, but with one expert a token, missing routes would go unnoticed. Set it to trainer."
    if config.model.routing_replay != "none" and experts.count > 256:
        yield f"{replay} stores an expert in a byte, and this model has {experts.count}. Set it to none."
