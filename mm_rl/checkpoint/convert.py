"""Writing weights in another format or layout, with their config and tokenizer. Needs no device or process group."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from mm_rl.checkpoint.formats import open_weights
from mm_rl.checkpoint.fused_experts import with_published_experts
from mm_rl.checkpoint.hf_format import INDEX, write_hf_weights
from mm_rl.checkpoint.megatron_format import write_megatron_weights
from mm_rl.checkpoint.run_format import MANIFEST
from mm_rl.checkpoint.source import WeightSource
from mm_rl.config.settings.model import ModelSettings
from mm_rl.config.settings.rollout import SamplingSettings
from mm_rl.data.prompts import PromptEncoder
from mm_rl.files import write_json
from mm_rl.models.architecture import Architecture
from mm_rl.models.assets import ASSET_PATTERNS, Assets
from mm_rl.models.families import read_json

EXPORT_RECORD = "mm_rl_export.json"


def copy_companions(assets: Assets, folder: Path) -> None:
    """Copy the files that go with weights: config, tokenizer, processor, chat template and sampling settings."""
    for pattern in ASSET_PATTERNS:
        for path in assets.tokenizer_folder.glob(pattern):
            if path.name not in (INDEX, MANIFEST, EXPORT_RECORD):
                shutil.copyfile(path, folder / path.name)
    shutil.copyfile(assets.config_folder / "config.json", folder / "config.json")


def record_training_settings(
    folder: Path, model: ModelSettings, sampling: SamplingSettings, assets: Assets, encoder: PromptEncoder
) -> None:
    """Make stock tools scale images and sample as the run did."""
    model_config = read_json(folder / "config.json")
    for part in (model_config, model_config.get("text_config") or {}, model_config.get("vision_config") or {}):
        for name in ("dtype", "torch_dtype"):
            if name in part:
                part[name] = "bfloat16" if model.bf16 else "float32"
    write_json(folder / "config.json", model_config)

    scaling = encoder.image_format.processor_settings()
    if (path := folder / "preprocessor_config.json").exists():
        write_json(path, read_json(path) | scaling)
    if (path := folder / "processor_config.json").exists() and "image_processor" in (content := read_json(path)):
        write_json(path, content | {"image_processor": content["image_processor"] | scaling})

    path = folder / "generation_config.json"
    generation: dict[str, Any] = read_json(path) if path.exists() else {}
    generation.pop("_from_model_config", None)
    generation |= {
        "do_sample": True,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": max(sampling.top_k, 0),
        "min_p": sampling.min_p or None,
        "repetition_penalty": 1.0,
        "max_new_tokens": sampling.max_tokens,
        "suppress_tokens": list(assets.architecture.banned_ids),
        "eos_token_id": assets.stop_token_ids(encoder.tokenizer.eos_token_id),
    }
    write_json(path, generation)


Advance = Callable[[float], None]
"""A callback that gets the number of further parameters written."""


def hf_tensors(
    source: WeightSource, model: Architecture, advance: Advance = lambda _: None
) -> Iterator[tuple[str, Tensor]]:
    for weight in model.weights:
        yield from zip(weight.hf, source.read(weight), strict=True)
        advance(weight.size)


def write_hf(weights: Path, assets: Assets, folder: Path, advance: Advance = lambda _: None) -> None:
    model = assets.architecture
    write_hf_weights(with_published_experts(hf_tensors(open_weights(weights, model), model, advance), model), folder)
    copy_companions(assets, folder)
    config = read_json(folder / "config.json")
    if config.get("tie_word_embeddings") != model.tied:
        # transformers 5 does not look in text_config, where version 4 wrote this, and takes Mistral3 for tied.
        write_json(folder / "config.json", config | {"tie_word_embeddings": model.tied})


def write_megatron(
    weights: Path,
    assets: Assets,
    folder: Path,
    tp: int,
    stage_layers: Sequence[int],
    advance: Advance = lambda _: None,
    ep: int = 1,
) -> None:
    model = assets.architecture
    write_megatron_weights(open_weights(weights, model), model, folder, tp, stage_layers, advance, ep)
    copy_companions(assets, folder)
