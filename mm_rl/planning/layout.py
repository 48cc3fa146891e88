"""Whether a model can be cut as a layout asks, and how its layers fall on the stages."""

from collections.abc import Iterator, Sequence
from typing import Any

from mm_rl.config.model_file import SIZES, read_model_file
from mm_rl.config.placement import TrainLayout
from mm_rl.config.schema import Config
from mm_rl.config.settings.layout import LayoutSettings
from mm_rl.errors import InputError
from mm_rl.models.architecture import Architecture
from mm_rl.models.lora import adapted_modules, unadapted_parts
from mm_rl.planning.parallel_limits import check_parallel_limits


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


def _undivided(model: Architecture, tp: int, copies_kv_heads: bool) -> Iterator[str]:
    decoder, tower = model.decoder, model.tower
    sizes = {
        "attention heads": decoder.heads,
        "key/value heads": tp if copies_kv_heads and tp % decoder.kv_heads == 0 else decoder.kv_heads,
        "hidden units": decoder.hidden,
        **({} if decoder.experts else {"MLP units": decoder.ffn}),
        **({"tower heads": tower.heads, "tower MLP units": tower.ffn} if tower else {}),
    }
    return (f"{size} {name}" for name, size in sizes.items() if size % tp)


def check_tensor_parallel(model: Architecture, tp: int, what: str, copies_kv_heads: bool = False) -> None:
    if undivided := list(_undivided(model, tp, copies_kv_heads)):
        possible = [n for n in range(1, model.decoder.heads + 1) if not any(_undivided(model, n, copies_kv_heads))]
        raise InputError(f"{what} ({tp}) does not divide the model's {' or '.join(undivided)}. Choose from {possible}.")


def _size_of(model: Architecture, attribute: str) -> Any:
    """As a model file would write it; None where this family has no such size."""
    size: Any = model
    for name in attribute.split("."):
        size = getattr(size, name, None)
    return list(size) if isinstance(size, tuple) else size


def check_layout(config: Config, model: Architecture) -> None:
    layout, settings = config.layout, config.model
    if settings.file:
        for name, size in read_model_file(settings.file).sizes.items():
            if size != (actual := _size_of(model, SIZES[name])):
                raise InputError(
                    f"{name} is {size} in the model file {settings.file}, but {actual} by the HF config. "
                    "Use this model's own file, or set model=null."
                )
    check_tensor_parallel(model, layout.tp, layout.key_of("tp"))
    check_tensor_parallel(model, layout.engine_tp, layout.key_of("engine_tp"), copies_kv_heads=True)
    check_parallel_limits(config, model)
    stages = stage_layers(config.layout, model)
    chunked = settings.recompute == "full" and settings.recompute_method == "uniform"
    if chunked and any(count % settings.recompute_layers for count in stages):
        raise InputError(f"{settings.key_of('recompute_layers')} must divide each stage's layers {list(stages)}.")


def with_unadapted_parts_frozen(config: Config, model: Architecture) -> Config:
    adapted_modules(model, config.lora, config.model, config.layout.pp)
    return config.changed(
        {("model", name): on for name, on in unadapted_parts(model, config.lora, config.model).items()}
    )
