"""Reading every row as training would, and counting what it finds."""

import hashlib
import json
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from mm_rl.config.settings.data import DataSettings
from mm_rl.data.group import Prompt, SampledVideo
from mm_rl.data.images import decode_image
from mm_rl.data.left_out import RowWarnings
from mm_rl.data.row import Row, Rows
from mm_rl.data.video_sampling import Clip
from mm_rl.data.videos import open_video
from mm_rl.errors import RowError

_FAULTS_KEPT = 10


@dataclass(frozen=True)
class SeenRow:
    row: Row
    image_sizes: list[tuple[int, int]]
    tokens: int | None = None
    dropped: str | None = None
    """Why training would drop the row."""
    videos: tuple[SampledVideo, ...] = ()


class Survey:
    """Statistics of a file's rows. `measure` gives a row's prompt, or why the row would be dropped."""

    def __init__(
        self, settings: DataSettings, warnings: RowWarnings, measure: Callable[[Row], Prompt | str] | None = None
    ) -> None:
        self._settings, self._warnings, self._measure = settings, warnings, measure
        self._digests: set[bytes] = set()
        self.sources: Counter[str] = Counter()
        self.answers: Counter[str] = Counter()
        self.image_sizes: Counter[tuple[int, int]] = Counter()
        self.video_frames: Counter[int] = Counter()
        self.lengths: Counter[int] = Counter()
        self.bad = self.dropped = self.warned = 0
        self.first_faults: list[str] = []
        self.first_drops: list[str] = []

    @property
    def good(self) -> int:
        return self.sources.total()

    @property
    def repeats(self) -> int:
        """Rows with the messages and pixels of an earlier row."""
        return self.good - len(self._digests)

    def scan(self, rows: Rows, limit: int | None = None) -> Iterator[SeenRow]:
        for index in range(len(rows))[:limit]:
            try:
                seen = self._see(rows[index])
            except RowError as error:
                self.bad += 1
                self.first_faults = [*self.first_faults, str(error)][:_FAULTS_KEPT]
            else:
                yield seen

    def _see(self, row: Row) -> SeenRow:
        digest, sizes = hashlib.sha256(json.dumps(row.messages).encode()), []
        for source in row.images:
            image = decode_image(source, row.origin)
            sizes.append(image.size)
            digest.update(repr(image.size).encode() + image.tobytes())
        prompt = self._measure(row) if self._measure else None
        videos = prompt.videos if isinstance(prompt, Prompt) else self._decode_videos(row)
        digest.update(repr(row.videos).encode())

        self._warnings.add(row.origin, *row.warnings)
        self.warned += bool(row.warnings)
        self._digests.add(digest.digest()[:12])
        self.sources[row.data_source] += 1
        self.answers[str(row.answer)[:200]] += 1
        self.image_sizes.update(sizes)
        self.video_frames.update(len(video.indices) for video in videos)
        if isinstance(prompt, str):
            self.dropped += 1
            self.first_drops = [*self.first_drops, prompt][:_FAULTS_KEPT]
            return SeenRow(row, sizes, dropped=prompt, videos=videos)
        if prompt:
            self.lengths[len(prompt.token_ids)] += 1
        return SeenRow(row, sizes, tokens=len(prompt.token_ids) if prompt else None, videos=videos)

    def _decode_videos(self, row: Row) -> tuple[SampledVideo, ...]:
        """The frames that would be taken without a limit on the prompt's length."""
        clips = [Clip.of(open_video(video, row.origin), video.options, self._settings) for video in row.videos]
        sampled = tuple(clip.sample(clip.pairs, clip.video.size) for clip in clips)
        for clip, video in zip(clips, sampled, strict=True):
            deque(clip.video.frames(video.indices), maxlen=0)
        return sampled
