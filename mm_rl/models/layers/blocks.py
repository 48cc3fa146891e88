"""Megatron's transformer block with the platform's kernels."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.tensor_parallel.mappings import all_to_all
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from mm_rl.models.architecture import TransformerSpec
from mm_rl.models.layers.experts import ExpertLayer, ExpertMLP, Routing
from mm_rl.models.layers.parameters import empty_parameter
from mm_rl.models.layers.shared_heads import SharedHeadsQKV
from mm_rl.platform.attention import Segments
from mm_rl.platform.detect import current_platform
from mm_rl.platform.kernels import Kernels

_ACTIVATIONS = {
    "swiglu": nn.functional.silu,
    "geglu": nn.functional.gelu,
    "gelu_tanh": functools.partial(nn.functional.gelu, approximate="tanh"),
}


@dataclass(kw_only=True)
class AttentionMetadata(PackedSeqParams):
    """Travels with a micro-batch to each attention layer, also under pipelining and recompute.

    Megatron's own fields stay empty, so it sees one segment, and it is given no angles to rotate by.
    """

    segments: Segments
    by_layer: dict[int, Segments] = field(default_factory=dict)
    """Other segments for some layers, counted from 0."""
    rotation: tuple[Tensor, Tensor] | None = None
    context: ProcessGroup | None = None
    """The context-parallel group. The segments describe the tokens of all its ranks."""
    routing: Routing | None = None
    first_layer: int = 0
    """This stage's first layer, from which `routing` counts."""


