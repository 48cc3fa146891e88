"""Video files for tests, and Hugging Face's inputs for rows that hold them. It uses nothing of mm_rl."""

import json
import re
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import torch
from PIL import Image
from transformers.video_utils import VideoMetadata


def noise(count, width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, height, width, 3), np.uint8)


def write_video(path, frames, rate=10, codec="ffv1", stamps=None, muxing=None, **options):
    """Lossless by default. `stamps` are the frames' times, in steps of the rate."""
    with av.open(str(path), "w", options=muxing) as container:
        stream = container.add_stream(codec, Fraction(rate), options)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = {"ffv1": "bgr0", "mjpeg": "yuvj420p", "gif": "rgb8", "png": "rgb24"}.get(codec, "yuv420p")
        for stamp, pixels in zip(stamps or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = stamp, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


# Width, height, frames, rate, and the frames that `qwen_vl_utils` takes at 2 a second, worked by hand.
_VIDEOS = {
    "a.mkv": (90, 60, 40, 10, [0, 6, 11, 17, 22, 28, 33, 39]),
    "b.mkv": (150, 70, 23, 7, [0, 4, 9, 13, 18, 22]),
    "c.mkv": (60, 66, 9, 25, [0, 3, 5, 8]),
    "frames": (64, 60, 3, 2, [0, 1, 2, 2]),
}
_PROBLEMS = (
    ("<video>Find x.", ["a.mkv"]),
    ("Find x.", []),
    ("<image> and <video> and <image>Find x.", ["b.mkv"]),
    ("<image>Find x.", []),
    ("<video><video>Find x.", ["frames", "c.mkv"]),
    ("Find x.<video>", ["c.mkv"]),
)


def _frames(name):
    width, height, count, *_ = _VIDEOS[name]
    return noise(count, width, height, seed=width)


def write_video_rows(folder):
    """Six rows: text alone, an image alone, a video between images, two videos, and a video first and last."""
    for name, (*_, rate, _) in _VIDEOS.items():
        if name == "frames":
            (folder / name).mkdir()
            for number, frame in enumerate(_frames(name)):
                Image.fromarray(frame).save(folder / name / f"{number + 9}.png")
        else:
            write_video(folder / name, _frames(name), rate)
    for number in range(2):
        Image.fromarray(noise(1, 70 + 30 * number, 66, number)[0]).save(folder / f"{number}.png")
    rows = [
        {
            "problem": problem,
            "answer": "1",
            "images": [f"{number}.png" for number in range(problem.count("<image>"))],
            "videos": [{"video": name, "min_pixels": 1} for name in names],
        }
        for problem, names in _PROBLEMS
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def processed_prompt(processor, row, folder, **scaling):
    """One of those rows, from the frames as they were before they were written."""
    pieces = filter(None, re.split("(<image>|<video>)", row["problem"]))
    parts = [{"type": text[1:-1]} if text[0] == "<" else {"type": "text", "text": text} for text in pieces]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    videos, metadata = [], []
    for entry in row["videos"]:
        *_, count, rate, taken = _VIDEOS[entry["video"]]
        videos.append(_frames(entry["video"])[taken])
        metadata.append(VideoMetadata(max(count, len(taken)), rate, frames_indices=taken))
    unscaled = {"shortest_edge": 1, "longest_edge": 10**9}
    inputs = processor(
        text=[text],
        images=[Image.open(Path(folder) / name) for name in row["images"]] or None,
        videos=videos,
        images_kwargs=scaling,
        videos_kwargs={"video_metadata": metadata, "do_sample_frames": False, "size": unscaled},
        return_tensors="pt",
    )
    return dict(inputs)


def qwen2_5_positions(config, inputs):
    """[3, 1, tokens] as Qwen's report defines them. transformers 5.5 gives a whole video one time."""
    ids, positions = inputs["input_ids"][0].tolist(), []
    images = iter(inputs.get("image_grid_thw", torch.empty(0)).tolist())
    videos = zip(inputs["video_grid_thw"].tolist(), inputs["second_per_grid_ts"].tolist(), strict=True)
    while len(positions) < len(ids):
        token, first = ids[len(positions)], max(map(max, positions), default=-1) + 1
        if token not in (config.image_token_id, config.video_token_id):
            positions.append((first,) * 3)
            continue
        (pairs, rows, columns), seconds = next(videos) if token == config.video_token_id else (next(images), 0)
        positions += [
            (first + int(pair * seconds * config.vision_config.tokens_per_second), first + row, first + column)
            for pair in range(pairs)
            for row in range(rows // 2)
            for column in range(columns // 2)
        ]
    return torch.tensor(positions).T[:, None]
