import base64
import contextlib
import datetime
import io
import json
import random
import resource

import numpy as np
import pytest
from PIL import Image

from mm_rl.reporting.history import LoggedGroup, LoggedSample, RunHistory, read_metrics


def group(images=(), answer="4", response="Answer: 4<|im_end|>", score=1.0):
    sample = LoggedSample(response, 5, score, 0.5, True, None)
    return LoggedGroup("a.jsonl row 3", "sums", "2+2?", answer, True, list(images), [(56, 28)] * len(images), [sample])


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def on_disk(folder):
    text = (folder / "metrics.jsonl").read_text()
    assert text == "" or text.endswith("\n")
    return [strict(line) for line in text.splitlines()]


def logged(folder, one):
    RunHistory(folder, None).append({"iteration": 12}, [one])
    return strict((folder / "rollouts/iter_0000012.json").read_bytes())


@contextlib.contextmanager
def room_for(size):
    """Writes stop part-way at this file size, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_lines_are_strict_json(tmp_path):
    values = {"a": float("nan"), "b": -float("inf"), "c": np.float32(0.5), "d": 7}
    RunHistory(tmp_path / "new", None).append({**values, "iteration": 1.0})
    assert (tmp_path / "new/metrics.jsonl").read_text() == '{"iteration": 1, "a": null, "b": null, "c": 0.5, "d": 7}\n'


@pytest.mark.parametrize(("resume_after", "left"), [(None, []), (0, [0]), (2, [0, 1, 2]), (9, [0, 1, 2, 3])])
def test_a_resume_forgets_later_iterations(tmp_path, resume_after, left):
    history = RunHistory(tmp_path, None)
    for iteration in range(4):
        history.append({"iteration": iteration}, [group()])
    (tmp_path / "rollouts/.iter_0000004.json.77.partial").write_text("{")
    (tmp_path / "rollouts/notes.txt").write_text("the user's")
    RunHistory(tmp_path, resume_after)
    assert on_disk(tmp_path) == [{"iteration": iteration} for iteration in left]
    names = sorted(path.name for path in (tmp_path / "rollouts").iterdir())
    assert names == [f"iter_000000{iteration}.json" for iteration in left] + ["notes.txt"]


def test_a_kill_at_any_byte_leaves_each_iteration_once(tmp_path):
    first, second = b'{"iteration": 1, "a": 1}\n', b'{"iteration": 2, "a": 1}\n'
    for cut in range(len(second) + 1):
        (tmp_path / "metrics.jsonl").write_bytes(first + second[:cut])
        RunHistory(tmp_path, 1).append({"iteration": 2, "a": 2})
        assert on_disk(tmp_path) == [{"iteration": 1, "a": 1}, {"iteration": 2, "a": 2}]


def test_an_iteration_recorded_again_replaces_its_line(tmp_path):
    RunHistory(tmp_path, None).append({"iteration": 0, "a": 1})
    history = RunHistory(tmp_path, 0)
    history.append({"iteration": 0, "a": 22})
    history.append({"iteration": 1, "a": 3})
    assert on_disk(tmp_path) == [{"iteration": 0, "a": 22}, {"iteration": 1, "a": 3}]


def test_reading_skips_damage_and_changes_nothing(tmp_path):
    assert read_metrics(tmp_path) == []
    content = b'{"iteration": 1, "a": null}\n\0\0\xff\n[1]\n{"a": 1}\n\n{"iteration": 2}\n{"iteration": 3, "a'
    (tmp_path / "metrics.jsonl").write_bytes(content)
    assert read_metrics(tmp_path) == [{"iteration": 1, "a": None}, {"iteration": 2}]
    assert (tmp_path / "metrics.jsonl").read_bytes() == content


@pytest.mark.parametrize("by_flush", [True, False])
def test_a_full_disk_tears_and_loses_no_line(tmp_path, by_flush):
    history = RunHistory(tmp_path, None)
    history.append({"iteration": 1})
    for iteration in (2, 3):
        with pytest.raises(OSError), room_for(25):
            history.append({"iteration": iteration})
        assert on_disk(tmp_path) == [{"iteration": 1}]
    if by_flush:
        history.flush()
        assert len(on_disk(tmp_path)) == 3
    history.append({"iteration": 4})
    assert [line["iteration"] for line in on_disk(tmp_path)] == [1, 2, 3, 4]


def test_rollouts_that_do_not_fit_leave_no_file(tmp_path):
    history = RunHistory(tmp_path, None)
    with pytest.raises(OSError), room_for(100):
        history.append({"iteration": 1}, [group()])
    history.flush()
    assert on_disk(tmp_path) == [{"iteration": 1}]
    assert list((tmp_path / "rollouts").iterdir()) == []


def test_the_rollouts_format(tmp_path):
    sample = {"response": "四<|im_end|>", "length": 5, "score": 1.0, "reward": 0.5, "correct": True, "failure": None}
    row = {"origin": "a.jsonl row 3", "data_source": "sums", "prompt": "2+2?", "answer": "4", "kept": True}
    assert logged(tmp_path, group(response="四<|im_end|>")) == {
        "format_version": 1,
        "iteration": 12,
        "groups": [{**row, "images": [], "samples": [sample]}],
    }


def test_values_that_json_lacks(tmp_path):
    answer = {"box": np.array([1.5, np.nan]), (1, 2): datetime.date(2020, 1, 2)}
    (stored,) = logged(tmp_path, group(answer=answer, response="a\ud800b", score=float("nan")))["groups"]
    assert stored["answer"] == {"box": [1.5, None], "(1, 2)": "2020-01-02"}
    assert (stored["samples"][0]["response"], stored["samples"][0]["score"]) == ("a?b", None)


def test_thumbnails_are_bounded_and_the_originals_untouched(tmp_path):
    noise = Image.frombytes("RGB", (896, 448), random.Random(0).randbytes(896 * 448 * 3))
    images = logged(tmp_path, group([noise] + [Image.new("L", (9, 5), 200)] * 8))["groups"][0]["images"]
    photo, diagram = (Image.open(io.BytesIO(base64.b64decode(one["thumbnail"].split(",")[1]))) for one in images[:2])
    assert (photo.format, photo.size, noise.size) == ("JPEG", (448, 224), (896, 448))
    assert (diagram.format, diagram.size, diagram.getpixel((0, 0))) == ("PNG", (9, 5), (200, 200, 200))
    assert (images[0]["size"], images[0]["resized_size"]) == ([896, 448], [56, 28])
    assert [one["thumbnail"] is None for one in images] == [False] * 8 + [True]
