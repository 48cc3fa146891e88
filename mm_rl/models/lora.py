"""LoRA adapters as further entries of the weight map, named and shaped as PEFT has them."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from mm_rl.config.settings.model import LoraSettings, ModelSettings
from mm_rl.errors import InputError
from mm_rl.models.architecture import Architecture
from mm_rl.models.weight_map import Weight

ALL_LINEAR = "all-linear"
_TOWER, _PROJECTOR = "image_encoder.encoder.", "image_encoder.projector."


@dataclass(frozen=True)
class Adapter:
    """The adapter of one HF module. Where Megatron fuses several, each keeps its own."""

    base: Weight
    part: int
    """Its place among the base's HF tensors."""
    down: Weight
    """A [rank, inputs]"""
    up: Weight
    """B [outputs, rank]"""


def _linear_modules(model: Architecture) -> dict[str, Weight]:
    """The linear layers by published name, without experts and routers: transformers holds them as bare parameters."""
    return {
        name.removesuffix(".weight"): weight
        for weight in model.weights
        if weight.axis is not None and not weight.is_vocabulary and weight.expert is None
        for name, shape in weight.hf.items()
        if len(shape) == 2
    }


def loaded_name(module: str, model: Architecture) -> str:
    """A module's name in a loaded transformers model, by which PEFT knows it."""
    loaded = {published: prefix for prefix, published in model.hf_renames.items()}
    published = max((start for start in loaded if module.startswith(start)), key=len, default="")
    return loaded.get(published, "") + module.removeprefix(published)


def adapted_modules(model: Architecture, lora: LoraSettings, settings: ModelSettings, stages: int = 1) -> list[str]:
    """The published names of the modules that the recipe adapts."""
    if lora.adapter and not lora.rank:
        raise InputError(f"{lora.key_of('adapter')}: {lora.adapter} is not a folder. Correct the path.")
    if not lora.rank:
        return []
    frozen = (_TOWER,) * settings.freeze_tower + (_PROJECTOR,) * settings.freeze_projector
    linear = {name: weight for name, weight in _linear_modules(model).items() if not weight.name.startswith(frozen)}
    key, chosen = lora.key_of("targets"), set[str]()
    loaded = {name: f".{loaded_name(name, model)}" for name in linear}
    for target in lora.targets:
        # An adapter saved under an older transformers has the published names.
        matches = {name for name in linear if name == target or loaded[name].endswith(f".{target}")}
        if not matches and target != ALL_LINEAR:
            ends = sorted({name.rpartition(".")[2] for name in linear})
            raise InputError(f"{key} names {target}, which is no linear layer that may train. Choose from {ends}.")
        chosen |= matches or linear.keys()
    if stages > 1 and not any(linear[name].stage == model.decoder.layers - 1 for name in chosen):
        raise InputError(f"{key} leaves a pipeline stage with nothing to train. Name a layer of the decoder too.")
    return [name for name in linear if name in chosen]


def adapters_of(model: Architecture, modules: Collection[str], rank: int) -> list[Adapter]:
    found, wanted = [], set(modules)
    for module, base in _linear_modules(model).items():
        if module in wanted:
            name = f"{module}.weight"
            part, (outputs, inputs), layer = list(base.hf).index(name), base.hf[name], base.name.removesuffix(".weight")
            down = Weight(f"{layer}.lora_A.{part}", {f"{module}.lora_A.weight": (rank, inputs)}, stage=base.stage)
            up = Weight(f"{layer}.lora_B.{part}", {f"{module}.lora_B.weight": (outputs, rank)}, stage=base.stage)
            # The factor on the base's split side is split alike, and each rank has all of the other.
            if base.axis == 0:
                up = replace(up, axis=0, head_groups=base.head_groups if len(base.hf) == 1 else 0)
                up = replace(up, sections=() if part else base.sections)
            else:
                down = replace(down, axis=1)
            found.append(Adapter(base, part, down, up))
    return found


def factors(adapters: Collection[Adapter]) -> tuple[Weight, ...]:
    return tuple(weight for adapter in adapters for weight in (adapter.down, adapter.up))


def adapters(model: Architecture, lora: LoraSettings, settings: ModelSettings) -> tuple[Weight, ...]:
    """The weights that a LoRA recipe trains."""
    return factors(adapters_of(model, adapted_modules(model, lora, settings), lora.rank))


def unadapted_parts(model: Architecture, lora: LoraSettings, settings: ModelSettings) -> dict[str, bool]:
    """The freeze switches of a LoRA run, so that the features of a tower without adapters are computed once."""
    if not (lora.rank or lora.adapter):
        return {}
    names = [weight.name for weight in adapters(model, lora, settings)]
    parts = {"freeze_tower": _TOWER, "freeze_projector": _PROJECTOR}
    return {field: not any(name.startswith(part) for name in names) for field, part in parts.items()}
