"""How a model family turns images into tokens and tensors."""

from collections.abc import Sequence
from typing import Any, Protocol

from PIL import Image
from torch import Tensor

from mm_rl.data.row import PixelLimits

Size = tuple[int, int]
"""Width and height in pixels."""


class ImageFormat(Protocol):
    def within_limits(self, size: Size, limits: PixelLimits) -> Size:
        """The size that an image's own limits ask for. `fit` then applies the recipe's."""

    def fit(self, sizes: Sequence[Size], token_budget: int) -> list[Size]:
        """The sizes that the model will see: within the budget if it can be, else the smallest allowed."""

    def placeholder(self, size: Size) -> list[int]:
        """The ids that replace one image token of the chat template."""

    def resize(self, image: Image.Image, size: Size) -> Tensor:
        """uint8 [3, height, width], resampled as the HF processor does."""

    def model_inputs(self, pixels: Tensor) -> dict[str, Tensor]:
        """The HF processor's tensors for one resized image, or for pairs of frames, for engine and trainer alike."""

    def processor_settings(self) -> dict[str, Any]:
        """The entries of an image processor's config that make it scale images this way."""

    def engine_processor_arguments(self, max_tokens: int) -> dict[str, Any]:
        """Processor arguments from which vLLM learns the largest image that it may get."""
