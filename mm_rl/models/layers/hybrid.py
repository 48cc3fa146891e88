"""A decoder whose layers are of two kinds: attention with a gated output, and the gated delta net."""

from dataclasses import replace
from typing import Any

import torch
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor

from mm_rl.models.architecture import TransformerSpec
from mm_rl.models.layers.delta_net import GatedDeltaNet


class GatedAttention(SelfAttention):
    """Each head's gate follows its query, as in the HF tensor, so the weight map and LoRA need not regroup them."""

    def get_query_key_value_tensors(self, hidden: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        """-> query, key, value and gate, each [T, 1, its heads, D]"""
        shape = self.num_query_groups_per_partition, -1, self.hidden_size_per_attention_head
        heads = self.linear_qkv(hidden)[0].unflatten(2, shape)
        gated, key, value = (part.flatten(2, 3) for part in heads.split([heads.shape[3] - 2, 1, 1], 3))
        query, gate = gated.unflatten(2, (-1, 2)).unbind(3)
        return self.q_layernorm(query), self.k_layernorm(key), value, gate

    def _apply_output_gate(self, attended: Tensor, gate: Tensor) -> Tensor:
        # Megatron's would compile itself for each new length.
        return attended * torch.sigmoid(gate).flatten(2)


def with_layer_kinds(
    block: TransformerBlockSubmodules, decoder: TransformerSpec, first_layer: int
) -> TransformerBlockSubmodules:
    """A stage's layers, each with its own kind of attention."""

    def of_kind(layer: ModuleSpec, index: int) -> ModuleSpec:
        attention = layer.submodules.self_attention
        if decoder.delta_net and index in decoder.delta_net.layers:
            attention = ModuleSpec(GatedDeltaNet, {"sizes": decoder.delta_net})
        elif decoder.gated_attention:
            attention = replace(attention, module=GatedAttention)
        return replace(layer, submodules=replace(layer.submodules, self_attention=attention))

    return replace(block, layer_specs=[of_kind(layer, n) for n, layer in enumerate(block.layer_specs, first_layer)])
