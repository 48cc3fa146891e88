"""Conversion between formats and layouts. Needs no device and no process group."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from torch import Tensor

from mm_rl.checkpoint.companions import copy_companions
from mm_rl.checkpoint.formats import open_weights
from mm_rl.checkpoint.hf_format import write_hf_weights
from mm_rl.checkpoint.megatron_format import write_megatron_weights
from mm_rl.checkpoint.source import WeightSource
from mm_rl.files import write_json
from mm_rl.models.architecture import Architecture
from mm_rl.models.assets import Assets
from mm_rl.models.families import read_json

Advance = Callable[[float], None]
"""Is told how many more parameters are done."""


def hf_tensors(
    source: WeightSource, model: Architecture, advance: Advance = lambda _: None
) -> Iterator[tuple[str, Tensor]]:
    for weight in model.weights:
        yield from zip(weight.hf, source.read(weight), strict=True)
        advance(weight.size)


def write_hf(weights: Path, assets: Assets, folder: Path, advance: Advance = lambda _: None) -> None:
    model = assets.architecture
    write_hf_weights(hf_tensors(open_weights(weights, model), model, advance), folder)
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
