"""The columns and entries that hold videos, and the frames that are taken."""

import base64
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from mm_rl.config.settings.data import DataSettings
from mm_rl.data.record import CellError, Record
from mm_rl.data.row import PixelLimits, Video, VideoOptions
from mm_rl.data.schemas import Schema
from mm_rl.data.video_sampling import Clip
from mm_rl.errors import RowError

FOLDER = Path("/data")
A, B = Video(FOLDER / "a.mp4"), Video(FOLDER / "b.mp4")
FRAMES = Video((FOLDER / "1.jpg", FOLDER / "2.jpg"))


def read(settings=None, **cells):
    schema, record = Schema(DataSettings(**settings or {}), FOLDER, "test"), Record({"answer": "1"} | cells)
    schema.check([record])
    return schema.row(record, "row 1")


def user(*parts, **entries):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "Q"}], **entries}]


@pytest.mark.parametrize(
    ("cells", "videos"),
    [
        ({"videos": ["a.mp4"]}, [A]),
        ({"Video": " a.mp4 "}, [A]),
        ({"problem": "<video>Q", "video_path": "file:///data/a.mp4"}, [A]),
        ({"videos": "['a.mp4' 'b.mp4']"}, [A, B]),
        ({"videos": [["1.jpg", "2.jpg"], "a.mp4"]}, [FRAMES, A]),
        ({"video": ["1.jpg", "2.jpg"]}, [FRAMES]),
        ({"videos": [{"video": ["file:///data/1.jpg", {"path": "2.jpg"}]}]}, [FRAMES]),
        ({"videos": [{"bytes": b"film", "path": "a.mp4"}]}, [Video(b"film")]),
        ({"videos": ["data:video/mp4;base64," + base64.b64encode(b"film").decode()]}, [Video(b"film")]),
        (
            {"videos": [{"type": "video", "video": "a.mp4", "FPS": "0.5", "nframes": None, "max_pixels": 900.0}]},
            [Video(A.source, VideoOptions(fps=0.5), PixelLimits(max_pixels=900))],
        ),
        ({"problem": "<image>Q", "video": "a.mp4"}, [A]),
        ({"problem": user({"type": "video", "video": "a.mp4"})}, [A]),
        ({"problem": user({"type": "video_url", "video_url": {"url": "a.mp4"}})}, [A]),
        ({"problem": user(videos=["a.mp4"])}, [A]),
        (
            {"problem": user({"type": "video", "nframes": 6}), "videos": ["a.mp4"]},
            [Video(A.source, VideoOptions(nframes=6))],
        ),
        ({"videos": [None], "video": "N/A"}, []),
    ],
)
def test_every_form_of_a_video(cells, videos):
    row = read(**{"problem": "Q"} | cells)
    assert (list(row.videos), row.question, row.warnings) == (videos, "<video>" * len(videos) + "Q", ())
    assert "ZmlsbQ" not in json.dumps([row.columns, row.extra_info])


def test_a_named_column_and_folder():
    row = read({"columns": {"videos": "clip"}, "image_dir": "/films"}, problem="Q <video>", clip="a.mp4")
    assert (row.videos, row.question) == ((Video(Path("/films/a.mp4")),), "Q <video>")


@pytest.mark.parametrize(
    ("cells", "warning"),
    [
        ({"problem": "<video>Q"}, "the row has no video"),
        ({"clip": "a.mp4"}, "data_columns.videos names"),
        ({"video_path": "a.mp4"}, "in video_path is left out"),
        ({"settings": {"multimodal": False}, "video_path": "a.mp4"}, "in video_path is left out"),
        ({"videos": [{"video": "a.mp4", "subtitles": "a.srt"}]}, "the entry subtitles of a video is left out"),
    ],
)
def test_what_is_not_read_is_warned_of(cells, warning):
    (found,) = read(**{"problem": "Q"} | cells).warnings
    assert warning in found


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"problem": "<video><video>Q"}, "2 <video> marker.s. but the row has 1 video"),
        ({"videos": ["https://example.com/a.mp4"]}, "is a URL"),
        ({"videos": ["a.mp4", "1.jpg"]}, "both videos and frames"),
        ({"problem": "<video>Q", "videos": []}, "videos gives no video"),
        ({"videos": [7]}, "7 is not a video"),
        ({"videos": [{"video": "a.mp4", "fps": 2, "nframes": 4}]}, "both fps and nframes"),
        ({"videos": [{"video": "a.mp4", "fps": "nan"}]}, "fps is 'nan'"),
        ({"videos": [{"video": "a.mp4", "nframes": 2.5}]}, "a whole number above 0"),
        ({"videos": [{"video": "a.mp4", "video_start": "0:05"}]}, "its seconds as a number"),
        ({"videos": [{"video": "a.mp4", "video_start": 3, "video_end": 2}]}, "not after its video_start"),
        ({"videos": [{"video": "a.mp4", "min_pixels": 9, "max_pixels": 4}]}, "a video's min_pixels is over"),
        ({"problem": user({"type": "video", "video": "b.mp4"})}, "both in the messages and in videos"),
        ({"problem": user({"type": "video"}), "videos": []}, "a video part, but the row has no video"),
        ({"settings": {"multimodal": False}}, "is_multimodal is false"),
    ],
)
def test_a_bad_video_entry_names_its_cause(cells, cause):
    with pytest.raises(CellError, match=cause):
        read(**{"problem": "Q", "videos": ["a.mp4"]} | cells)


def sample(count, rate, settings=None, **options):
    video = SimpleNamespace(count=count, rate=rate, size=(8, 8), subject="the video")
    clip = Clip.of(video, VideoOptions(**options), DataSettings(**settings or {}))
    return clip.sample(clip.pairs, video.size)


@pytest.mark.parametrize(
    ("count", "rate", "options", "indices", "pair_seconds"),
    [
        (40, 10, {}, (0, 6, 11, 17, 22, 28, 33, 39), 1),
        (40, 10, {"fps": 1.7}, (0, 8, 16, 23, 31, 39), 4 / 3),
        (40, 10, {"settings": {"video_fps": 1}}, (0, 13, 26, 39), 2),
        (40, 10, {"nframes": 2}, (0, 39), 4),
        (40, 10, {"max_frames": 5}, (0, 13, 26, 39), 2),
        (40, 10, {"settings": {"video_max_frames": 4}}, (0, 13, 26, 39), 2),
        (40, 10, {"video_start": 1, "video_end": 2}, (10, 13, 17, 20), 0.55),
        (10, 10, {"settings": {"video_min_frames": 6}}, (0, 2, 4, 5, 7, 9), 1 / 3),
        (3, 10, {"nframes": 100}, (0, 2), 0.3),
        (1, 10, {}, (0, 0), 0.2),
        # A list of frames is taken whole.
        (5, None, {}, (0, 1, 2, 3, 4, 4), 1),
        (4, None, {"sample_fps": 0.5}, (0, 1, 2, 3), 4),
    ],
)
def test_the_frames_that_are_taken(count, rate, options, indices, pair_seconds):
    taken = sample(count, rate, **options)
    assert (taken.indices, taken.pair_seconds) == (indices, pytest.approx(pair_seconds))


def test_a_part_beyond_the_end_and_a_video_of_many_hours_are_refused():
    with pytest.raises(RowError, match=r"lasts 4\.0 s, and has no frame"):
        sample(40, 10, video_start=5)
    with pytest.raises(RowError, match="over the limit of 6 hours"):
        sample(4, None, fps=1e-4)
