"""Requests and answers of vLLM's two routes that take and give token ids.

Text goes to /v1/completions, which every proxy forwards. Only /inference/v1/generate takes processed images.
"""

import base64
import json
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from mm_rl.data.group import Prompt, Response
from mm_rl.data.image_format import ImageFormat
from mm_rl.errors import RunError
from mm_rl.rollout.visual_inputs import cache_key, engine_inputs, modality, pixel_hash

TEXT_ROUTE, IMAGE_ROUTE = "/v1/completions", "/inference/v1/generate"
# vLLM's numbers for a tensor's raw bytes in msgpack, and for an answer that holds all n samples.
_RAW_VIEW, _FINAL_ONLY = 3, 2


def route_of(prompt: Prompt) -> str:
    return IMAGE_ROUTE if prompt.images else TEXT_ROUTE


def request_body(prompt: Prompt, sampling: dict[str, Any], features: dict[str, Any] | None, salt: str) -> bytes:
    """The encoded request. `salt` keeps it from hitting other weights' cache entries, even if a reset failed."""
    token_ids = prompt.token_ids.tolist()
    if features:
        parameters = sampling | {"detokenize": "stop" in sampling, "output_kind": _FINAL_ONLY}
        body = {"token_ids": token_ids, "features": features, "sampling_params": parameters}
    else:
        body = {"prompt": token_ids, "return_token_ids": True, "return_tokens_as_token_ids": True, **sampling}
    return json.dumps(body | {"cache_salt": salt}).encode()


def pack_images(
    prompt: Prompt, images: ImageFormat, fields: Mapping[str, tuple[str, bool]], dtype: torch.dtype, salt: str
) -> dict[str, Any]:
    """The tower's inputs, so that the server cannot see an image other than the trainer's."""
    features: dict[str, Any] = {"mm_hashes": {}, "mm_placeholders": {}, "kwargs_data": {}}
    for visual in prompt.visuals:
        if visual.video and "pixel_values_videos" not in fields:
            raise RunError("The servers run a version of mm_rl that takes no video. Start them with this version.")
        inputs = engine_inputs(visual, images, dtype)
        item = {name: _element(tensor, *fields[name]) for name, tensor in inputs.items() if name in fields}
        for name, value in (
            ("mm_hashes", salt + cache_key(visual, pixel_hash(visual.pixels))),
            ("mm_placeholders", {"offset": visual.start, "length": visual.length}),
            ("kwargs_data", base64.b64encode(msgspec.msgpack.encode(item)).decode()),
        ):
            features[name].setdefault(modality(visual), []).append(value)
    return features


def _element(tensor: Tensor, batching: str, keep_on_cpu: bool) -> dict[str, Any]:
    """A `MultiModalFieldElem` as vLLM's msgpack decoder reads it."""
    options: dict[str, Any] = {"keep_on_cpu": keep_on_cpu}
    if batching == "flat":
        options |= {"slices": [[(0, len(tensor), None)]], "dim": 0}
    else:
        (tensor,) = tensor
    raw = msgspec.msgpack.Ext(_RAW_VIEW, tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return {"data": (str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), raw), "field": (batching, options)}


def read_responses(answer: Any, samples: int, max_tokens: int, vocabulary: int) -> tuple[Response, ...]:
    """Raises ValueError unless the answer holds so many whole responses."""
    try:
        choices = sorted(answer["choices"], key=lambda choice: choice["index"])
        if [choice["index"] for choice in choices] != list(range(samples)):
            raise ValueError(f"{len(choices)} responses for {samples}")
        return tuple(_response(choice, max_tokens, vocabulary) for choice in choices)
    except (KeyError, TypeError, AttributeError, OverflowError):
        raise ValueError("no token ids with their log-probs") from None


def _response(choice: dict[str, Any], max_tokens: int, vocabulary: int) -> Response:
    reason, reported = choice["finish_reason"], choice["logprobs"]
    if reason not in ("stop", "length"):
        raise ValueError(f"a response ended by {reason!r:.40}")
    values = (
        [token["logprob"] for token in reported["content"]] if "content" in reported else reported["token_logprobs"]
    )
    token_ids, logprobs = np.array(choice["token_ids"], np.int32), np.array(values, np.float32)
    if token_ids.ndim != 1 or token_ids.shape != logprobs.shape or not np.isfinite(logprobs).all():
        raise ValueError("not one log-prob for each token")
    if not (max_tokens if reason == "length" else 1) <= len(token_ids) <= max_tokens:
        raise ValueError(f"a response ended by {reason} after {len(token_ids)} of {max_tokens} tokens")
    if not 0 <= token_ids.min() <= token_ids.max() < vocabulary:
        raise ValueError("a token beyond the vocabulary")
    return Response(token_ids, logprobs, np.ones(len(token_ids), bool), truncated=reason == "length")
