"""Idefics3 without image splitting: each image is one square tile of a fixed number of tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor
from transformers.image_utils import SizeDict

from mm_rl.config.settings.data import DataSettings
from mm_rl.data.image_format import Size
from mm_rl.errors import InputError
from mm_rl.models.architecture import Architecture
from mm_rl.models.pixels import ProcessorPixels


class Idefics3Images(ProcessorPixels):
    def __init__(self, architecture: Architecture, image_side: int, processor: Any, settings: DataSettings) -> None:
        super().__init__(processor.image_processor)
        self._side = side = image_side
        if not (settings.min_pixels or 0) <= side**2 <= (settings.max_pixels or side**2):
            raise InputError(f"This model sees every image at {side} x {side}. Remove min_pixels and max_pixels.")
        edge, whole = processor.tokenizer.convert_tokens_to_ids(
            [processor.fake_image_token, processor.global_image_tag]
        )
        tokens = (side // architecture.patch // architecture.merge) ** 2
        self._placeholder = [edge, whole, *[architecture.image_token_id] * tokens, edge]

    def fit(self, sizes: Sequence[Size], token_budget: int) -> list[Size]:
        return [(self._side, self._side)] * len(sizes)

    def placeholder(self, size: Size) -> list[int]:
        return self._placeholder

    def resize(self, image: Image.Image, size: Size) -> Tensor:
        # The processor resamples twice: to its longest edge, then to the square.
        pixels = self._resample(pil_to_tensor(image), self._processor.size)
        return self._resample(pixels, SizeDict(width=size[0], height=size[1]))

    def model_inputs(self, pixels: Tensor) -> dict[str, Tensor]:
        return {
            "pixel_values": self._normalize(pixels)[None],
            "pixel_attention_mask": torch.ones(1, self._side, self._side, dtype=torch.bool),
            "num_patches": torch.tensor([1]),
        }

    def processor_settings(self) -> dict[str, Any]:
        return {"do_image_splitting": False}

    def engine_processor_arguments(self, max_tokens: int) -> dict[str, Any]:
        # With splitting off, as an export has it, vLLM wrongly counts an image as no tile at all.
        return {"do_image_splitting": True}
