"""Opening a video, which is a file or a list of images, and decoding chosen frames of it."""

import contextlib
import io
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image

from mm_rl.data.image_cells import IMAGE_SUFFIX
from mm_rl.data.images import decode_image
from mm_rl.data.row import MAX_IMAGE_PIXELS, MAX_VIDEO_BYTES, MAX_VIDEO_FRAMES, ImageSource, Video
from mm_rl.errors import RowError

# FFmpeg knows more, but some of those are playlists, which open other files and addresses.
_CONTAINERS = "mov,matroska,avi,flv,mpeg,mpegts,ogg,asf,gif"
_FORMATS = "MP4, MOV, MKV, WebM, AVI, FLV, MPEG, TS, Ogg, WMV, GIF"
_DECODER_THREADS = 4
_REPLACE = "Replace it, or remove the row."


class OpenVideo(Protocol):
    """So many frames at a constant rate. Its methods raise `RowError`."""

    subject: str
    """The row and the video, for messages."""
    count: int
    rate: float | None
    """Frames a second. A list of images has none."""
    size: tuple[int, int]

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        """Upright and in RGB. `indices` do not fall, and may repeat."""


def open_video(video: Video, origin: str) -> OpenVideo:
    source = video.source
    if isinstance(source, tuple):
        return _FrameList(source, origin, f"{origin}: a list of frames")
    if isinstance(source, bytes):
        return _VideoFile(source, f"{origin}: an embedded video")
    subject = f"{origin}: the video {source}"
    try:
        status = source.stat()
        if stat.S_ISDIR(status.st_mode):
            files = [file for file in source.iterdir() if IMAGE_SUFFIX.search(file.name) and file.name[0] != "."]
            return _FrameList(sorted(files, key=_by_numbers), origin, subject)
    except FileNotFoundError:
        raise RowError(f"{subject} does not exist. Give a path relative to the data file, or a full one.") from None
    except (OSError, ValueError) as error:
        raise RowError(f"{subject} cannot be read ({error}). Check its path and permissions.") from None
    if not stat.S_ISREG(status.st_mode):
        raise RowError(f"{subject} is not a file. Give the path of one video.")
    if status.st_size > MAX_VIDEO_BYTES:
        raise RowError(f"{subject} is over the limit of {MAX_VIDEO_BYTES // 2**30} GiB. Cut it, or scale it down.")
    return _VideoFile(source, subject)


