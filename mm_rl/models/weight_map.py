"""The table between HF tensors and Megatron shards. It drives loading, conversion, export and sync."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor

    from mm_rl.models.architecture import Experts, TransformerSpec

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

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.hf.values())

    @property
    def is_vocabulary(self) -> bool:
        """These are padded with zero rows until TP divides them."""
        return self.name in (EMBEDDING, OUTPUT_LAYER)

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
        parts = tensors[0].chunk(3) if self._hf_fuses_qkv else tensors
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
        rows = [rows[0] // 3] * 3 if self._hf_fuses_qkv else rows
        if len(rows) == 1:
            return [whole[: rows[0]]]
        groups = self.head_groups or len(shards)
        parts = whole.unflatten(0, (groups, -1)).split([count // groups for count in rows], dim=1)
        flat = [part.flatten(0, 1) for part in parts]
        return [torch.cat(flat)] if self._hf_fuses_qkv else flat

    @property
    def _hf_fuses_qkv(self) -> bool:
        return bool(self.head_groups) and len(self.hf) == 1


def linear(
    name: str, hf_rows: Mapping[str, int], columns: int, axis: int, bias: bool, head_groups: int = 0
) -> Iterator[Weight]:
    """A column-parallel (axis 0) or row-parallel (axis 1) layer."""
    yield Weight(f"{name}.weight", {f"{hf}.weight": (rows, columns) for hf, rows in hf_rows.items()}, axis, head_groups)
    if bias:
        shapes = {f"{hf}.bias": (rows,) for hf, rows in hf_rows.items()}
        yield Weight(f"{name}.bias", shapes, 0 if axis == 0 else None, head_groups)


def norm(name: str, hf: str, stack: "TransformerSpec") -> Iterator[Weight]:
    for kind in ("weight",) if stack.norm == "rms" else ("weight", "bias"):
        yield Weight(f"{name}.{kind}", {f"{hf}.{kind}": (stack.hidden,)})


@dataclass(frozen=True)
class LayerNames:
    """The HF names within one transformer layer; the defaults are Llama's and Qwen2's."""

    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: str = "mlp.down_proj"


def layer(name: str, hf: str, stack: "TransformerSpec", names: LayerNames) -> Iterator[Weight]:
    queries, keys, hidden = stack.heads * stack.head_dim, stack.kv_heads * stack.head_dim, stack.hidden
    qkv_rows = (queries, keys, keys) if len(names.qkv) == 3 else (queries + 2 * keys,)
    qkv = {f"{hf}.{part}": rows for part, rows in zip(names.qkv, qkv_rows, strict=True)}
    attention_out = {f"{hf}.{names.attention_out}": hidden}
    yield from norm(f"{name}.input_layernorm", f"{hf}.{names.attention_norm}", stack)
    yield from linear(f"{name}.self_attention.linear_qkv", qkv, hidden, 0, stack.qkv_bias, stack.kv_heads)
    yield from linear(f"{name}.self_attention.linear_proj", attention_out, queries, 1, stack.bias)
    for part in "qk" if stack.qk_norm else "":
        shapes = {f"{hf}.self_attn.{part}_norm.weight": (stack.head_dim,)}
        yield Weight(f"{name}.self_attention.{part}_layernorm.weight", shapes)
    yield from norm(f"{name}.pre_mlp_layernorm", f"{hf}.{names.mlp_norm}", stack)
    if stack.experts:
        yield from _experts(name, hf, stack.experts, hidden)
        return
    mlp_in, mlp_out = {f"{hf}.{part}": stack.ffn for part in names.mlp_in}, {f"{hf}.{names.mlp_out}": hidden}
    yield from linear(f"{name}.mlp.linear_fc1", mlp_in, hidden, 0, stack.bias)
    yield from linear(f"{name}.mlp.linear_fc2", mlp_out, stack.ffn, 1, stack.bias)


def _experts(name: str, hf: str, experts: "Experts", hidden: int) -> Iterator[Weight]:
    yield Weight(f"{name}.mlp.router.weight", {f"{hf}.mlp.gate.weight": (experts.count, hidden)})
    for index in range(experts.count):
        own, theirs = f"{name}{EXPERTS}{index}", f"{hf}.mlp.experts.{index}"
        gate_and_up = {f"{theirs}.{part}_proj.weight": (experts.ffn, hidden) for part in ("gate", "up")}
        yield Weight(f"{own}.linear_fc1.weight", gate_and_up, expert=index)
        yield Weight(f"{own}.linear_fc2.weight", {f"{theirs}.down_proj.weight": (hidden, experts.ffn)}, expert=index)


def decoder(hf: str, stack: "TransformerSpec", vocabulary: int, tied: bool, head: str = HF_HEAD) -> Iterator[Weight]:
    yield Weight(EMBEDDING, {f"{hf}.embed_tokens.weight": (vocabulary, stack.hidden)}, axis=0)
    for index in range(stack.layers):
        for weight in layer(f"{DECODER_LAYERS}{index}", f"{hf}.layers.{index}", stack, LayerNames()):
            yield replace(weight, stage=index)
    for weight in norm("text_decoder.decoder.final_layernorm", f"{hf}.norm", stack):
        yield replace(weight, stage="last")
    if not tied:
        yield Weight(OUTPUT_LAYER, {head: (vocabulary, stack.hidden)}, axis=0, stage="last")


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
