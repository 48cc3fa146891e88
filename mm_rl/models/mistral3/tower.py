"""Mistral3's Pixtral tower and its projector."""

from collections.abc import Sequence

import numpy as np
import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from mm_rl.models.layers import blocks
from mm_rl.models.layers.blocks import AttentionMetadata, Norm, empty_parameter, parallel_linear
from mm_rl.models.layers.model import ImageEncoder
from mm_rl.models.mistral3.architecture import Mistral3
from mm_rl.platform.attention import Segments
from mm_rl.platform.upload import upload


class _Tower(nn.Module):
    def __init__(self, model: Mistral3, config: TransformerConfig) -> None:
        super().__init__()
        self._model, tower = model, model.tower
        kernel = empty_parameter(config, tower.hidden, 3, model.patch, model.patch)
        self.patch_conv = nn.ParameterDict({"weight": kernel})
        self.ln_pre = Norm(config, tower.hidden, tower.eps)
        self.blocks = blocks.tower_blocks(config, final_norm=False)

    def forward(self, images: Sequence[dict[str, Tensor]]) -> Tensor:
        model, kernel = self._model, self.patch_conv["weight"]
        patches, places = zip(*(self._cut(image["pixel_values"][0].to(kernel.dtype)) for image in images), strict=True)
        hidden = self.ln_pre(torch.cat(patches) @ kernel.flatten(1).T)[:, None]

        half = model.tower.head_dim // 2
        frequencies = 1 / model.tower_rope_theta ** (torch.arange(half, device=kernel.device) / half)
        # The even frequencies follow a patch's row, and the odd ones its column.
        angles = upload(np.concatenate(places), kernel.device)[..., None] * frequencies.view(-1, 2).T
        rotation = blocks.rotation_by(angles.flatten(1).repeat(1, 2)[:, None, None], kernel.dtype)
        lengths = np.array([len(own) for own in places])
        metadata = AttentionMetadata(segments=Segments(lengths, lengths, causal=False), rotation=rotation)
        return self.blocks(hidden, None, packed_seq_params=metadata).view(len(hidden) // model.merge**2, -1)

    def _cut(self, pixels: Tensor) -> tuple[Tensor, np.ndarray]:
        """[3, height, width] -> a row of pixels and a (y, x) for each patch, the patches of a token together"""
        patch, merge = self._model.patch, self._model.merge
        rows, columns = pixels.shape[1] // patch // merge, pixels.shape[2] // patch // merge
        cells = pixels.view(3, rows, merge, patch, columns, merge, patch).permute(1, 4, 2, 5, 0, 3, 6)
        places = np.indices((rows * merge, columns * merge)).reshape(2, rows, merge, columns, merge)
        return cells.reshape(-1, 3 * patch**2), places.transpose(1, 3, 2, 4, 0).reshape(-1, 2)


class _Projector(nn.Module):
    def __init__(self, model: Mistral3, config: TransformerConfig) -> None:
        super().__init__()
        narrow, wide, bias = model.tower.hidden, model.decoder.hidden, model.projector_bias
        self.norm = Norm(config, narrow, model.decoder.eps)
        self.merging_layer = parallel_linear(
            ColumnParallelLinear, narrow * model.merge**2, narrow, config, bias=False, gather_output=True
        )
        self.linear_fc1 = parallel_linear(ColumnParallelLinear, narrow, wide, config, bias=bias)
        self.linear_fc2 = parallel_linear(RowParallelLinear, wide, wide, config, bias=bias, input_is_parallel=True)

    def forward(self, features: Tensor) -> Tensor:
        patches = self.norm(features.unflatten(1, (-1, len(self.norm.weight))))
        # Channel by channel, as `unfold` orders them.
        hidden, _ = self.merging_layer(patches.transpose(1, 2).reshape(len(features), 1, -1))
        hidden, _ = self.linear_fc1(hidden)
        hidden, _ = self.linear_fc2(nn.functional.gelu(hidden))
        return hidden.squeeze(1)


class Mistral3ImageEncoder(ImageEncoder):
    def __init__(self, model: Mistral3, config: TransformerConfig) -> None:
        super().__init__(_Tower(model, config), _Projector(model, config))
