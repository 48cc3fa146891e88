"""The unit that travels from sampler to loss: a prompt, its images and its responses."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class VideoTokens:
    """How a model writes a video. Two frames share each patch."""

    pad: int
    side: int
    """A token covers a square of this many pixels a side."""
    around_pair: tuple[int, int] | None = None
    """The tokens that open and close each pair of frames, where a timestamp precedes each."""
    positions_per_second: float = 0.0
    """Without timestamps, the time is in the positions."""


@dataclass(frozen=True)
class SampledVideo:
    """Which frames of a video the model gets, and at which size."""

    size: tuple[int, int]
    resized_size: tuple[int, int]
    indices: tuple[int, ...]
    rate: float
    """The video's own frames a second."""
    pair_seconds: float
    """The time from one pair of frames to the next."""

    @property
    def times(self) -> tuple[float, ...]:
        return tuple(index / self.rate for index in self.indices)


class Visual(NamedTuple):
    """One image or video of a prompt, with its placeholder."""

    pixels: np.ndarray
    start: int
    length: int
    video: SampledVideo | None


@dataclass(frozen=True)
class Prompt:
    token_ids: np.ndarray
    """int32 [P], with each image's placeholder expanded."""
    images: tuple[np.ndarray, ...] = ()
    """uint8 [3, height, width] each, at the size the model sees. A video is among them as [pairs, 2, 3, ...]."""
    image_spans: tuple[tuple[int, int], ...] = ()
    """Start and length of each image's placeholder."""
    original_sizes: tuple[tuple[int, int], ...] = ()
    videos: tuple[SampledVideo, ...] = ()

    @property
    def image_sizes(self) -> tuple[tuple[int, int], ...]:
        """Without the videos, like `original_sizes`."""
        return tuple((image.shape[2], image.shape[1]) for image in self.images if image.ndim == 3)

    @property
    def visuals(self) -> list[Visual]:
        videos = iter(self.videos)
        return [
            Visual(pixels, *span, None if pixels.ndim == 3 else next(videos))
            for pixels, span in zip(self.images, self.image_spans, strict=True)
        ]


@dataclass(frozen=True)
class Response:
    token_ids: np.ndarray
    """int32 [R], as sampled, with the end token."""
    logprobs: np.ndarray
    """float32 [R], the rollout log-probs."""
    loss_mask: np.ndarray
    """bool [R], false for what tools wrote."""
    truncated: bool = False
    images: tuple[np.ndarray, ...] = ()
    """The images that tools returned, as in `Prompt`."""
    image_spans: tuple[tuple[int, int], ...] = ()
    routes: np.ndarray | None = None
    """uint8 [tokens, layers, top_k]: the engine's experts for each token but the last, which is no input.

    From the engine they cover prompt and response. In a `Group` they cover the response alone.
    """

    def after(self, prompt: Prompt) -> Prompt:
        """The prompt and this response, as the context of a further turn."""
        spans = tuple((len(prompt.token_ids) + start, length) for start, length in self.image_spans)
        token_ids = np.concatenate([prompt.token_ids, self.token_ids])
        return Prompt(token_ids, prompt.images + self.images, prompt.image_spans + spans, videos=prompt.videos)


@dataclass(frozen=True)
class Group:
    number: int
    """The group's number in the run's request order. Rows may repeat; these numbers do not."""
    prompt: Prompt
    responses: tuple[Response, ...]
    weight_version: int
    """The version of the weights that began the responses."""
    image_features: "Tensor | None" = None
    """[image tokens, hidden] from the engine, where the trainer would compute the same."""
    prompt_routes: np.ndarray | None = None
    """uint8 [P, layers, top_k], cut from the responses' when the group is built."""

    def __post_init__(self) -> None:
        routes = [response.routes for response in self.responses if response.routes is not None]
        if routes and self.prompt_routes is None:
            length = len(self.prompt.token_ids)
            # Copies, so that the repeats of the prompt's are freed.
            trimmed = (
                one if one.routes is None else replace(one, routes=one.routes[length:].copy()) for one in self.responses
            )
            object.__setattr__(self, "prompt_routes", routes[0][:length].copy())
            object.__setattr__(self, "responses", tuple(trimmed))


@dataclass(frozen=True)
class GroupShape:
    """All that batching needs to know of a group."""

    prompt_length: int
    response_lengths: tuple[int, ...]
    loss_tokens: tuple[int, ...]

    @classmethod
    def of(cls, group: Group) -> "GroupShape":
        lengths = tuple(len(response.token_ids) for response in group.responses)
        counted = tuple(int(response.loss_mask.sum()) for response in group.responses)
        return cls(len(group.prompt.token_ids), lengths, counted)