def _by_numbers(file: Path) -> list[Any]:
    """Puts 2.jpg before 10.jpg."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", file.name))]


class _FrameList:
    rate: float | None = None

    def __init__(self, sources: Sequence[ImageSource], origin: str, subject: str) -> None:
        if not sources:
            raise RowError(f"{subject} holds no image. Give a video file, or a folder of its frames.")
        self._sources, self._origin, self.subject = sources, origin, subject
        self.count, self.size = len(sources), decode_image(sources[0], origin).size

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        for index in indices:
            frame = decode_image(self._sources[index], self._origin)
            if frame.size != self.size:
                raise RowError(
                    f"{self.subject} has frames of {self.size[0]} x {self.size[1]}, but its frame {index + 1} is "
                    f"{frame.width} x {frame.height}. Give them one size."
                )
            yield frame


class _VideoFile:
    """Frames are counted from the file's packets, since headers often lack the count or have it wrong."""

    rate: float | None

    def __init__(self, source: Path | bytes, subject: str) -> None:
        self._source, self.subject = source, subject
        with self._open() as (container, stream):
            stamps, is_key = self._list_packets(container, stream)
            tick, declared = float(stream.time_base), float(stream.average_rate or stream.guessed_rate or 0)
            # AVI stores no times of display, so FFmpeg's are wrong where frames are stored out of order.
            timed = None not in stamps and not (container.format.name == "avi" and stream.codec_context.has_b_frames)
        self._timed = timed
        self._stamps = np.array(stamps) if timed else np.arange(len(stamps))
        self._keys = np.flatnonzero(is_key) if timed else np.empty(0, int)
        # Frames that are displayed before a leading key frame refer to a part that was cut away.
        self._shown = np.sort(self._stamps[self._stamps >= self._stamps[0]] if is_key[0] else self._stamps)
        self.count = len(self._shown)
        seconds = float(self._shown[-1] - self._shown[0]) * tick if timed else 0.0
        # Times are rounded to the file's ticks, so the declared rate is the exact one where it fits.
        fits = not seconds or abs(declared * seconds - self.count + 1) < 0.5
        self.rate = rate = (declared or 1.0) if fits else (self.count - 1) / seconds
        if seconds:
            # At a variable rate, each step of the mean rate gets the frame that is on display then.
            steps = self._shown[0] + np.arange(self.count) / rate / tick + np.median(np.diff(self._shown)) / 2
            self._shown = self._shown[np.searchsorted(self._shown, steps, "right") - 1]
        (first,) = self.frames([0])
        self.size = first.size

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        """Decodes from the last key frame before each, and passes over the packets between."""
        wanted = self._shown[list(indices)].tolist()
        starts, done, skipped, decoded = list(map(self._first_packet, wanted)), 0, False, 0
        with self._open() as (container, stream):
            stream.thread_type, stream.codec_context.thread_count = "AUTO", _DECODER_THREADS
            number = -1
            for packet in container.demux(stream):
                number += _is_shown(packet)
                if starts[done] and number < starts[done]:
                    skipped = True
                    continue
                if skipped:
                    stream.codec_context.flush_buffers()
                    skipped = False
                for frame in packet.decode():
                    stamp, decoded = frame.pts if self._timed else decoded, decoded + 1
                    while stamp is not None and stamp >= wanted[done]:
                        yield self._upright(frame)
                        if (done := done + 1) == len(wanted):
                            return
        raise RowError(f"{self.subject} is damaged: its frame {indices[done] + 1} cannot be decoded. {_REPLACE}")

    def _first_packet(self, stamp: int) -> int:
        earlier = self._keys[self._stamps[self._keys] <= stamp]
        return int(earlier[-1]) if len(earlier) else 0

    def _upright(self, frame: Any) -> Image.Image:
        self._check_size(frame)
        if frame.is_corrupt:
            raise RowError(f"{self.subject} is damaged near {frame.time or 0:.1f} s. {_REPLACE}")
        return Image.fromarray(np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)))

    def _check_size(self, sized: Any) -> None:
        if sized.width * sized.height > MAX_IMAGE_PIXELS:
            raise RowError(
                f"{self.subject} is {sized.width} x {sized.height}, over the limit of {MAX_IMAGE_PIXELS:,} pixels. "
                "Scale it down."
            )

    def _list_packets(self, container: Any, stream: Any) -> tuple[list[int | None], list[bool]]:
        """Each frame's time stamp in the order of decoding, and whether decoding can start there."""
        stamps, is_key, end = [], [], 0.0
        # The declared length may be that of the sound.
        for packet in container.demux():
            if packet.is_corrupt:
                raise RowError(f"{self.subject} is cut off or damaged after {end:.1f} s. {_REPLACE}")
            if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base))
            if packet.stream is stream and _is_shown(packet):
                stamps.append(packet.pts)
                is_key.append(packet.is_keyframe)
                if len(stamps) > MAX_VIDEO_FRAMES:
                    raise RowError(f"{self.subject} is over the limit of {MAX_VIDEO_FRAMES:,} frames. Cut it.")
        if not stamps:
            raise RowError(f"{self.subject} has no frame. {_REPLACE}")
        if (declared := (container.duration or 0) / 1e6) > 1.05 * end + 1:
            raise RowError(f"{self.subject} is cut off after {end:.1f} of its {declared:.1f} s. {_REPLACE}")
        return stamps, is_key

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[Any, Any]]:
        import av

        file = container = None
        try:
            file = io.BytesIO(self._source) if isinstance(self._source, bytes) else self._source.open("rb")
            options = {"format_whitelist": _CONTAINERS}
            with file, av.open(file, "r", container_options=options, metadata_errors="ignore") as container:
                cover = av.stream.Disposition.attached_pic
                if not (streams := [stream for stream in container.streams.video if not stream.disposition & cover]):
                    raise RowError(f"{self.subject} has no video track. {_REPLACE}")
                if streams[0].codec_context is None:
                    raise RowError(f"{self.subject} has a codec that cannot be decoded. Convert it to H.264.")
                self._check_size(streams[0].codec_context)
                yield container, streams[0]
        except (av.FFmpegError, OSError) as error:
            if file is None:
                raise RowError(f"{self.subject} cannot be read ({error.strerror}). Check its permissions.") from None
            if container is None:
                raise RowError(
                    f"{self.subject} is cut off, or not in a known format ({_FORMATS}). {_REPLACE}"
                ) from None
            raise RowError(f"{self.subject} cannot be decoded ({error.strerror}). {_REPLACE}") from None


def _is_shown(packet: Any) -> bool:
    """A clip that was cut without encoding keeps hidden frames from the key frame before it."""
    return bool(packet.size) and not packet.is_discard
