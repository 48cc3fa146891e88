"""MindSpeed-MM's Megatron folders: `release/mp_rank_TT[_PPP][_EEE]/model_optim_rng.pt`."""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from mm_rl.checkpoint.source import TIED_ROWS, WeightSource, check_names, check_tied, wrong_shape
from mm_rl.checkpoint.torch_files import StoredTensor, read_torch_file
from mm_rl.errors import InputError
from mm_rl.models.architecture import Architecture
from mm_rl.models.weight_map import (
    DECODER_LAYERS,
    EMBEDDING,
    EXPERTS,
    OUTPUT_LAYER,
    TOWER_LAYERS,
    Weight,
    stage_weights,
)

TRACKER, _FILE = "latest_checkpointed_iteration.txt", "model_optim_rng.pt"
_LAYER = re.compile(rf"({re.escape(DECODER_LAYERS)}|{re.escape(TOWER_LAYERS)})(\d+)(\..+)")
_EXPERT = re.compile(rf"(?<={re.escape(EXPERTS)})\d+")
# Transformer Engine's layers hold their norms.
_FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}


def _rank_folder(rank: int, stage: int, stages: int, part: int, ep: int) -> str:
    return f"mp_rank_{rank:02d}" + (f"_{stage:03d}" if stages > 1 else "") + (f"_{part:03d}" if ep > 1 else "")


def _as_stored(weight: Weight) -> Weight:
    """The weight as Megatron files hold it: TP splits an expert there, whereas the actor keeps it whole."""
    return weight if weight.expert is None else replace(weight, axis=0 if ".linear_fc1." in weight.name else 1)


def _read_chunks(path: Path) -> list[dict[str, StoredTensor]]:
    """A rank's file as one state per virtual stage."""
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


def _layout(folder: Path, model: Architecture) -> tuple[int, int, int]:
    """The TP, PP and EP sizes. Whether a folder's second number is a stage or an EP rank shows only in its file."""
    found = [re.fullmatch(r"mp_rank_(\d+)(?:_(\d+))?(?:_(\d+))?", path.name) for path in folder.glob("mp_rank_*")]
    if not (matches := [match for match in found if match]):
        raise InputError(f"{folder} has no mp_rank_* folders. Check {TRACKER} beside it.")
    tp, second, third = (max(int(match[place] or 0) for match in matches) + 1 for place in (1, 2, 3))
    if model.decoder.experts and not matches[0][3]:
        names = _read_chunks(folder / matches[0][0] / _FILE)[0]
        if len({match[0] for match in map(_EXPERT.search, names) if match}) < model.decoder.experts.count:
            return tp, 1, second
    return tp, second, third


def _with_global_names(stages: Sequence[list[dict[str, StoredTensor]]], first_expert: int) -> dict[str, StoredTensor]:
    """One TP and EP rank's tensors. Layers and experts count from 0 in each chunk."""
    tensors, before = {}, dict.fromkeys((DECODER_LAYERS, TOWER_LAYERS), 0)
    for chunk in itertools.chain.from_iterable(itertools.zip_longest(*stages, fillvalue={})):
        counts = dict.fromkeys(before, 0)
        for name, tensor in chunk.items():
            if match := _LAYER.fullmatch(name):
                prefix, index, rest = match[1], int(match[2]), match[3]
                for fused, plain in _FUSED_NORMS.items():
                    rest = rest.replace(fused, plain)
                rest = _EXPERT.sub(lambda local: str(first_expert + int(local[0])), rest)
                name, counts[prefix] = f"{prefix}{before[prefix] + index}{rest}", max(counts[prefix], index + 1)
            tensors[name] = tensor
        before = {prefix: before[prefix] + counts[prefix] for prefix in before}
    return tensors


class MegatronWeights(WeightSource):
    def __init__(self, folder: Path, model: Architecture) -> None:
        if (folder / TRACKER).exists():
            latest = (folder / TRACKER).read_text("utf-8-sig", errors="replace").strip()
            if latest != "release" and not latest.isdecimal():
                raise InputError(f"{folder / TRACKER} holds {latest[:40]!r}. Write `release` or an iteration into it.")
            folder /= f"iter_{int(latest):07d}" if latest.isdecimal() else latest
        tp, pp, ep = _layout(folder, model)
        ranks: list[dict[str, StoredTensor]] = [{} for _ in range(tp)]
        for rank, tensors in enumerate(ranks):
            for part in range(ep):
                stages = [_read_chunks(folder / _rank_folder(rank, stage, pp, part, ep) / _FILE) for stage in range(pp)]
                tensors |= _with_global_names(stages, model.decoder.own_experts(part, ep).start)
            tied_copy = {OUTPUT_LAYER} if model.tied else set()
            check_names(folder, tensors.keys() - tied_copy, (weight.name for weight in model.weights))
        self._shards = {
            weight.name: _distinct_shards(_as_stored(weight), [own[weight.name] for own in ranks], folder)
            for weight in model.weights
        }
        if model.tied and OUTPUT_LAYER in ranks[0]:
            check_tied(folder, *(ranks[0][name].first_rows(TIED_ROWS).load() for name in (EMBEDDING, OUTPUT_LAYER)))

    def read(self, weight: Weight) -> list[Tensor]:
        shards = [shard.load() for shard in self._shards[weight.name]]
        return _as_stored(weight).unshard([torch.cat(shards)] if weight.splits_heads(len(shards)) else shards)

    def read_shard(self, weight: Weight, rank: int, tp: int) -> Tensor:
        shards = self._shards[weight.name]
        as_asked = len(shards) == tp and weight.expert is None and not weight.splits_heads(tp)
        return shards[rank].load() if as_asked else super().read_shard(weight, rank, tp)


def _distinct_shards(weight: Weight, shards: list[StoredTensor], folder: Path) -> list[StoredTensor]:
    """The shards without repeats. A tower that is split fewer ways than the decoder repeats its shards."""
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
    ep: int = 1,
) -> None:
    """Write a Megatron folder, one file's tensors at a time. `advance` gets the numbers of parameters written."""
    for stage, rank, part in itertools.product(range(len(stage_layers)), range(tp), range(ep)):
        state = {}
        experts = model.decoder.own_experts(part, ep)
        for name, weight in stage_weights(model.weights, stage_layers, stage, experts).items():
            if weight.splits_heads(tp):
                # Megatron cuts the whole fused tensor evenly, whereas the actor keeps each rank's queries whole.
                shard = source.read_shard(weight, 0, 1).chunk(tp)[rank]
            elif weight.expert is None:
                shard = source.read_shard(weight, rank, tp)
            else:
                shard = _as_stored(weight).shard(source.read(weight), rank, tp)
            # A copy, because torch.save writes the whole storage of a view.
            state[name] = shard.clone(memory_format=torch.contiguous_format)
            advance(weight.size / tp / (ep if weight.expert is None else 1))
        path = folder / "release" / _rank_folder(rank, stage, len(stage_layers), part, ep) / _FILE
        path.parent.mkdir(parents=True)
        try:
            torch.save({"model": state, "checkpoint_version": 3.0}, path)
        except RuntimeError as error:
            raise OSError(f"{path}: {error}") from None
    (folder / TRACKER).write_text("release")
