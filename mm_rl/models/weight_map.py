"""The table between HF tensors and Megatron shards. It drives loading, conversion, export and sync."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor

DECODER_LAYERS = "text_decoder.decoder.layers."
TOWER_LAYERS = "image_encoder.encoder.blocks.layers."
EMBEDDING = "text_decoder.embedding.word_embeddings.weight"
OUTPUT_LAYER = "text_decoder.output_layer.weight"
HF_HEAD = "lm_head.weight"
EXPERTS = ".mlp.experts.local_experts."

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Weight:
    """One Megatron parameter, and the HF tensors that it is made of."""

    name: str
    """Megatron's name, with the layer's index in the whole model."""
    hf: Mapping[str, Shape]
    """Several tensors are fused along dimension 0."""
    axis: int | None = None
    """The dimension that TP splits; None where each rank has a copy."""
    head_groups: int = 0
    """For attention: Megatron keeps each key/value head next to its query heads."""
    stage: int | Literal["first", "last"] = "first"
    """A decoder layer's index, or an end of the pipeline."""
    expert: int | None = None
    """Its index among all of the layer's experts. One rank of an EP group holds it, unsplit by TP."""
    sections: tuple[int, ...] = ()
    """The rows of the parts that the first HF tensor itself is fused from. TP splits each of them."""

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.hf.values())

    @property
    def is_vocabulary(self) -> bool:
        """Whether this is the embedding or the output layer, which get zero rows until TP divides them."""
        return self.name in (EMBEDDING, OUTPUT_LAYER)

    def sections_of(self, hf_name: str) -> tuple[int, ...]:
        """The rows of the parts of an HF tensor that TP splits one by one."""
        return self._first_parts if hf_name == next(iter(self.hf)) else self.hf[hf_name][:1]

    def splits_heads(self, tp: int) -> bool:
        """Whether TP exceeds the key/value heads. A rank then has its queries, and a slice of a key and a value."""
        return 0 < self.head_groups < tp

    def parts(self, span: slice) -> Iterator[tuple["Weight", slice, slice]]:
        """The stored weights in a range of the flattened parameter, each with its own range and its place in `span`."""
        yield self, span, slice(None)

    def shard_shape(self, tp: int) -> Shape:
        shapes = list(self.hf.values())
        shape = [sum(shape[0] for shape in shapes), *shapes[0][1:]]
        if self.axis is not None:
            shape[self.axis] = -(-shape[self.axis] // tp)
        return tuple(shape)

    def shard(self, tensors: Sequence["Tensor"], rank: int, tp: int) -> "Tensor":
        """A TP rank's parameter from the HF tensors. May be a view of them."""
        import torch

        if self.axis is None:
            return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))
        if self.is_vocabulary:
            rows = self.shard_shape(tp)[0]
            own = tensors[0][rank * rows : (rank + 1) * rows]
            return own if len(own) == rows else torch.cat([own, own.new_zeros(rows - len(own), own.shape[1])])
        parts = [*tensors[0].split(list(self._first_parts)), *tensors[1:]]
        parts = [part.chunk(tp, self.axis)[rank] for part in parts]
        if len(parts) == 1:
            return parts[0]
        groups = self.head_groups // tp or 1
        return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1).flatten(0, 1)

    def unshard(self, shards: Sequence["Tensor"]) -> list["Tensor"]:
        """The HF tensors from all TP ranks' parameters."""
        import torch

        rows = [shape[0] for shape in self.hf.values()]
        if self.axis is None:
            return list(shards[0].split(rows))
        whole = torch.cat(list(shards), self.axis) if len(shards) > 1 else shards[0]
        rows, fused = [*self._first_parts, *rows[1:]], len(self._first_parts)
        if len(rows) == 1:
            return [whole[: rows[0]]]
        groups = max(self.head_groups, len(shards))
        parts = whole.unflatten(0, (groups, -1)).split([count // groups for count in rows], dim=1)
        flat = [part.flatten(0, 1) for part in parts]
        return [torch.cat(flat[:fused]), *flat[fused:]] if fused > 1 else flat

    @property
    def _first_parts(self) -> tuple[int, ...]:
        rows, is_qkv = next(iter(self.hf.values()))[0], self.head_groups and len(self.hf) == 1
        return self.sections or ((rows // 3,) * 3 if is_qkv else (rows,))


@dataclass(frozen=True)
class Stack(Weight):
    """The trainer's parameter for one matrix of all its experts in a layer. Files and the sync have them apart."""

    members: tuple[Weight, ...] = ()

    def parts(self, span: slice) -> Iterator[tuple[Weight, slice, slice]]:
        size = self.members[0].size
        start, stop, _ = span.indices(size * len(self.members))
        for index in range(start // size, -(-stop // size)):
            first, last = max(start, index * size), min(stop, (index + 1) * size)
            own = slice(first - index * size, last - index * size)
            yield self.members[index], own, slice(first - start, last - start)

    def shard_shape(self, tp: int) -> Shape:
        return len(self.members), *self.members[0].shard_shape(tp)


def place_in_stack(name: str) -> tuple[str, int]:
    """An expert's weight, by its name on a stage -> the name of its stack, and its index there"""
    layer, _, rest = name.partition(EXPERTS)
    index, matrix, _ = rest.split(".")
    return f"{layer}.mlp.experts.{matrix}", int(index)


def stacked(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """A stage's weights by the names of the trainer's parameters, in which the experts are stacked."""
    parameters = {name: weight for name, weight in weights.items() if weight.expert is None}
    members: dict[str, list[Weight]] = {}
    for name, weight in weights.items():
        if weight.expert is not None:
            members.setdefault(place_in_stack(name)[0], []).append(weight)
    for name, own in members.items():
        hf = {hf_name: shape for weight in own for hf_name, shape in weight.hf.items()}
        parameters[name] = Stack(own[0].name, hf, stage=own[0].stage, expert=own[0].expert, members=tuple(own))
    return parameters


def linear(
    name: str, hf_rows: Mapping[str, int], columns: int, axis: int, bias: bool, head_groups: int = 0
) -> Iterator[Weight]:
    """A column-parallel (axis 0) or row-parallel (axis 1) layer."""
    yield Weight(f"{name}.weight", {f"{hf}.weight": (rows, columns) for hf, rows in hf_rows.items()}, axis, head_groups)
    if bias:
        shapes = {f"{hf}.bias": (rows,) for hf, rows in hf_rows.items()}
        yield Weight(f"{name}.bias", shapes, 0 if axis == 0 else None, head_groups)


@dataclass(frozen=True)
class LayerNames:
    """The HF names within one transformer layer; the defaults are Llama's and Qwen2's."""

    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: str = "mlp.down_proj"


def stage_weights(
    weights: Sequence[Weight], stage_layers: Sequence[int], stage: int, experts: range | None = None
) -> dict[str, Weight]:
    """A pipeline stage's weights by their names there, where layers and `experts` (default: all) count from 0."""
    first_layer, is_last = sum(stage_layers[:stage]), stage == len(stage_layers) - 1
    own = {}
    for weight in weights:
        if isinstance(weight.stage, str):
            if is_last if weight.stage == "last" else stage == 0:
                own[weight.name] = weight
        elif 0 <= (local := weight.stage - first_layer) < stage_layers[stage]:
            name = weight.name.replace(f"{DECODER_LAYERS}{weight.stage}.", f"{DECODER_LAYERS}{local}.")
            if weight.expert is None or experts is None:
                own[name] = weight
            elif weight.expert in experts:
                own[name.replace(f"{EXPERTS}{weight.expert}.", f"{EXPERTS}{weight.expert - experts.start}.")] = weight
    if is_last and OUTPUT_LAYER not in own and EMBEDDING not in own:
        # Tied embeddings: the last stage holds a second copy.
        own[OUTPUT_LAYER] = next(weight for weight in weights if weight.name == EMBEDDING)
    return own
