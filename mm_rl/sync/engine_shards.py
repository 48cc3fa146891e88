"""What each parameter of an engine rank must hold: which parts of which HF tensors, in which order.

This follows from the weight map and the parameters' shapes, and not from vLLM's loaders, which it is there to check.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mm_rl.errors import SelfCheckError
from mm_rl.models.architecture import Architecture
from mm_rl.models.weight_map import Weight

_EXPERT = re.compile(r"(.+\.experts)\.\d+\.(gate|up|down)_proj\.weight")

Index = tuple[slice, ...]


@dataclass(frozen=True)
class EngineShard:
    parts: dict[str, list[Index]]
    """By HF name. Joined along dimension 0, they are the parameter, but for a vocabulary's rows of padding."""
    dtype: torch.dtype
    expert_columns: int | None = None
    """For stacked experts: the columns of their matrices."""

    def joined(self, tensors: dict[str, Tensor]) -> Tensor:
        """The HF tensors -> the matrix that the parameter must be"""
        pieces = [tensors[name][index] for name, indices in self.parts.items() for index in indices]
        whole = (torch.cat(pieces) if len(pieces) > 1 else pieces[0]).to(self.dtype)
        return whole.flatten(1) if whole.ndim > 1 else whole

    def readings(self, parameter: Tensor) -> list[Tensor]:
        """The parameter with the columns of `joined`. Ascend transposes experts, which square ones do not show."""
        if self.expert_columns is None:
            return [parameter.flatten(1) if parameter.ndim > 1 else parameter]
        return [stack for stack in (parameter, parameter.mT) if stack.shape[2] == self.expert_columns]


def engine_shards(model: Any, architecture: Architecture, rank: int, tp: int) -> dict[str, EngineShard]:
    """By the names of the parameters of vLLM's `model`, on one of a replica's TP ranks."""
    held = dict(model.named_parameters())
    sources: dict[str, dict[str, Weight]] = defaultdict(dict)
    for weight in architecture.weights:
        for name in weight.hf:
            if (target := _engine_name(name, model, held)) not in held:
                raise SelfCheckError(f"The engine has no place for {name}.")
            sources[target][name] = weight
    shards = {}
    for target, weights in sources.items():
        parameter, layer = held[target], model.get_submodule(target.rpartition(".")[0])
        if next(iter(weights.values())).expert is None:
            shards[target] = EngineShard(_dense_parts(weights, parameter, layer, rank, tp), parameter.dtype)
        else:
            shards[target] = _expert_shard(weights, parameter, rank, tp)
    return shards


def _engine_name(name: str, model: Any, known: dict[str, Tensor]) -> str:
    if mapper := getattr(model, "hf_to_vllm_mapper", None):
        (name,) = mapper.apply_list([name])
    if expert := _EXPERT.fullmatch(name):
        return f"{expert[1]}.{'w2' if expert[2] == 'down' else 'w13'}_weight"
    candidates = [
        name.replace(f".{part}.", f".{fused}.")
        for fused, parts in model.packed_modules_mapping.items()
        for part in parts
    ]
    return next((candidate for candidate in (name, *candidates) if candidate in known), name)


def _cut(sections: Sequence[int], axis: int, rank: int, ranks: int) -> list[Index]:
    """A rank's part of each of a tensor's consecutive sections along `axis`."""
    return [
        (*[slice(None)] * axis, slice(start + size * rank // ranks, start + size * (rank + 1) // ranks))
        for start, size in zip(itertools.accumulate(sections, initial=0), sections, strict=False)
    ]


def _dense_parts(
    weights: dict[str, Weight], parameter: Tensor, layer: Any, rank: int, tp: int
) -> dict[str, list[Index]]:
    is_whole = parameter.numel() == sum(math.prod(weight.hf[name]) for name, weight in weights.items())
    parts: dict[str, list[Index]] = {}
    for name, weight in weights.items():
        shape = weight.hf[name]
        if is_whole:
            parts[name] = [(slice(None),)]
        elif weight.is_vocabulary:
            parts[name] = _cut([tp * len(parameter)], 0, rank, tp)
        elif parameter.shape[1:].numel() != math.prod(shape[1:]):
            parts[name] = _cut(shape[1:2], 1, rank, tp)
        else:
            # With more TP ranks than key/value heads, several ranks hold the same head.
            copies = getattr(layer, "num_kv_head_replicas", 1) if ".k_proj." in name or ".v_proj." in name else 1
            parts[name] = _cut(weight.sections_of(name), 0, rank // copies, tp // copies)
    return parts


def _expert_shard(weights: dict[str, Weight], parameter: Tensor, rank: int, tp: int) -> EngineShard:
    """A rank has some whole experts, or a slice of each."""
    last_name, last = next(reversed(weights.items()))
    assert last.expert is not None
    count, shape, axis = len(parameter), last.hf[last_name], int(".down_proj." in last_name)
    first, ranks = (0, tp) if count == last.expert + 1 else (rank * count, 1)
    cut, own = _cut([shape[axis]], axis, rank % ranks, ranks), range(first, first + count)
    parts = {name: cut for name, weight in weights.items() if weight.expert in own}
    return EngineShard(parts, parameter.dtype, expert_columns=shape[1] // (ranks if axis else 1))
