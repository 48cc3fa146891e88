"""Idefics3's SigLIP tower and its connector."""

from collections.abc import Sequence

import numpy as np
import torch
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from mm_rl.models.idefics3.architecture import Idefics3
from mm_rl.models.layers.blocks import AttentionMetadata, empty_parameter, parallel_linear, tower_blocks
from mm_rl.models.layers.model import ImageEncoder
from mm_rl.platform.attention import Segments


class _Tower(nn.Module):
    def __init__(self, model: Idefics3, config: TransformerConfig) -> None:
        super().__init__()
        hidden, self._patch, self._merge = model.tower.hidden, model.patch, model.merge
        self._side = model.image_side // model.patch
        self.patch_embedding = nn.ParameterDict(
            {
                "weight": empty_parameter(config, hidden, 3, model.patch, model.patch),
                "bias": empty_parameter(config, hidden),
            }
        )
        self.position_embedding = nn.ParameterDict({"weight": empty_parameter(config, self._side**2, hidden)})
        self.blocks = tower_blocks(config, final_norm=True)

    def forward(self, images: Sequence[dict[str, Tensor]]) -> Tensor:
        side, merge, kernel = self._side, self._merge, self.patch_embedding["weight"]
        pixels = torch.cat([image["pixel_values"].to(kernel.dtype) for image in images])
        # As in a convolution, pixels beyond the last whole patch are dropped.
        pixels = pixels[..., : side * self._patch, : side * self._patch]
        patches = pixels.reshape(-1, 3, side, self._patch, side, self._patch).permute(0, 2, 4, 1, 3, 5).flatten(3)
        hidden = nn.functional.linear(patches.flatten(1, 2), kernel.flatten(1), self.patch_embedding["bias"])
        hidden = (hidden + self.position_embedding["weight"]).flatten(0, 1)[:, None]
        lengths = np.full(len(images), side**2)
        hidden = self.blocks(
            hidden, None, packed_seq_params=AttentionMetadata(segments=Segments(lengths, lengths, causal=False))
        )
        squares = hidden.view(len(images), side // merge, merge, side // merge, merge, -1).transpose(2, 3)
        return squares.flatten(3).flatten(0, 2)


class _Connector(nn.Module):
    def __init__(self, model: Idefics3, config: TransformerConfig) -> None:
        super().__init__()
        merged = model.tower.hidden * model.merge**2
        self.linear = parallel_linear(
            ColumnParallelLinear, merged, model.decoder.hidden, config, bias=False, gather_output=True
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(features[:, None])[0].squeeze(1)


class Idefics3ImageEncoder(ImageEncoder):
    def __init__(self, model: Idefics3, config: TransformerConfig) -> None:
        super().__init__(_Tower(model, config), _Connector(model, config))