def rotation_by(angles: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each token's angles [T, 1, 1, D] -> their cosines and sines, which all layers share."""
    return angles.cos().to(dtype).contiguous(), angles.sin().to(dtype).contiguous()


def own_tokens(length: int, group: ProcessGroup) -> slice:
    """The consecutive tokens that this rank holds under context parallelism."""
    return slice(length * group.rank() // group.size(), length * (group.rank() + 1) // group.size())


def to_own_heads(parts: Sequence[Tensor], group: ProcessGroup) -> Tensor:
    """Each [T / CP, its heads, ...] -> [T, this rank's heads of each in turn, ...]"""
    by_rank = [part.unflatten(1, (group.size(), -1)).transpose(0, 1) for part in parts]
    return all_to_all(group, torch.cat(by_rank, dim=2)).flatten(0, 1)


def _own_attention_heads(query: Tensor, key: Tensor, value: Tensor, group: ProcessGroup) -> tuple[Tensor, ...]:
    """[T / CP, heads, D] -> [T, heads / CP, D]. Ranks whose queries share a key/value head each get a copy."""
    ranks, kv_heads = group.size(), key.shape[1]
    if (copies := math.lcm(kv_heads, ranks) // kv_heads) > 1:
        key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
    received, heads = to_own_heads((query, key, value), group), [part.shape[1] // ranks for part in (query, key, value)]
    # Copies, or a kernel that keeps the queries alone would keep it all.
    return tuple(part.contiguous() for part in received.split(heads, dim=1))


def to_own_tokens(attended: Tensor, group: ProcessGroup) -> Tensor:
    """[T, heads / CP, D] -> [T / CP, heads, D]"""
    return all_to_all(group, attended.unflatten(0, (group.size(), -1))).transpose(0, 1).flatten(1, 2)


class _Attention(nn.Module):
    """Context parallelism is Ulysses: a rank exchanges all heads of its tokens for some heads of all tokens."""

    def __init__(self, config: TransformerConfig, layer_number: int, **_: Any) -> None:
        super().__init__()
        self._layer, self._rotary = layer_number - 1, config.kernels.rotary

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: AttentionMetadata, **__: Any
    ) -> Tensor:
        """[T, 1, heads, D] -> [T, 1, heads x D]"""
        if rotation := packed_seq_params.rotation:
            query, key = self._rotate(query, *rotation), self._rotate(key, *rotation)
        segments = packed_seq_params.by_layer.get(self._layer, packed_seq_params.segments)
        query, key, value = query.squeeze(1), key.squeeze(1), value.squeeze(1)
        if (context := packed_seq_params.context) is not None:
            query, key, value = _own_attention_heads(query, key, value, context)
        output = current_platform().attention(query, key, value, segments)
        if context is not None:
            output = to_own_tokens(output, context)
        return output.reshape(len(output), 1, -1)

    def _rotate(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """With fewer angles than a head has entries, only its first entries turn."""
        if (rest := heads.shape[-1] - cos.shape[-1]) == 0:
            return self._rotary(heads, cos, sin)
        turned, fixed = heads.split([cos.shape[-1], rest], -1)
        return torch.cat([self._rotary(turned, cos, sin), fixed], -1)


class _SwiGLU(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self._swiglu = config.kernels.swiglu

    def forward(self, gate_and_up: Tensor) -> Tensor:
        return self._swiglu(gate_and_up)


class Norm(nn.Module):
    """RMSNorm or LayerNorm. Megatron's own fallback without Apex refuses sequence parallelism."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.weight, self._eps, self._rms_norm = empty_parameter(config, hidden_size), eps, config.kernels.rms_norm
        self.bias = empty_parameter(config, hidden_size) if config.normalization == "LayerNorm" else None
        self._zero_centered = config.layernorm_zero_centered_gamma
        for parameter in self.parameters():
            # Makes Megatron sum these gradients over the TP ranks, which each saw a part of the sequence.
            vars(parameter)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden: Tensor) -> Tensor:
        if self._zero_centered:
            # In bf16, the sum would lose the weight's low bits.
            return self._rms_norm(hidden.float(), 1 + self.weight.float(), self._eps).to(hidden.dtype)
        if self.bias is None:
            return self._rms_norm(hidden, self.weight, self._eps)
        return nn.functional.layer_norm(hidden, self.weight.shape, self.weight, self.bias, self._eps)


def parallel_linear(kind: type, inputs: int, outputs: int, config: TransformerConfig, **options: bool) -> nn.Module:
    return kind(inputs, outputs, config=config, init_method=config.init_method, skip_bias_add=False, **options)


def transformer_config(
    spec: TransformerSpec, dtype: torch.dtype, kernels: Kernels, **options: Any
) -> TransformerConfig:
    config = TransformerConfig(
        num_layers=spec.layers,
        hidden_size=spec.hidden,
        ffn_hidden_size=spec.experts.ffn if spec.experts else spec.ffn,
        num_attention_heads=spec.heads,
        # With more ranks than key/value heads, `SharedHeadsQKV` gives each rank a copy of one.
        num_query_groups=max(spec.kv_heads, options.get("tensor_model_parallel_size", 1)),
        kv_channels=spec.head_dim,
        normalization="RMSNorm" if spec.norm == "rms" else "LayerNorm",
        layernorm_epsilon=spec.eps,
        gated_linear_unit=spec.gated,
        activation_func=_ACTIVATIONS[spec.activation],
        # Megatron's switch for taking the activation from the spec; it needs no Transformer Engine.
        use_te_activation_func=spec.activation == "swiglu",
        qk_layernorm=spec.qk_norm,
        layernorm_zero_centered_gamma=spec.zero_centered,
        attention_output_gate=spec.gated_attention,
        add_bias_linear=spec.bias,
        add_qkv_bias=spec.qkv_bias,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        # Every weight is loaded.
        perform_initialization=False,
        # Named, because MindSpeed replaces Megatron's defaults by its own.
        use_cpu_initialization=False,
        gradient_accumulation_fusion=False,
        bias_activation_fusion=False,
        **options,
    )
    # Not a field of a subclass, whose constructor MindSpeed would not wrap.
    config.kernels, config.kv_heads = kernels, spec.kv_heads
    return config


def block_spec(config: TransformerConfig, layers: int) -> TransformerBlockSubmodules:
    head_norm = Norm if config.qk_layernorm else None
    attention = SelfAttentionSubmodules(
        linear_qkv=SharedHeadsQKV if config.num_query_groups > config.kv_heads else ColumnParallelLinear,
        core_attention=_Attention,
        linear_proj=RowParallelLinear,
        q_layernorm=head_norm,
        k_layernorm=head_norm,
    )
    mlp = MLPSubmodules(linear_fc1=ColumnParallelLinear, activation_func=_SwiGLU, linear_fc2=RowParallelLinear)
    submodules = TransformerLayerSubmodules(
        input_layernorm=Norm,
        # The mask type is unused: each call's segments say whether it is causal.
        self_attention=ModuleSpec(SelfAttention, {"attn_mask_type": AttnMaskType.no_mask}, attention),
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=Norm,
        mlp=ExpertMLP if config.num_moe_experts else ModuleSpec(MLP, submodules=mlp),
        mlp_bda=get_bias_dropout_add,
    )
    layer = ModuleSpec(ExpertLayer if config.num_moe_experts else TransformerLayer, submodules=submodules)
    return TransformerBlockSubmodules([layer] * layers, layer_norm=Norm)


def tower_blocks(config: TransformerConfig, final_norm: bool) -> TransformerBlock:
    return TransformerBlock(config, block_spec(config, config.num_layers), post_layer_norm=final_norm)
