"""MindSpeed-MM's Megatron folders: `release/mp_rank_TT[_PPP]/model_optim_rng.pt`."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from mm_rl.checkpoint.source import WeightSource, check_names, wrong_shape
from mm_rl.checkpoint.torch_files import StoredTensor, read_torch_file
from mm_rl.errors import InputError
from mm_rl.models.architecture import Architecture
from mm_rl.models.weight_map import DECODER_LAYERS, OUTPUT_LAYER, TOWER_LAYERS, Weight, stage_weights

TRACKER, _FILE = "latest_checkpointed_iteration.txt", "model_optim_rng.pt"
_LAYER = re.compile(rf"({re.escape(DECODER_LAYERS)}|{re.escape(TOWER_LAYERS)})(\d+)(\..+)")
# Transformer Engine's layers hold their norms.
_FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}


def _rank_folder(rank: int, stage: int, stages: int) -> str:
    return f"mp_rank_{rank:02d}" + (f"_{stage:03d}" if stages > 1 else "")


def _read_chunks(path: Path) -> list[dict[str, StoredTensor]]:
    """One state per virtual stage."""
    content = read_torch_file(path)
    keys = [key for key in ("model", *(f"model{n}" for n in range(64))) if isinstance(content, dict) and key in content]
    if not keys or not all(isinstance(content[key], dict) for key in keys):
        raise InputError(f"{path} has no `model` entry, so it is not a Megatron checkpoint.")
    return [
        {
            name: value
            for name, value in content[key].items()
            if isinstance(value, StoredTensor) and "_extra_state" not in name
        }
        for key in keys
    ]


def _with_global_names(stages: Sequence[list[dict[str, StoredTensor]]]) -> dict[str, StoredTensor]:
    """One TP rank's tensors. The files do not record their layout: layers count from 0 in each chunk."""
    tensors, before = {}, dict.fromkeys((DECODER_LAYERS, TOWER_LAYERS), 0)
    for chunk in itertools.chain.from_iterable(itertools.zip_longest(*stages, fillvalue={})):
        counts = dict.fromkeys(before, 0)
        for name, tensor in chunk.items():
            if match := _LAYER.fullmatch(name):
                stack, index, rest = match[1], int(match[2]), match[3]
                for fused, plain in _FUSED_NORMS.items():
                    rest = rest.replace(fused, plain)
                name, counts[stack] = f"{stack}{before[stack] + index}{rest}", max(counts[stack], index + 1)
            tensors[name] = tensor
        before = {stack: before[stack] + counts[stack] for stack in before}
    return tensors


class MegatronWeights(WeightSource):
    def __init__(self, folder: Path, model: Architecture) -> None:
        if (folder / TRACKER).exists():
            latest = (folder / TRACKER).read_text(errors="replace").strip()
            folder /= f"iter_{int(latest):07d}" if latest.isdecimal() else "release"
        found = [re.fullmatch(r"mp_rank_(\d+)(?:_(\d+))?", path.name) for path in folder.glob("mp_rank_*")]
        places = [(int(match[1]), int(match[2] or 0)) for match in found if match]
        if not places:
            raise InputError(f"{folder} has no mp_rank_* folders. Check {TRACKER} beside it.")
        tp, pp = (max(numbers) + 1 for numbers in zip(*places, strict=True))

        stored: dict[str, list[StoredTensor]] = defaultdict(list)
        for rank in range(tp):
            stages = [_read_chunks(folder / _rank_folder(rank, stage, pp) / _FILE) for stage in range(pp)]
            for name, tensor in _with_global_names(stages).items():
                stored[name].append(tensor)
        if model.tied:
            stored.pop(OUTPUT_LAYER, None)
        check_names(folder, stored, (weight.name for weight in model.weights))
        self._shards = {weight.name: _distinct_shards(weight, stored[weight.name], folder) for weight in model.weights}

    def read(self, weight: Weight) -> list[Tensor]:
        return weight.unshard([shard.load() for shard in self._shards[weight.name]])


def _distinct_shards(weight: Weight, shards: list[StoredTensor], folder: Path) -> list[StoredTensor]:
    """A tower may be split fewer ways than the decoder, with its shards repeated."""
    for ways in range(1, len(shards) + 1):
        if all(shard.shape == weight.shard_shape(ways) for shard in shards):
            return shards[:ways]
    raise wrong_shape(folder, weight.name, shards[0].shape, weight.shard_shape(len(shards)))


def write_megatron_weights(
    source: WeightSource,
    model: Architecture,
    folder: Path,
    tp: int,
    stage_layers: Sequence[int],
    advance: Callable[[float], None],
) -> None:
    """Holds one output file's tensors at a time. `advance` is told of parameters written."""
    for stage, rank in itertools.product(range(len(stage_layers)), range(tp)):
        state = {}
        for name, weight in stage_weights(model.weights, stage_layers, stage).items():
            # A copy, because torch.save writes the whole storage of a view.
            state[name] = source.read_shard(weight, rank, tp).clone(memory_format=torch.contiguous_format)
            advance(weight.size / tp)
        path = folder / "release" / _rank_folder(rank, stage, len(stage_layers)) / _FILE
        path.parent.mkdir(parents=True)
        try:
            torch.save({"model": state, "checkpoint_version": 3.0}, path)
        except RuntimeError as error:
            raise OSError(f"{path}: {error}") from None
    (folder / TRACKER).write_text("release")
