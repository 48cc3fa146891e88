"""The motion task: a ball crosses a video in one of four directions, and comes back in at the opposite edge.

It starts anywhere, so each single frame is distributed alike for all four answers.
"""

import io
from collections.abc import Iterable
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from mm_rl.demo.tiny_model import tiny_processor, tiny_qwen, train_format

QUESTION = "Which way does the ball move?"
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
_SIDE, _RADIUS, _STEP, _FRAMES, _RATE = 28, 8, 6, 8, 2

Example = tuple[np.ndarray, str]


def draw_motion(direction: str, chance: np.random.Generator) -> np.ndarray:
    """uint8 [frames, height, width]"""
    centres = chance.uniform(0, _SIDE, 2) + np.outer(np.arange(_FRAMES) * _STEP, DIRECTIONS[direction])
    offsets = (np.arange(_SIDE) - centres[..., None] + _SIDE / 2) % _SIDE - _SIDE / 2
    distances = np.hypot(offsets[:, 0, None, :], offsets[:, 1, :, None])
    return (np.clip((_RADIUS - distances) / 2 + 0.5, 0, 1) * 255).astype(np.uint8)


def _video_file(frames: np.ndarray) -> bytes:
    with av.open(file := io.BytesIO(), "w", "matroska") as container:
        stream = container.add_stream("ffv1", _RATE, width=_SIDE, height=_SIDE, pix_fmt="gray")
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "gray")))
        container.mux(stream.encode())
    return file.getvalue()


def _write_rows(path: Path, examples: Iterable[Example]) -> None:
    rows = [
        {"problem": f"<video>{QUESTION}", "videos": [{"bytes": _video_file(frames)}], "answer": direction}
        for frames, direction in examples
    ]
    pq.write_table(pa.Table.from_pylist(rows), path)


def write_inputs(folder: Path) -> None:
    chance = np.random.default_rng(0)
    examples = [(draw_motion(direction, chance), direction) for direction in list(DIRECTIONS) * 550]
    validation, training = examples[:200], examples[200:]
    _write_rows(folder / "train.parquet", training)
    _write_rows(folder / "val.parquet", validation)
    # The control: one of each video's frames, repeated.
    stills = ((frames[[chance.integers(_FRAMES)] * _FRAMES], direction) for frames, direction in validation)
    _write_rows(folder / "still.parquet", stills)

    answers = [f"Answer: {direction}" for direction in DIRECTIONS]
    processor = tiny_processor([QUESTION, *answers])
    model = tiny_qwen(processor.tokenizer, seed=0)
    pictures = [(Image.fromarray(frames[0]).convert("RGB"), QUESTION) for frames, _ in training]
    train_format(model, processor, pictures, answers, steps=60, lr=1e-2)
    model.save_pretrained(folder / "hf")
    processor.save_pretrained(folder / "hf")
