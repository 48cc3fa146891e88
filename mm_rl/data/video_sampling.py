"""Which of a video's frames the model gets, by the rules of `qwen_vl_utils`."""

import math
from dataclasses import dataclass

import numpy as np

from mm_rl.config.settings.data import DataSettings
from mm_rl.data.group import SampledVideo
from mm_rl.data.row import MAX_VIDEO_SECONDS, VideoOptions
from mm_rl.data.videos import OpenVideo
from mm_rl.errors import RowError


@dataclass(frozen=True)
class Clip:
    """The part of a video that a row asks for. Frames are counted in pairs, since two share a patch."""

    video: OpenVideo
    span: range
    rate: float
    pairs: int
    """What the row and the recipe ask for."""
    least_pairs: int

    @classmethod
    def of(cls, video: OpenVideo, options: VideoOptions, settings: DataSettings) -> "Clip":
        rate = video.rate or options.sample_fps or options.fps or settings.video_fps
        if (length := video.count / rate) > MAX_VIDEO_SECONDS:
            cure = "Cut it." if video.rate else "Raise its fps."
            raise RowError(f"{video.subject} is over the limit of {MAX_VIDEO_SECONDS // 3600} hours. {cure}")
        start, end = (min(seconds, length) for seconds in (options.video_start or 0, options.video_end or length))
        span = range(math.ceil(start * rate), min(math.floor(end * rate) + 1, video.count))
        if not span:
            raise RowError(f"{video.subject} lasts {length:.1f} s, and has no frame from video_start to video_end.")
        most = options.max_frames or max(settings.video_max_frames, options.min_frames or 0)
        least = min(options.min_frames or settings.video_min_frames, most)
        # A list's frames were chosen by someone, so an odd one is repeated and not dropped.
        available = max(len(span) // 2, 1) if video.rate else math.ceil(len(span) / 2)
        if options.nframes:
            pairs = round(options.nframes / 2)
        else:
            by_rate = len(span) / rate * (options.fps or settings.video_fps) // 2 if video.rate else available
            pairs = int(min(max(by_rate, math.ceil(least / 2)), most // 2))
        pairs = min(max(pairs, 1), available)
        return cls(video, span, rate, pairs, min(math.ceil(least / 2), pairs))

    def sample(self, pairs: int, resized_size: tuple[int, int]) -> SampledVideo:
        """Evenly spaced frames, from the first to the last."""
        span, count = self.span, 2 * pairs
        if count > len(span):
            indices = [*span, span[-1]]
        else:
            indices = np.linspace(span[0], span[-1], count).round().astype(int).tolist()
        # The engine holds this in fp32, and a position is its multiple rounded down.
        pair_seconds = float(np.float32(2 / (count / max(len(span), count) * self.rate)))
        return SampledVideo(self.video.size, resized_size, tuple(indices), self.rate, pair_seconds)
