"""Mistral3 shrinks an image to a longest side, and ends each row of its tokens with a break."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mm_rl.config.settings.data import DataSettings
from mm_rl.data.image_format import Size
from mm_rl.errors import InputError
from mm_rl.models.architecture import Architecture
from mm_rl.models.pixels import ProcessorPixels


class Mistral3Images(ProcessorPixels):
    def __init__(self, architecture: Architecture, longest_side: int, processor: Any, settings: DataSettings) -> None:
        images = processor.image_processor
        super().__init__(images)
        # The processor's own `resize` would choose the size again.
        self._resize = super(type(images), images).resize
        self._side = side = architecture.patch * architecture.merge
        if (settings.min_pixels or 0) > side**2:
            raise InputError("This model never enlarges an image. Remove min_pixels.")
        self._longest = min(images.size.longest_edge, longest_side // side * side)
        if settings.max_pixels:
            self._longest = min(self._longest, max(math.isqrt(settings.max_pixels) // side, 1) * side)
        self._image_id = architecture.image_token_id
        self._break_id, self._end_id = processor.image_break_token_id, processor.image_end_token_id

    def fit(self, sizes: Sequence[Size], token_budget: int) -> list[Size]:
        # One limit for all of a row's images, so that the largest shrink first.
        for longest in range(self._longest, 0, -self._side):
            fitted = [self._within(size, longest) for size in sizes]
            if sum(len(self.placeholder(size)) for size in fitted) <= token_budget:
                break
        return fitted

    def _within(self, size: Size, longest: int) -> Size:
        ratio = max(max(size) / longest, 1)
        width, height = (max(math.ceil(math.floor(length / ratio) / self._side), 1) * self._side for length in size)
        return width, height

    def placeholder(self, size: Size) -> list[int]:
        rows = ([self._image_id] * (size[0] // self._side) + [self._break_id]) * (size[1] // self._side)
        return [*rows[:-1], self._end_id]

    def model_inputs(self, pixels: Tensor) -> dict[str, Tensor]:
        return {"pixel_values": self._normalize(pixels)[None]}

    def processor_settings(self) -> dict[str, Any]:
        return {"size": {"longest_edge": self._longest}}

    def engine_processor_arguments(self, max_tokens: int) -> dict[str, Any]:
        return {}
