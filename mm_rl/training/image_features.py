"""The tower's output for the images of a micro-batch."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mm_rl.data.group import Group
from mm_rl.data.image_format import ImageFormat


class ImageFeatures:
    """A frozen tower runs once per group: its output waits on the host for every pass of the iteration."""

    def __init__(self, image_format: ImageFormat, image_token_id: int, frozen: bool, device: torch.device) -> None:
        self._format, self._image_token_id, self._frozen, self._device = image_format, image_token_id, frozen, device
        self._kept: dict[int, Tensor] = {}

    def of(self, groups: Sequence[Group], tower: nn.Module) -> Tensor | None:
        """[image tokens, features], group after group. A group that is listed twice is encoded once."""
        if not groups:
            return None
        features = self._kept if self._frozen else {}
        if new := {group.draw: group.prompt for group in groups if group.draw not in features}:
            images = [torch.tensor(image, device=self._device) for prompt in new.values() for image in prompt.images]
            with torch.set_grad_enabled(torch.is_grad_enabled() and not self._frozen):
                encoded = tower([self._format.model_inputs(image) for image in images])
            counts = [int((prompt.token_ids == self._image_token_id).sum()) for prompt in new.values()]
            features.update(zip(new, (encoded.cpu() if self._frozen else encoded).split(counts), strict=True))
        return torch.cat([features[group.draw] for group in groups]).to(self._device)

    def forget(self) -> None:
        self._kept.clear()
