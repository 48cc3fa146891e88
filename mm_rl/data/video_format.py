"""How a Qwen model turns videos into tokens, and how a row's videos are fitted to a number of tokens."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mm_rl.config.settings.data import DataSettings
from mm_rl.data.group import SampledVideo, VideoTokens
from mm_rl.data.image_format import ImageFormat
from mm_rl.data.record import Warn
from mm_rl.data.row import PixelLimits, Video
from mm_rl.data.video_sampling import Clip
from mm_rl.data.videos import open_video

# The tokens of a pair of frames that `qwen_vl_utils` allows, and that the models were trained with.
_LEAST_TOKENS, _MOST_TOKENS = 128, 768


class PromptVideo(NamedTuple):
    """A row's video before it is fitted."""

    clip: Clip
    limits: PixelLimits
    """Of one frame: the row's own, filled in from the recipe."""


@dataclass(frozen=True)
class VideoFormat:
    tokens: VideoTokens
    images: ImageFormat
    settings: DataSettings
    tokenize: Callable[[str], list[int]]

    def open(self, video: Video, origin: str) -> PromptVideo:
        clip = Clip.of(open_video(video, origin), video.options, self.settings)
        own, settings, token = video.limits, self.settings, self.tokens.side**2
        least = own.min_pixels or settings.video_min_pixels
        most = own.max_pixels or max(settings.video_max_pixels or _MOST_TOKENS * token, least or 0)
        least = min(least or _LEAST_TOKENS * token, most)
        if video.options.total_pixels:
            most = max(min(most, video.options.total_pixels // clip.pairs), least)
        return PromptVideo(clip, own._replace(min_pixels=least, max_pixels=most))

    def fit(self, videos: Sequence[PromptVideo], budget: float, warn: Warn = lambda _: None) -> list[SampledVideo]:
        """Within the budget if they can be: with fewer pixels, and at their least size with fewer frames.

        Both limits are the same for all of a row's videos, so that the largest and the longest shrink first.
        """
        pairs = max(video.clip.pairs for video in videos)
        area = max(video.limits.max_pixels or 0 for video in videos)

        def too_long(pairs: int, area: int) -> bool:
            return self.length([self._within(video, pairs, area) for video in videos]) > budget

        if too_long(pairs, 0):
            pairs, area = bisect.bisect(range(1, pairs), False, key=lambda pairs: too_long(pairs, 0)), 0
        elif too_long(pairs, area):
            area = bisect.bisect(range(1, area), False, key=lambda area: too_long(pairs, area))
        fitted = [self._within(video, pairs, area) for video in videos]
        if any(len(one.indices) < 2 * video.clip.pairs for one, video in zip(fitted, videos, strict=True)):
            warn("a video gets fewer frames, to fit max_prompt_length. Raise that, or lower video_min_pixels.")
        return fitted

    def length(self, videos: Sequence[SampledVideo]) -> int:
        return sum(len(self.placeholder(video)) for video in videos)

    def placeholder(self, video: SampledVideo) -> list[int]:
        """The ids that replace the template's video token; with timestamps, also the two tokens around it."""
        width, height = video.resized_size
        pads = [self.tokens.pad] * (width * height // self.tokens.side**2)
        if not self.tokens.around_pair:
            return pads * (len(video.indices) // 2)
        opening, closing = self.tokens.around_pair
        ids: list[int] = []
        for text in self.timestamps(video):
            ids += [*self.tokenize(text), opening, *pads, closing]
        return ids

    def timestamps(self, video: SampledVideo) -> list[str]:
        times = video.times if self.tokens.around_pair else ()
        return [f"<{(first + second) / 2:.1f} seconds>" for first, second in zip(times[::2], times[1::2], strict=True)]

    def decode(self, video: PromptVideo, sampled: SampledVideo) -> np.ndarray:
        """uint8 [pairs, 2, 3, height, width]. Only one frame at a time is held at its full size."""
        width, height = sampled.resized_size
        pixels = np.empty((len(sampled.indices), 3, height, width), np.uint8)
        for number, frame in enumerate(video.clip.video.frames(sampled.indices)):
            pixels[number] = self.images.resize(frame, sampled.resized_size).numpy()
        return pixels.reshape(-1, 2, 3, height, width)

    def _within(self, video: PromptVideo, pairs: int, area: int) -> SampledVideo:
        clip, limits = video
        limits = limits._replace(max_pixels=max(min(area, limits.max_pixels or 0), limits.min_pixels or 0))
        size = self.images.within_limits(clip.video.size, limits)
        return clip.sample(max(min(pairs, clip.pairs), clip.least_pairs), size)
