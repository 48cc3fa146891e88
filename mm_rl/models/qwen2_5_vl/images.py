"""Qwen2.5-VL keeps an image's aspect, and spends one token per 28 x 28 pixels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from mm_rl.config.settings.data import DataSettings
from mm_rl.data.image_format import Size
from mm_rl.models.architecture import Architecture
from mm_rl.models.pixels import ProcessorPixels


class Qwen25VLImages(ProcessorPixels):
    def __init__(self, architecture: Architecture, frames: int, image_processor: Any, settings: DataSettings) -> None:
        super().__init__(image_processor)
        self._model, self._frames, self._side = architecture, frames, architecture.patch * architecture.merge
        own = image_processor.size
        self._max_pixels = settings.max_pixels or max(own.longest_edge, settings.min_pixels or 0)
        self._min_pixels = settings.min_pixels or min(own.shortest_edge, self._max_pixels)

    def fit(self, sizes: Sequence[Size], token_budget: int) -> list[Size]:
        def within(area: int) -> list[Size]:
            return [smart_resize(height, width, self._side, self._min_pixels, area)[::-1] for width, height in sizes]

        def fits(area: int) -> bool:
            return sum(width * height for width, height in within(area)) <= token_budget * self._side**2

        if fits(self._max_pixels):
            return within(self._max_pixels)
        # One lower limit for all of a row's images, so that the largest shrink first.
        low, high = self._min_pixels, self._max_pixels
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if fits(middle) else (low, middle)
        return within(low)

    def placeholder(self, size: Size) -> list[int]:
        return [self._model.image_token_id] * (size[0] * size[1] // self._side**2)

    def model_inputs(self, pixels: Tensor) -> dict[str, Tensor]:
        patch, merge = self._model.patch, self._model.merge
        rows, columns = pixels.shape[-2] // patch, pixels.shape[-1] // patch
        steps = len(pixels) if pixels.ndim == 5 else 1
        cells = self._normalize(pixels).view(steps, -1, 3, rows // merge, merge, patch, columns // merge, merge, patch)
        # One row per patch, the patches of a token together; within it channel, frame, y, x.
        patches = cells.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).expand(-1, -1, -1, -1, -1, -1, self._frames, -1, -1)
        return {
            "pixel_values": patches.reshape(steps * rows * columns, -1),
            "image_grid_thw": torch.tensor([[steps, rows, columns]]),
        }

    def processor_settings(self) -> dict[str, Any]:
        size = {"shortest_edge": self._min_pixels, "longest_edge": self._max_pixels}
        return {"min_pixels": self._min_pixels, "max_pixels": self._max_pixels, "size": size}

    def engine_processor_arguments(self, max_tokens: int) -> dict[str, Any]:
        return {"min_pixels": self._side**2, "max_pixels": max_tokens * self._side**2}
