"""Decoding: the right frames of every kind of file, and a cause for every file that is refused."""

import os

import av
import numpy as np
import pytest
from PIL import Image
from support.videos import noise, write_video

from mm_rl.data.row import Video
from mm_rl.data.videos import open_video
from mm_rl.errors import RowError

COUNT = 60


def numbered(count=COUNT):
    """Each frame spells its number in eight bars, which survive compression."""
    bits = np.unpackbits(np.arange(count, dtype=np.uint8)[:, None], axis=1)
    return np.tile((bits * 255).repeat(16, axis=1)[:, None, :, None], (1, 64, 1, 3))


def numbers(video, indices):
    return [int(np.packbits(np.asarray(frame)[32, 8::16, 1] > 128)[0]) for frame in video.frames(indices)]


def opened(source):
    return open_video(Video(source), "row 1")


_REORDERED = {"codec": "libx264", "g": "12", "x264-params": "bframes=3:b-adapt=0:scenecut=0:open-gop=1"}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((f"h264.{suffix}", _REORDERED) for suffix in ("mp4", "mov", "mkv", "avi", "ts", "flv")),
        ("ntsc.mkv", _REORDERED | {"rate": "30000/1001"}),
        ("hevc.mp4", {"codec": "libx265", "x265-params": "keyint=12:log-level=none"}),
        ("vp9.webm", {"codec": "libvpx-vp9", "g": "12", "deadline": "realtime"}),
        ("av1.mp4", {"codec": "libsvtav1", "g": "12", "preset": "10"}),
        ("mpeg4.avi", {"codec": "mpeg4"}),
        ("mpeg2.mpg", {"codec": "mpeg2video", "bf": "2"}),
        ("100%d.avi", {"codec": "mjpeg"}),
        ("animation.gif", {"codec": "gif"}),
    ],
)
def test_the_frames_that_are_asked_for(tmp_path, name, options):
    path = write_video(tmp_path / name, numbered(), **{"rate": 25} | options)
    for video in (opened(path), opened(path.read_bytes())):
        rate = 30000 / 1001 if "rate" in options else 25
        assert (video.count, video.rate, video.size) == (COUNT, pytest.approx(rate), (128, 64))
        for indices in ([0, 0, 11, 12, 13, 47, 59], [23, 46], [59], list(range(COUNT))):
            assert numbers(video, indices) == indices


def test_a_variable_rate_gives_the_frame_on_display_at_each_time(tmp_path):
    video = opened(write_video(tmp_path / "a.mkv", numbered(5), stamps=[0, 1, 2, 3, 40]))
    assert (video.count, video.rate) == (5, 1)
    assert numbers(video, range(5)) == [0, 3, 3, 3, 4]


def test_a_clip_that_was_cut_without_encoding_hides_the_frames_before_its_start(tmp_path):
    video = opened(write_video(tmp_path / "a.mp4", numbered(), stamps=range(-5, COUNT - 5), **_REORDERED))
    assert video.count == COUNT - 5
    assert numbers(video, [0, 6, 7, 30, 54]) == [5, 11, 12, 35, 59]


def test_a_phone_video_is_turned_upright(tmp_path):
    content = write_video(tmp_path / "a.mov", frames := noise(2, 8, 4), codec="png").read_bytes()
    # The track header's matrix, which here turns the picture a quarter clockwise.
    at = content.index(b"tkhd") + 44
    turn = np.array([0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30], ">i4").tobytes()
    video = opened(content[:at] + turn + content[at + 36 :])
    assert video.size == (4, 8)
    np.testing.assert_array_equal(next(video.frames([1])), np.rot90(frames[1], -1))


def refusal(source):
    with pytest.raises(RowError, match=r"^row 1: ") as caught:
        video = opened(source)
        list(video.frames(range(video.count)))
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "muxing"), [("a.mp4", None), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", None), ("a.avi", None)]
)
def test_half_a_download_is_refused(tmp_path, name, muxing):
    content = write_video(tmp_path / name, noise(COUNT, 64, 64), codec="mpeg4", muxing=muxing).read_bytes()
    assert "cut off" in refusal(content[: len(content) // 2])


def test_damage_inside_is_refused(tmp_path):
    content = bytearray(write_video(tmp_path / "a.mp4", noise(COUNT, 64, 64), codec="libx264").read_bytes())
    content[len(content) // 3 : len(content) // 2] = bytes(len(content) // 2 - len(content) // 3)
    assert any(cause in refusal(bytes(content)) for cause in ("cannot be decoded", "damaged"))


def test_what_is_no_video_is_refused_with_its_cause(tmp_path):
    write_video(tmp_path / "real.mp4", numbered(), codec="mpeg4")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile real.mp4\n")
    (tmp_path / "page.mp4").write_text("<html>404</html>")
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "nothing").mkdir()
    os.mkfifo(tmp_path / "pipe.mp4")
    with (tmp_path / "huge.mp4").open("wb") as sparse:
        sparse.truncate(2**31 + 1)
    with av.open(str(tmp_path / "sound.mp4"), "w") as container:
        stream, sound = container.add_stream("aac", 8000), np.zeros((2, 1024), np.float32)
        (frame := av.AudioFrame.from_ndarray(sound, "fltp", "stereo")).sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode()])
    for name, cause in {
        "list.mp4": "not in a known format",
        "page.mp4": "not in a known format",
        "empty.mp4": "not in a known format",
        "gone.mp4": "does not exist",
        "nothing": "holds no image",
        "pipe.mp4": "is not a file",
        "huge.mp4": "over the limit of 2 GiB",
        "sound.mp4": "has no video track",
    }.items():
        assert cause in refusal(tmp_path / name), name


def test_a_huge_picture_is_refused_before_it_is_decoded(tmp_path):
    content = write_video(tmp_path / "a.avi", noise(2, 8, 4)).read_bytes()
    at = content.index(b"strf") + 12
    assert "9000 x 9000, over the limit" in refusal(content[:at] + np.int32([9000, 9000]).tobytes() + content[at + 8 :])


def test_a_folder_gives_its_images_in_the_order_of_their_numbers_and_they_must_have_one_size(tmp_path):
    for number, frame in enumerate(numbered(12)):
        Image.fromarray(frame).save(tmp_path / f"frame{number}.png")
    (tmp_path / "._frame0.png").write_text("What macOS leaves.")
    assert numbers(opened(tmp_path), range(12)) == list(range(12))
    Image.new("RGB", (5, 5)).save(tmp_path / "frame3.png")
    assert "frames of 128 x 64, but its frame 4 is 5 x 5" in refusal(tmp_path)
