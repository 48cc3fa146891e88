"""Idefics3: its sizes and weight map."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from mm_rl.config.settings.data import DataSettings
from mm_rl.models.architecture import Architecture, TransformerSpec, require, rope_settings
from mm_rl.models.weight_map import TOWER_LAYERS, LayerNames, Weight, linear

if TYPE_CHECKING:
    from mm_rl.data.image_format import ImageFormat

_TOWER_NAMES = LayerNames(
    attention_norm="layer_norm1",
    attention_out="self_attn.out_proj",
    mlp_norm="layer_norm2",
    mlp_in=("mlp.fc1",),
    mlp_out="mlp.fc2",
)


@dataclass(frozen=True)
class Idefics3(Architecture):
    tower: TransformerSpec
    image_side: int

    image_encoder: ClassVar[str] = "mm_rl.models.idefics3.tower:Idefics3ImageEncoder"

    @classmethod
    def from_hf(cls, config: Mapping[str, Any]) -> Self:
        text, vision = config["text_config"], config["vision_config"]
        require(text, model_type="llama")
        require(vision, hidden_act="gelu_pytorch_tanh")
        decoder = TransformerSpec.llama_like({"num_attention_heads": 32, "rms_norm_eps": 1e-6, **text}, qkv_bias=False)
        heads, hidden = vision.get("num_attention_heads", 16), vision.get("hidden_size", 1152)
        return cls(
            decoder=decoder,
            tower=TransformerSpec(
                layers=vision.get("num_hidden_layers", 12),
                hidden=hidden,
                ffn=vision.get("intermediate_size", 3072),
                heads=heads,
                kv_heads=heads,
                head_dim=hidden // heads,
                eps=vision.get("layer_norm_eps", 1e-6),
                qkv_bias=True,
                bias=True,
                norm="layer",
                activation="gelu_tanh",
            ),
            vocabulary=text["vocab_size"],
            tied=bool(config.get("tie_word_embeddings")),
            rope_theta=rope_settings(text).get("rope_theta", 10_000.0),
            mrope_section=(decoder.head_dim // 2, 0, 0),
            patch=vision.get("patch_size", 32),
            image_token_id=config["image_token_id"],
            banned_ids=(config["image_token_id"],),
            image_side=vision.get("image_size", 224),
            merge=config.get("scale_factor", 2),
        )

    def list_weights(self) -> Iterator[Weight]:
        tower, hf = self.tower, "model.vision_model"
        for name, shape in (
            ("patch_embedding.weight", (tower.hidden, 3, self.patch, self.patch)),
            ("patch_embedding.bias", (tower.hidden,)),
            ("position_embedding.weight", ((self.image_side // self.patch) ** 2, tower.hidden)),
        ):
            yield Weight(f"image_encoder.encoder.{name}", {f"{hf}.embeddings.{name}": shape})
        for index in range(tower.layers):
            yield from tower.layer_weights(f"{TOWER_LAYERS}{index}", f"{hf}.encoder.layers.{index}", _TOWER_NAMES)
        yield from tower.norm_weights("image_encoder.encoder.blocks.final_layernorm", f"{hf}.post_layernorm")
        rows, columns = {"model.connector.modality_projection.proj": self.decoder.hidden}, tower.hidden * self.merge**2
        yield from linear("image_encoder.projector.linear", rows, columns, axis=0, bias=False)
        yield from self.decoder.decoder_weights("model.text_model", self.vocabulary, self.tied)

    def image_format(self, processor: Any, settings: DataSettings) -> "ImageFormat":
        from mm_rl.models.idefics3.images import Idefics3Images

        return Idefics3Images(self, self.image_side, processor, settings)
