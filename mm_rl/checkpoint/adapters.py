"""Checkpoints that hold only LoRA adapters: finding their base, merging, and PEFT's format."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from mm_rl.checkpoint.run_format import AdapterRecord, RunCheckpoint
from mm_rl.checkpoint.source import WeightSource, open_tensors, write_tensors, wrong_shape
from mm_rl.config.files import user_path
from mm_rl.config.implied import SETTINGS_FILE, TENSOR_FILE, TENSOR_PREFIX
from mm_rl.config.settings.model import LoraSettings, ModelSettings
from mm_rl.errors import InputError
from mm_rl.files import write_json
from mm_rl.models.architecture import Architecture
from mm_rl.models.assets import find_folder
from mm_rl.models.lora import adapted_modules, adapters, adapters_of, factors, loaded_name
from mm_rl.models.weight_map import Weight


def base_digest(base: WeightSource, model: Architecture) -> str:
    """A hash of some rows of the first and last layer, which any training would have moved."""
    digest = hashlib.sha256()
    for weight in model.weights:
        if weight.stage in (0, model.decoder.layers - 1) and not weight.expert:
            for tensor in base.read(weight):
                digest.update(tensor[:4].float().numpy().tobytes())
    return digest.hexdigest()


def describe_adapters(
    lora: LoraSettings, settings: ModelSettings, run_folder: str, model: Architecture, base: WeightSource
) -> AdapterRecord:
    name = str(settings.weights)
    path, checkpoint = Path(name).expanduser(), Path(run_folder, "iter").expanduser()
    places = [os.path.relpath(path.resolve(), checkpoint.resolve()), str(path.resolve())] if path.is_dir() else [name]
    return AdapterRecord(
        rank=lora.rank,
        scale=lora.scale,
        modules=adapted_modules(model, lora, settings),
        base_places=places,
        base_digest=base_digest(base, model),
    )


def find_base(
    checkpoint: RunCheckpoint, model: Architecture, open_weights: Callable[[Path, Architecture], WeightSource]
) -> WeightSource:
    """The weights that a checkpoint's adapters adapt, from the first recorded place that still holds them."""
    record = checkpoint.manifest.adapters
    assert record is not None
    *_, name = record.base_places
    if Path(name).is_absolute():
        folders = [checkpoint.folder / place for place in record.base_places]
    else:
        folders = [find_folder(name, f"The base of {checkpoint.folder}", weights=True)]
    for folder in filter(Path.is_dir, folders):
        if base_digest(base := open_weights(folder, model), model) == record.base_digest:
            return base
    raise InputError(
        f"{checkpoint.folder} holds only adapters, and the weights that they adapt are no longer in {name}. "
        "Put them back, or use the merged model in the run's hf/."
    )


class MergedWeights(WeightSource):
    """The base and its adapters merged as the engine had them: in the run's precision, added in fp32."""

    def __init__(self, base: WeightSource, checkpoint: RunCheckpoint, model: Architecture) -> None:
        record = checkpoint.manifest.adapters
        assert record is not None
        self._base, self._checkpoint, self._scale = base, checkpoint, record.scale
        self._adapters = defaultdict(list)
        for adapter in adapters_of(model, record.modules, record.rank):
            self._adapters[adapter.base.name].append(adapter)

    def read(self, weight: Weight) -> list[Tensor]:
        dtype = getattr(torch, self._checkpoint.manifest.dtype)
        tensors = [tensor.to(dtype) for tensor in self._base.read(weight)]
        for adapter in self._adapters.get(weight.name, ()):
            (up,), (down,) = self._checkpoint.read(adapter.up), self._checkpoint.read(adapter.down)
            tensors[adapter.part] = (tensors[adapter.part] + self._scale * (up.float() @ down.float())).to(dtype)
        return tensors


class PeftAdapter(WeightSource):
    """The factors that a run starts from, in the folder that `lora_adapter_path` names."""

    def __init__(self, lora: LoraSettings, settings: ModelSettings, model: Architecture) -> None:
        folder = user_path(str(lora.adapter))
        self._path = folder / TENSOR_FILE
        shapes = {name: shape for weight in adapters(model, lora, settings) for name, shape in weight.hf.items()}
        published = {TENSOR_PREFIX + form: name for name in shapes for form in (name, loaded_name(name, model))}
        with open_tensors(self._path) as file:
            self._stored = {published.get(name, name): name for name in sorted(file.keys())}
            if unmatched := self._stored.keys() ^ shapes.keys():
                raise InputError(
                    f"The adapter in {folder} and the recipe adapt different modules, such as {min(unmatched)}. "
                    f"Remove {lora.key_of('targets')}, or load the model that the adapter was trained on."
                )
            for name, shape in shapes.items():
                if (found := file.get_slice(self._stored[name]).get_shape()) != list(shape):
                    raise wrong_shape(folder, name, found, shape)

    def read(self, weight: Weight) -> list[Tensor]:
        with open_tensors(self._path) as file:
            return [file.get_tensor(self._stored[name]) for name in weight.hf]


def write_peft_adapter(checkpoint: RunCheckpoint, model: Architecture, folder: Path) -> None:
    record = checkpoint.manifest.adapters
    assert record is not None
    tensors = {
        TENSOR_PREFIX + loaded_name(name, model): tensor.contiguous()
        for weight in factors(adapters_of(model, record.modules, record.rank))
        for name, tensor in zip(weight.hf, checkpoint.read(weight), strict=True)
    }
    write_tensors(tensors, folder / TENSOR_FILE)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": record.base_places[-1],
        "r": record.rank,
        "lora_alpha": record.scale * record.rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": [loaded_name(module, model) for module in record.modules],
    }
    write_json(folder / SETTINGS_FILE, settings)
