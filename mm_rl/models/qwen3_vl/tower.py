"""Qwen3-VL's vision tower and its mergers."""

from collections.abc import Sequence

import numpy as np
import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from mm_rl.models.layers.blocks import AttentionMetadata, empty_parameter, tower_blocks
from mm_rl.models.layers.deepstack import collect_levels
from mm_rl.models.layers.model import ImageEncoder
from mm_rl.models.qwen2_5_vl.tower import Merger, patch_rotation
from mm_rl.models.qwen3_vl.architecture import Qwen3VL
from mm_rl.platform.attention import Segments


def _patch_places(rows: int, columns: int, merge: int) -> np.ndarray:
    """Each patch's (y, x), the patches of a token together."""
    grid = np.indices((rows, columns)).reshape(2, rows // merge, merge, columns // merge, merge)
    return grid.transpose(1, 3, 2, 4, 0).reshape(-1, 2)


def _resampled(table: Tensor, rows: int, columns: int, merge: int) -> Tensor:
    """fp32 [side, side, hidden] -> [patches, hidden], bilinear with aligned corners, in `_patch_places`'s order."""
    # Matrix products, because the backward pass of torch's interpolation is not repeatable on a device.
    entries = torch.arange(len(table), device=table.device)
    along_y, along_x = (
        (1 - (torch.linspace(0, len(table) - 1, count, device=table.device)[:, None] - entries).abs()).clamp(min=0)
        for count in (rows, columns)
    )
    grid = along_x @ (along_y @ table.flatten(1)).view(rows, len(table), -1)
    return grid.view(rows // merge, merge, columns // merge, merge, -1).transpose(1, 2).flatten(0, 3)


class _Tower(nn.Module):
    def __init__(self, model: Qwen3VL, config: TransformerConfig) -> None:
        super().__init__()
        self._model, hidden = model, model.tower.hidden
        kernel = empty_parameter(config, hidden, 3, model.frames, model.patch, model.patch)
        projection = nn.ParameterDict({"weight": kernel, "bias": empty_parameter(config, hidden)})
        self.patch_embed = nn.ModuleDict({"proj": projection})
        self.position_embedding = nn.ParameterDict({"weight": empty_parameter(config, model.table_side**2, hidden)})
        self.blocks = tower_blocks(config, final_norm=False)
        collect_levels(self.blocks, model.deepstack)

    def forward(self, images: Sequence[dict[str, Tensor]]) -> Tensor:
        """-> [tokens, (1 + levels) x a token's patches x hidden]: the last block's output, then DeepStack's levels"""
        model, merge = self._model, self._model.merge
        kernel, bias = (self.patch_embed.get_parameter(f"proj.{kind}") for kind in ("weight", "bias"))
        table = self.position_embedding["weight"].float().unflatten(0, (model.table_side, -1))
        learned, places, lengths = [], [], []
        for steps, rows, columns in (image["image_grid_thw"][0].tolist() for image in images):
            # Each step in time is placed as an image is, and attends only to itself.
            learned += [_resampled(table, rows, columns, merge).to(kernel.dtype)] * steps
            places += [_patch_places(rows, columns, merge)] * steps
            lengths += [rows * columns] * steps

        # A convolution whose stride is its kernel is a matrix product.
        pixels = torch.cat([image["pixel_values"].to(kernel.dtype) for image in images])
        hidden = nn.functional.linear(pixels, kernel.flatten(1), bias) + torch.cat(learned)
        metadata = AttentionMetadata(
            segments=Segments(np.array(lengths), np.array(lengths), causal=False),
            rotation=patch_rotation(np.concatenate(places), model.tower.head_dim, kernel),
        )
        outputs = self.blocks(hidden[:, None], None, packed_seq_params=metadata)
        return outputs.view(-1, merge**2, 1 + len(model.deepstack), model.tower.hidden).transpose(1, 2).flatten(1)


class _Mergers(nn.Module):
    def __init__(self, model: Qwen3VL, config: TransformerConfig) -> None:
        super().__init__()
        self.merger = Merger(model, config, normed=model.tower.hidden)
        self.deepstack_merger_list = nn.ModuleList(
            Merger(model, config, normed=model.tower.hidden * model.merge**2) for _ in model.deepstack
        )

    def forward(self, features: Tensor) -> Tensor:
        """-> [tokens, (1 + levels) x the decoder's hidden], as vLLM's encoder gives it"""
        mergers = [self.merger, *self.deepstack_merger_list]
        parts = features.chunk(len(mergers), dim=1)
        return torch.cat([merger(part) for merger, part in zip(mergers, parts, strict=True)], dim=1)


class Qwen3VLImageEncoder(ImageEncoder):
    def __init__(self, model: Qwen3VL, config: TransformerConfig) -> None:
        super().__init__(_Tower(model, config), _Mergers(model, config))
