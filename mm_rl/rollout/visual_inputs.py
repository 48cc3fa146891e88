"""A prompt's images and videos as vLLM takes them, in this process and on a server."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from mm_rl.data.group import Visual
from mm_rl.data.image_format import ImageFormat


def modality(visual: Visual) -> str:
    return "video" if visual.video else "image"


def engine_inputs(visual: Visual, images: ImageFormat, dtype: torch.dtype) -> dict[str, Tensor]:
    """The HF processor's tensors. vLLM takes those that its model declares."""
    inputs = images.model_inputs(torch.from_numpy(visual.pixels))
    inputs["pixel_values"] = inputs["pixel_values"].to(dtype)
    if not visual.video:
        return inputs
    return {
        "pixel_values_videos": inputs["pixel_values"],
        "video_grid_thw": inputs["image_grid_thw"],
        "second_per_grid_ts": torch.tensor([visual.video.pair_seconds], dtype=torch.float32),
    }


def pixel_hash(pixels: np.ndarray) -> str:
    return f"{pixels.shape}{hashlib.sha256(pixels.data).hexdigest()}"


def cache_key(visual: Visual, of_pixels: str) -> str:
    """A video's rate may change its positions and none of its tokens, so the prefix cache must be told of it."""
    return f"{of_pixels}@{visual.video.pair_seconds}" if visual.video else of_pixels
