"""Mistral3: its sizes and weight map."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from mm_rl.config.settings.data import DataSettings
from mm_rl.models.architecture import Architecture, TransformerSpec, require, rope_settings
from mm_rl.models.weight_map import TOWER_LAYERS, LayerNames, Weight, linear

if TYPE_CHECKING:
    from mm_rl.data.image_format import ImageFormat

_TOWER_NAMES = LayerNames(
    attention_norm="attention_norm",
    qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    attention_out="attention.o_proj",
    mlp_norm="ffn_norm",
    mlp_in=("feed_forward.gate_proj", "feed_forward.up_proj"),
    mlp_out="feed_forward.down_proj",
)


@dataclass(frozen=True)
class Mistral3(Architecture):
    tower: TransformerSpec
    tower_rope_theta: float
    longest_side: int
    """In pixels."""
    projector_bias: bool

    image_encoder: ClassVar[str] = "mm_rl.models.mistral3.tower:Mistral3ImageEncoder"
    hf_head: ClassVar[str] = "language_model.lm_head.weight"
    hf_renames: ClassVar[Mapping[str, str]] = {
        "model.language_model.model.": "language_model.model.",
        "model.language_model.": "language_model.model.",
        "model.vision_tower.": "vision_tower.",
        "model.multi_modal_projector.": "multi_modal_projector.",
        "lm_head.": "language_model.lm_head.",
    }

    @classmethod
    def from_hf(cls, config: Mapping[str, Any]) -> Self:
        text, vision = config["text_config"], config["vision_config"]
        require(config, projector_hidden_act="gelu", vision_feature_layer=-1)
        # transformers takes a window of 4096 tokens where the config is silent.
        require({"sliding_window": 4096, **text}, model_type="mistral", sliding_window=None)
        require(vision, model_type="pixtral")
        if (activation := vision.get("hidden_act", "gelu")) != "gelu":
            require(vision, hidden_act="silu")
        decoder = TransformerSpec.llama_like(text, qkv_bias=False)
        heads, hidden = vision["num_attention_heads"], vision["hidden_size"]
        image_token = config.get("image_token_index", 10)
        return cls(
            decoder=decoder,
            tower=TransformerSpec(
                layers=vision["num_hidden_layers"],
                hidden=hidden,
                ffn=vision["intermediate_size"],
                heads=heads,
                kv_heads=heads,
                head_dim=hidden // heads,
                eps=1e-5,
                qkv_bias=False,
                bias=False,
                activation="geglu" if activation == "gelu" else "swiglu",
            ),
            vocabulary=text["vocab_size"],
            # The published configs are silent and their heads untied, whatever transformers' default says.
            tied=bool(config.get("tie_word_embeddings") or text.get("tie_word_embeddings")),
            rope_theta=rope_settings(text).get("rope_theta", 10_000.0),
            mrope_section=(decoder.head_dim // 2, 0, 0),
            patch=vision["patch_size"],
            merge=config.get("spatial_merge_size", 2),
            image_token_id=image_token,
            banned_ids=(image_token,),
            tower_rope_theta=rope_settings(vision).get("rope_theta", 10_000.0),
            longest_side=vision["image_size"],
            projector_bias=bool(config.get("multimodal_projector_bias")),
        )

    def list_weights(self) -> Iterator[Weight]:
        tower, width, kernel = self.tower, self.decoder.hidden, (self.tower.hidden, 3, self.patch, self.patch)
        yield Weight("image_encoder.encoder.patch_conv.weight", {"vision_tower.patch_conv.weight": kernel})
        yield from tower.norm_weights("image_encoder.encoder.ln_pre", "vision_tower.ln_pre")
        for index in range(tower.layers):
            hf = f"vision_tower.transformer.layers.{index}"
            yield from tower.layer_weights(f"{TOWER_LAYERS}{index}", hf, _TOWER_NAMES)
        name, hf, bias = "image_encoder.projector", "multi_modal_projector", self.projector_bias
        yield from tower.norm_weights(f"{name}.norm", f"{hf}.norm")
        merging = {f"{hf}.patch_merger.merging_layer": tower.hidden}
        yield from linear(f"{name}.merging_layer", merging, tower.hidden * self.merge**2, 0, bias=False)
        yield from linear(f"{name}.linear_fc1", {f"{hf}.linear_1": width}, tower.hidden, 0, bias)
        yield from linear(f"{name}.linear_fc2", {f"{hf}.linear_2": width}, width, 1, bias)
        yield from self.decoder.decoder_weights("language_model.model", self.vocabulary, self.tied, self.hf_head)

    def image_format(self, processor: Any, settings: DataSettings) -> "ImageFormat":
        from mm_rl.models.mistral3.images import Mistral3Images

        return Mistral3Images(self, self.longest_side, processor, settings)
