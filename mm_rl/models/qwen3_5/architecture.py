"""Qwen3.5: gated delta net layers beside gated attention, behind Qwen3-VL's tower without DeepStack."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

from mm_rl.models.architecture import TransformerSpec, require, rope_settings
from mm_rl.models.delta_net import DeltaNet
from mm_rl.models.qwen3_vl.architecture import Qwen3VL
from mm_rl.models.text import Qwen3Moe

_KINDS = _DELTA_NET, _ATTENTION = "linear_attention", "full_attention"


def _delta_net(text: Mapping[str, Any]) -> DeltaNet:
    layers, interval = text["num_hidden_layers"], text.get("full_attention_interval", 4)
    kinds = text.get("layer_types") or [_DELTA_NET if (n + 1) % interval else _ATTENTION for n in range(layers)]
    if len(kinds) != layers or set(kinds) != set(_KINDS):
        raise ValueError(f"layer_types must name one of {_KINDS} for each of the {layers} layers, and hold both")
    key_heads, value_heads = text["linear_num_key_heads"], text["linear_num_value_heads"]
    if value_heads % key_heads:
        raise ValueError(f"linear_num_value_heads is {value_heads}, which is no multiple of the {key_heads} key heads")
    return DeltaNet(
        layers=tuple(index for index, kind in enumerate(kinds) if kind == _DELTA_NET),
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=text["linear_key_head_dim"],
        value_dim=text["linear_value_head_dim"],
        taps=text["linear_conv_kernel_dim"],
    )


class Qwen35(Qwen3VL):
    hf_renames: ClassVar[Mapping[str, str]] = {
        "model.language_model.visual.": "model.visual.",
        "model.visual.": "model.visual.",
    }
    hf_unused = ("mtp.",)

    @classmethod
    def read_decoder(cls, text: Mapping[str, Any]) -> TransformerSpec:
        # vLLM reads these three, and transformers does not.
        require(text, attn_output_gate=True, layer_scale=False)
        if text.get("output_gate_type") != "swish":
            require(text, output_gate_type="silu")
        decoder = cls.read_mlp({"head_dim": 256, **text})
        return replace(decoder, qk_norm=True, zero_centered=True, gated_attention=True, delta_net=_delta_net(text))

    @classmethod
    def read_mlp(cls, text: Mapping[str, Any]) -> TransformerSpec:
        return TransformerSpec.llama_like(text, qkv_bias=False)

    @classmethod
    def from_hf(cls, config: Mapping[str, Any]) -> Self:
        text, vision = config["text_config"], config["vision_config"]
        require(vision, deepstack_visual_indexes=[])
        rope = {"partial_rotary_factor": text.get("partial_rotary_factor", 0.25)} | rope_settings(text)
        tokens = {"image_token_id": 248056, "video_token_id": 248057, "vision_start_token_id": 248053}
        tokens["vision_end_token_id"] = 248054
        parts = {
            "text_config": {**text, "rope_scaling": None, "rope_parameters": rope},
            "vision_config": {**vision, "deepstack_visual_indexes": []},
        }
        return super().from_hf({**tokens, **config, **parts})


class Qwen35Moe(Qwen35):
    hf_experts = "fused"

    @classmethod
    def read_mlp(cls, text: Mapping[str, Any]) -> TransformerSpec:
        require(text, norm_topk_prob=True)
        shared = text["shared_expert_intermediate_size"]
        if shared <= 0:
            raise ValueError(f"shared_expert_intermediate_size is {shared}, but the model must have a shared expert")
        decoder = Qwen3Moe.read_decoder({**text, "intermediate_size": shared, "norm_topk_prob": True})
        assert decoder.experts
        return replace(decoder, experts=replace(decoder.experts, shared_ffn=shared))
