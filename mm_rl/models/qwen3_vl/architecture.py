"""Qwen3-VL: its sizes, weight map and interleaved rotary axes. Images and their positions are Qwen2.5-VL's."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from mm_rl.models.architecture import TransformerSpec, require, rope_settings
from mm_rl.models.qwen2_5_vl.architecture import QwenVL, video_tokens
from mm_rl.models.text import Qwen3, Qwen3Moe
from mm_rl.models.weight_map import TOWER_LAYERS, LayerNames, Weight, linear

_TOWER_NAMES = LayerNames(
    attention_norm="norm1",
    qkv=("attn.qkv",),
    attention_out="attn.proj",
    mlp_norm="norm2",
    mlp_in=("mlp.linear_fc1",),
    mlp_out="mlp.linear_fc2",
)
_VISUAL = "model.visual"


@dataclass(frozen=True)
class Qwen3VL(QwenVL):
    table_side: int
    """The side of the square table of learned positions, which is resampled to each image's patches."""

    image_encoder: ClassVar[str] = "mm_rl.models.qwen3_vl.tower:Qwen3VLImageEncoder"

    @classmethod
    def read_decoder(cls, text: Mapping[str, Any]) -> TransformerSpec:
        return Qwen3.read_decoder(text)

    @classmethod
    def from_hf(cls, config: Mapping[str, Any]) -> Self:
        text, vision = config["text_config"], config["vision_config"]
        decoder, rope = cls.read_decoder(text), rope_settings(text)
        require(vision, hidden_act="gelu_pytorch_tanh", out_hidden_size=decoder.hidden, in_channels=3)
        # transformers interleaves whatever the config says, and vLLM only if it says so.
        if not rope["mrope_interleaved"]:
            raise ValueError("mrope_interleaved is false, and only true is supported")
        section, rotated = tuple(rope["mrope_section"]), int(decoder.head_dim * rope.get("partial_rotary_factor", 1))
        if len(section) != 3 or 2 * sum(section) != rotated:
            raise ValueError(f"mrope_section is {list(section)}, but must be three counts that sum to {rotated // 2}")
        heads, hidden, depth = vision.get("num_heads", 16), vision.get("hidden_size", 1152), vision.get("depth", 27)
        deepstack = tuple(vision.get("deepstack_visual_indexes", (8, 16, 24)))
        if list(deepstack) != sorted(set(deepstack) & set(range(depth))) or len(deepstack) > decoder.layers:
            raise ValueError(
                f"deepstack_visual_indexes is {list(deepstack)}, but must be rising indexes of the tower's {depth} "
                f"blocks, at most one for each of the decoder's {decoder.layers} layers"
            )
        table = vision.get("num_position_embeddings", 2304)
        if math.isqrt(table) ** 2 != table:
            raise ValueError(f"num_position_embeddings is {table}, which is not a square")
        image_token = config.get("image_token_id", 151655)
        return cls(
            decoder=decoder,
            tower=TransformerSpec(
                layers=depth,
                hidden=hidden,
                ffn=vision.get("intermediate_size", 4304),
                heads=heads,
                kv_heads=heads,
                head_dim=hidden // heads,
                eps=1e-6,
                qkv_bias=True,
                bias=True,
                norm="layer",
                activation="gelu_tanh",
            ),
            vocabulary=text["vocab_size"],
            # transformers fills in true under text_config, also for a model that is not tied.
            tied=bool(config.get("tie_word_embeddings")),
            rope_theta=rope["rope_theta"],
            mrope_section=section,
            patch=vision.get("patch_size", 16),
            merge=vision.get("spatial_merge_size", 2),
            image_token_id=image_token,
            banned_ids=(image_token, config.get("video_token_id", 151656), config.get("vision_start_token_id", 151652)),
            frames=vision.get("temporal_patch_size", 2),
            video=video_tokens(config, default_patch=16, timestamps=True),
            table_side=math.isqrt(table),
            deepstack=deepstack,
        )

    @property
    def rotary_axes(self) -> tuple[int, ...]:
        """Time, row and column take turns, and time has the frequencies that are left."""
        section = self.mrope_section
        return tuple(index % 3 if index // 3 < section[index % 3] else 0 for index in range(sum(section)))

    def list_weights(self) -> Iterator[Weight]:
        tower = self.tower
        kernel = (tower.hidden, 3, self.frames, self.patch, self.patch)
        for name, shape in (("patch_embed.proj.weight", kernel), ("patch_embed.proj.bias", kernel[:1])):
            yield Weight(f"image_encoder.encoder.{name}", {f"{_VISUAL}.{name}": shape})
        table = {f"{_VISUAL}.pos_embed.weight": (self.table_side**2, tower.hidden)}
        yield Weight("image_encoder.encoder.position_embedding.weight", table)
        for index in range(tower.layers):
            yield from tower.layer_weights(f"{TOWER_LAYERS}{index}", f"{_VISUAL}.blocks.{index}", _TOWER_NAMES)
        yield from self._merger_weights("merger", tower.hidden)
        for level in range(len(self.deepstack)):
            yield from self._merger_weights(f"deepstack_merger_list.{level}", tower.hidden * self.merge**2)
        yield from self.decoder.decoder_weights("model.language_model", self.vocabulary, self.tied)

    def _merger_weights(self, merger: str, normed: int) -> Iterator[Weight]:
        name, hf, merged = f"image_encoder.projector.{merger}", f"{_VISUAL}.{merger}", self.tower.hidden * self.merge**2
        for kind in ("weight", "bias"):
            yield Weight(f"{name}.layernorm.{kind}", {f"{hf}.norm.{kind}": (normed,)})
        for axis, (layer, rows) in enumerate((("linear_fc1", merged), ("linear_fc2", self.decoder.hidden))):
            yield from linear(f"{name}.encoder.{layer}", {f"{hf}.{layer}": rows}, merged, axis, bias=True)


class Qwen3VLMoe(Qwen3VL):
    hf_experts = "fused_transposed"

    @classmethod
    def read_decoder(cls, text: Mapping[str, Any]) -> TransformerSpec:
        # transformers renormalises whatever the config says, and vLLM needs the entry.
        if not text["norm_topk_prob"]:
            raise ValueError("norm_topk_prob is false, and only true is supported")
        if text["hidden_size"] in (text["moe_intermediate_size"], 2 * text["moe_intermediate_size"]):
            raise ValueError(
                "hidden_size is one or two times moe_intermediate_size. transformers tells the experts' layout by "
                "their shapes, and would load an export of this model wrongly"
            )
        return Qwen3Moe.read_decoder(text)
