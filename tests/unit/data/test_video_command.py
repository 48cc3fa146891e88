"""`mm-rl data` on rows with videos."""

import json
import sys

import numpy as np
import pytest
from PIL import Image
from support.videos import noise, write_video

from mm_rl.cli.main import main

FRAMES = noise(40, 90, 60)


@pytest.fixture
def data(tmp_path, monkeypatch, capsys):
    write_video(tmp_path / "a.mkv", FRAMES)

    def run(names, *arguments):
        rows = ({"problem": "<video>Q", "answer": 1, "videos": [name]} for name in names)
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        monkeypatch.setattr(sys, "argv", ["mm-rl", "data", *map(str, (tmp_path / "a.jsonl", *arguments))])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, *capsys.readouterr()

    return run


def test_it_lists_and_saves_the_frames_and_names_a_broken_file(data, tmp_path):
    (tmp_path / "b.mp4").write_text("Not found")
    status, out, err = data(["a.mkv", "b.mp4", "a.mkv"], "--show", 1, "--frames", tmp_path / "frames")
    assert "90 x 60, 8 frames at 0.00, 0.60, 1.10, 1.70, 2.20, 2.80, 3.30, 3.90 s" in out
    assert "videos    2, with 8 to 8 frames taken" in out and "repeats   1" in out
    assert status == 2 and "row 2: the video" in err and "b.mp4 is cut off, or not in a known format" in err
    saved = sorted((tmp_path / "frames").iterdir())
    np.testing.assert_array_equal([Image.open(file) for file in saved], FRAMES[[0, 6, 11, 17, 22, 28, 33, 39]])


def test_with_a_model_it_gives_the_frames_that_fit(data, qwen):
    status, out, err = data(["a.mkv"], "--json", "--model", qwen(), "--max-prompt-length", 320)
    (video,) = json.loads(out)["videos"]
    assert (status, video["frames"], video["times"]) == (0, [0, 13, 26, 39], [0, 1.3, 2.6, 3.9])
    assert (video["size"], video["resized_size"]) == ([90, 60], [392, 280])
    assert "a video gets fewer frames" in err
