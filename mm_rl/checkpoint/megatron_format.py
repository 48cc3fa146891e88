"""MindSpeed-MM's Megatron folders: `release/mp_rank_TT[_PPP]/model_optim_rng.pt`."""

import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from mm_rl.checkpoint.source import TIED_ROWS, WeightSource, check_names, check_tied, wrong_shape
from mm_rl.checkpoint.torch_files import StoredTensor, read_torch_file
from mm_rl.errors import InputError
from mm_rl.models.architecture import Architecture
from mm_rl.models.weight_map import DECODER_LAYERS, EMBEDDING, OUTPUT_LAYER, TOWER_LAYERS, Weight, stage_weights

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
            latest = (folder / TRACKER).read_text("utf-8-sig", errors="replace").strip()
            if latest != "release" and not latest.isdecimal():
                raise InputError(f"{folder / TRACKER} holds {latest[:40]!r}. Write `release` or an iteration into it.")
            folder /= f"iter_{int(latest):07d}" if latest.isdecimal() else latest
        found = [re.fullmatch(r"mp_rank_(\d+)(?:_(\d+))?", path.name) for path in folder.glob("mp_rank_*")]
        places = [(int(match[1]), int(match[2] or 0)) for match in found if match]
        if not places:
            raise InputError(f"{folder} has no mp_rank_* folders. Check {TRACKER} beside it.")
        tp, pp = (max(numbers) + 1 for numbers in zip(*places, strict=True))

        ranks = []
        for rank in range(tp):
            stages = [_read_chunks(folder / _rank_folder(rank, stage, pp) / _FILE) for stage in range(pp)]
            ranks.append(_with_global_names(stages))
            tied_copy = {OUTPUT_LAYER} if model.tied else set()
            check_names(folder, ranks[-1].keys() - tied_copy, (weight.name for weight in model.weights))
        self._shards = {
            weight.name: _distinct_shards(weight, [own[weight.name] for own in ranks], folder)
            for weight in model.weights
        }
        if model.tied and OUTPUT_LAYER in ranks[0]:
            check_tied(folder, *(ranks[0][name].first_rows(TIED_ROWS).load() for name in (EMBEDDING, OUTPUT_LAYER)))

    def read(self, weight: Weight) -> list[Tensor]:
        return weight.unshard([shard.load() for shard in self._shards[weight.name]])

    def read_shard(self, weight: Weight, rank: int, tp: int) -> Tensor:
        shards = self._shards[weight.name]
        return shards[rank].load() if len(shards) == tp else super().read_shard(weight, rank, tp)


def _distinct_shards(weight: Weight, shards: list[StoredTensor], folder: Path) -> list[StoredTensor]:
    """A tower may be split fewer ways than the decoder, with its shards repeated."""
    tp = len(shards)
    # Never the decoder: there, a shard of a whole tensor's shape means a wider model.
    for ways in range(1, tp + 1) if weight.name.startswith("image_encoder.") else [tp]:
        if tp % ways == 0 and all(shard.shape == weight.shard_shape(ways) for shard in shards):
            return shards[:ways]
    found = next(shard.shape for shard in shards if shard.shape != weight.shard_shape(tp))
    cause = wrong_shape(folder, weight.name, found, weight.shard_shape(tp))
    raise InputError(f"{cause} If they were split over more than {tp} TP ranks, restore the other mp_rank_* folders.")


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
