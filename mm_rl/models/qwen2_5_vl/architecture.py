"""Qwen2.5-VL: its sizes, weight map and three-axis positions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from mm_rl.config.settings.data import DataSettings
from mm_rl.data.group import Prompt, VideoTokens
from mm_rl.models.architecture import Architecture, TransformerSpec, require, rope_settings
from mm_rl.models.weight_map import TOWER_LAYERS, LayerNames, Weight, linear

if TYPE_CHECKING:
    from mm_rl.data.image_format import ImageFormat

_TOWER_NAMES = LayerNames(attention_norm="norm1", qkv=("attn.qkv",), attention_out="attn.proj", mlp_norm="norm2")


@dataclass(frozen=True)
class QwenVL(Architecture):
    """The image format and the positions that Qwen's vision models share."""

    tower: TransformerSpec
    frames: int
    """An image is repeated to this many frames."""

    def image_format(self, processor: Any, settings: DataSettings) -> "ImageFormat":
        from mm_rl.models.qwen2_5_vl.images import Qwen25VLImages

        return Qwen25VLImages(self, self.frames, processor.image_processor, settings)

    def positions(self, prompt: Prompt) -> np.ndarray:
        """Text advances on all axes. A grid's tokens take (time, row, column) from where it starts."""
        runs, place, position = [], 0, 0
        for start, grid in self._grids(prompt):
            runs.append(np.tile(position + np.arange(start - place), (3, 1)))
            position += start - place
            runs.append(position + grid)
            position, place = position + int(grid.max()) + 1, start + grid.shape[1]
        runs.append(np.tile(position + np.arange(len(prompt.token_ids) - place), (3, 1)))
        return np.concatenate(runs, axis=1)

    def _grids(self, prompt: Prompt) -> Iterator[tuple[int, np.ndarray]]:
        """The first token and the positions [3, tokens] of each image, video, or pair of frames with a timestamp."""
        for pixels, start, length, video in prompt.visuals:
            rows, columns = (size // (self.patch * self.merge) for size in pixels.shape[-2:])
            one = np.indices((1, rows, columns)).reshape(3, -1)
            if not (video and self.video):
                yield start, one
            elif self.video.around_pair:
                pads = start + np.flatnonzero(prompt.token_ids[start : start + length] == self.video.pad)
                yield from ((first, one) for first in pads[:: rows * columns].tolist())
            else:
                grid = np.indices((len(pixels), rows, columns)).reshape(3, -1)
                grid[0] = grid[0] * (video.pair_seconds * self.video.positions_per_second)
                yield start, grid


def video_tokens(config: Mapping[str, Any], default_patch: int, timestamps: bool) -> VideoTokens | None:
    vision = config["vision_config"]
    if vision.get("temporal_patch_size", 2) != 2:
        return None
    around = config.get("vision_start_token_id", 151652), config.get("vision_end_token_id", 151653)
    return VideoTokens(
        pad=config.get("video_token_id", 151656),
        side=vision.get("patch_size", default_patch) * vision.get("spatial_merge_size", 2),
        around_pair=around if timestamps else None,
        positions_per_second=vision.get("tokens_per_second", 4),
    )


@dataclass(frozen=True)
class Qwen25VL(QwenVL):
    window: int
    """The side of an attention window, in pixels."""
    full_attention_layers: tuple[int, ...]

    image_encoder: ClassVar[str] = "mm_rl.models.qwen2_5_vl.tower:Qwen25VLImageEncoder"
    hf_renames: ClassVar[Mapping[str, str]] = {
        "model.language_model.visual.": "visual.",
        "model.visual.": "visual.",
        "model.language_model.": "model.",
    }

    @classmethod
    def from_hf(cls, config: Mapping[str, Any]) -> Self:
        text, vision = {**config, **(config.get("text_config") or {})}, config["vision_config"]
        decoder, rope = TransformerSpec.llama_like(text, qkv_bias=True), rope_settings(text)
        require(vision, hidden_act="silu", out_hidden_size=decoder.hidden)
        heads, hidden = vision.get("num_heads", 16), vision["hidden_size"]
        image_token = config.get("image_token_id", 151655)
        return cls(
            decoder=decoder,
            tower=TransformerSpec(
                layers=vision.get("depth", 32),
                hidden=hidden,
                ffn=vision.get("intermediate_size", 3420),
                heads=heads,
                kv_heads=heads,
                head_dim=hidden // heads,
                eps=1e-6,
                qkv_bias=True,
                bias=True,
            ),
            vocabulary=text["vocab_size"],
            tied=bool(config.get("tie_word_embeddings") or text.get("tie_word_embeddings")),
            rope_theta=rope["rope_theta"],
            mrope_section=tuple(rope["mrope_section"]),
            patch=vision.get("patch_size", 14),
            image_token_id=image_token,
            banned_ids=(image_token, config.get("video_token_id", 151656), config.get("vision_start_token_id", 151652)),
            merge=vision.get("spatial_merge_size", 2),
            frames=vision.get("temporal_patch_size", 2),
            video=video_tokens(config, default_patch=14, timestamps=False),
            window=vision.get("window_size", 112),
            full_attention_layers=tuple(vision.get("fullatt_block_indexes", (7, 15, 23, 31))),
        )

    def list_weights(self) -> Iterator[Weight]:
        tower, merged, projector = self.tower, self.tower.hidden * self.merge**2, "image_encoder.projector"
        kernel = (tower.hidden, 3, self.frames, self.patch, self.patch)
        yield Weight("image_encoder.encoder.patch_embed.proj.weight", {"visual.patch_embed.proj.weight": kernel})
        for index in range(tower.layers):
            yield from tower.layer_weights(f"{TOWER_LAYERS}{index}", f"visual.blocks.{index}", _TOWER_NAMES)
        yield from tower.norm_weights(f"{projector}.layernorm", "visual.merger.ln_q")
        for axis, (hf, rows) in enumerate((("mlp.0", merged), ("mlp.2", self.decoder.hidden))):
            name = f"{projector}.encoder.linear_fc{axis + 1}"
            yield from linear(name, {f"visual.merger.{hf}": rows}, merged, axis, bias=True)
        yield from self.decoder.decoder_weights("model", self.vocabulary, self.tied)

    def tower_attention_pairs(self, rows: int, columns: int) -> int:
        side, full = self.window // self.patch, sum(n < self.tower.layers for n in self.full_attention_layers)
        along_rows, along_columns = (count // side * side**2 + (count % side) ** 2 for count in (rows, columns))
        return full * (rows * columns) ** 2 + (self.tower.layers - full) * along_rows * along_columns
