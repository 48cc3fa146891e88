"""Qwen2.5-VL's vision tower and merger."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from mm_rl.models.layers import blocks
from mm_rl.models.layers.blocks import AttentionMetadata, Norm, empty_parameter, parallel_linear
from mm_rl.models.layers.model import ImageEncoder
from mm_rl.models.qwen2_5_vl.architecture import Qwen25VL, QwenVL
from mm_rl.platform.attention import Segments
from mm_rl.platform.upload import upload

_ROPE_THETA = 10_000.0


@functools.lru_cache(1024)
def _windows(rows: int, columns: int, merge: int, side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For a grid of tokens: their order by window, each window's patch count, and each patch's (y, x) in that order."""
    row, column = np.indices((rows, columns)).reshape(2, -1)
    window = row // side * columns + column // side
    order = np.argsort(window, kind="stable")
    corners = np.stack([row[order], column[order]], axis=1) * merge
    places = corners[:, None] + np.indices((merge, merge)).reshape(2, -1).T
    return order, np.unique(window, return_counts=True)[1] * merge**2, places.reshape(-1, 2)


def patch_rotation(places: np.ndarray, head_dim: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Each patch's (y, x) -> its rotation, in which half of the frequencies follow each of the two."""
    quarter = head_dim // 4
    frequencies = 1 / _ROPE_THETA ** (torch.arange(quarter, device=like.device) / quarter)
    angles = (upload(places, like.device)[..., None] * frequencies).flatten(1)
    return blocks.rotation_by(angles.repeat(1, 2)[:, None, None], like.dtype)


class _Tower(nn.Module):
    def __init__(self, model: Qwen25VL, config: TransformerConfig) -> None:
        super().__init__()
        self._model = model
        kernel = empty_parameter(config, model.tower.hidden, 3, model.frames, model.patch, model.patch)
        self.patch_embed = nn.ModuleDict({"proj": nn.ParameterDict({"weight": kernel})})
        self.blocks = blocks.tower_blocks(config, final_norm=False)

    def forward(self, images: Sequence[dict[str, Tensor]]) -> Tensor:
        model, kernel = self._model, self.patch_embed.get_parameter("proj.weight")
        grids = np.array([image["image_grid_thw"][0, 1:].tolist() for image in images]) // model.merge
        side = model.window // model.patch // model.merge
        orders, window_lengths, places = zip(*(_windows(*grid, model.merge, side) for grid in grids), strict=True)
        tokens = grids.prod(axis=1)
        order = np.concatenate(orders) + np.repeat(tokens.cumsum() - tokens, tokens)

        # A convolution whose stride is its kernel is a matrix product.
        hidden = torch.cat([image["pixel_values"].to(kernel.dtype) for image in images]) @ kernel.flatten(1).T
        hidden = hidden.view(len(order), -1)[upload(order, kernel.device)].view(-1, 1, model.tower.hidden)

        windows, whole = (
            Segments(n, n, causal=False) for n in (np.concatenate(window_lengths), tokens * model.merge**2)
        )
        rotation = patch_rotation(np.concatenate(places), model.tower.head_dim, kernel)
        metadata = AttentionMetadata(
            segments=windows, by_layer=dict.fromkeys(model.full_attention_layers, whole), rotation=rotation
        )
        hidden = self.blocks(hidden, None, packed_seq_params=metadata)
        return hidden.view(len(order), -1)[upload(np.argsort(order), kernel.device)]


class Merger(nn.Module):
    """Maps a token's patches to the decoder's width. The norm covers `normed` entries: one patch, or all."""

    def __init__(self, model: QwenVL, config: TransformerConfig, normed: int) -> None:
        super().__init__()
        merged = model.tower.hidden * model.merge**2
        self.layernorm = Norm(config, normed, model.tower.eps)
        self.encoder = nn.ModuleDict(
            {
                "linear_fc1": parallel_linear(ColumnParallelLinear, merged, merged, config, bias=True),
                "linear_fc2": parallel_linear(
                    RowParallelLinear, merged, model.decoder.hidden, config, bias=True, input_is_parallel=True
                ),
            }
        )

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.layernorm(features.unflatten(1, (-1, len(self.layernorm.weight)))).view(len(features), 1, -1)
        hidden, _ = self.encoder["linear_fc1"](hidden)
        hidden, _ = self.encoder["linear_fc2"](nn.functional.gelu(hidden))
        return hidden.squeeze(1)


class Qwen25VLImageEncoder(ImageEncoder):
    def __init__(self, model: Qwen25VL, config: TransformerConfig) -> None:
        super().__init__(_Tower(model, config), Merger(model, config, normed=model.tower.hidden))
