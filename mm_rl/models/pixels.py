"""The steps of an HF image processor that every family shares."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor
from transformers.image_utils import SizeDict
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from mm_rl.data.image_format import Size
from mm_rl.data.row import MAX_IMAGE_PIXELS, PixelLimits
from mm_rl.platform.upload import upload


class ProcessorPixels:
    _side = 1
    """An image's sides are multiples of this."""

    def __init__(self, image_processor: Any) -> None:
        self._processor, self._resize = image_processor, image_processor.resize
        self._mean, self._std = (
            torch.tensor(values).view(3, 1, 1) / image_processor.rescale_factor
            for values in (image_processor.image_mean, image_processor.image_std)
        )

    def within_limits(self, size: Size, limits: PixelLimits) -> Size:
        # verl scales by Qwen's rule for every family, before the processor sees the image.
        if limits.resized_width and limits.resized_height:
            size, limits = (limits.resized_width, limits.resized_height), PixelLimits()
        least, most = limits.min_pixels or 1, limits.max_pixels or MAX_IMAGE_PIXELS
        height, width = smart_resize(size[1], size[0], self._side, least, most)
        return width, height

    def resize(self, image: Image.Image, size: Size) -> Tensor:
        return self._resample(pil_to_tensor(image), SizeDict(width=size[0], height=size[1]))

    def _resample(self, pixels: Tensor, size: SizeDict) -> Tensor:
        processor = self._processor
        if processor.backend == "pil":
            return torch.tensor(self._resize(pixels.numpy(), size, resample=processor.resample)).contiguous()
        return self._resize(pixels[None], size, resample=processor.resample)[0].contiguous()

    def _normalize(self, pixels: Tensor) -> Tensor:
        return (pixels - upload(self._mean, pixels.device)) / upload(self._std, pixels.device)
