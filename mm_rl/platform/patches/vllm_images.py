"""Patches to vLLM's handling of images.

KeptFeatures: vLLM drops an image's features at each weight sync, and does not expose them. With tower and projector
frozen they never change, so a copy on the host serves later rollouts, validations and the trainer.
sparse_placeholders: `vllm serve`'s token route takes every token of an image's placeholder for a feature. Some
families put other tokens among them, such as one at the end of each row, or a video's timestamps.
zero_deepstack_inputs: Qwen3-VL adds some tensors to every token's hidden state, and relies on their being zero for
text. They lie among the weights but are no parameters or buffers, so after sleep at level 2 their values are undefined.
"""

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class KeptFeatures:
    def __init__(self, runner: Any, limit_bytes: float) -> None:
        self._runner, self._encode, self._room = runner, runner._execute_mm_encoder, limit_bytes
        self._kept: OrderedDict[str, Tensor] = OrderedDict()
        runner._execute_mm_encoder = self._encode_new

    def get(self, image_hash: str) -> Tensor | None:
        """[image tokens, hidden]"""
        if image_hash in self._kept:
            self._kept.move_to_end(image_hash)
        return self._kept.get(image_hash)

    def _encode_new(self, step: Any) -> list[Tensor]:
        runner, outputs = self._runner, []
        for request, numbers in step.scheduled_encoder_inputs.items():
            for number in numbers:
                image_hash = runner.requests[request].mm_features[number].identifier
                if (features := self.get(image_hash)) is not None:
                    runner.encoder_cache[image_hash] = features.to(runner.device)
                else:
                    # One at a time, so that the rounding does not depend on what happens to be kept.
                    alone = copy.copy(step)
                    alone.scheduled_encoder_inputs = {request: [number]}
                    self._encode(alone)
                    self._keep(image_hash, runner.encoder_cache[image_hash].cpu())
                outputs.append(runner.encoder_cache[image_hash])
        return outputs

    def _keep(self, image_hash: str, features: Tensor) -> None:
        self._kept[image_hash] = features
        self._room -= features.nbytes
        while self._room < 0:
            self._room += self._kept.popitem(last=False)[1].nbytes


@torch.inference_mode()
def zero_deepstack_inputs(model: Any) -> None:
    for level in getattr(model, "deepstack_input_embeds", ()):
        level.zero_()


def sparse_placeholders(runner: Any, feature_ids: Sequence[int]) -> None:
    update_states = runner._update_states

    def mark_features_and_update(step: Any) -> Any:
        for request in step.scheduled_new_reqs:
            for image in request.mm_features or ():
                place = image.mm_position
                tokens = torch.tensor(request.prompt_token_ids[place.offset : place.offset + place.length])
                if place.is_embed is None and not (is_feature := torch.isin(tokens, torch.tensor(feature_ids))).all():
                    image.mm_position = dataclasses.replace(place, is_embed=is_feature)
        return update_states(step)

    runner._update_states = mark_features_and_update
