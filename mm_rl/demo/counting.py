"""The counting task: one to four shapes of any colour, somewhere in an image."""

import io
import itertools
import random
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageDraw

from mm_rl.checkpoint.convert import write_megatron
from mm_rl.demo.tiny_model import tiny_processor, tiny_qwen, train_format
from mm_rl.models.assets import Assets

QUESTION = "How many shapes are there?"
COUNTS = (1, 2, 3, 4)
_CELL, _CELLS = 28, 4
_COLOURS = ("red", "green", "blue", "orange", "purple", "teal")


def draw_shapes(count: int, chance: random.Random) -> Image.Image:
    image = Image.new("RGB", (_CELL * _CELLS,) * 2, "white")
    pen = ImageDraw.Draw(image)
    for row, column in chance.sample(list(itertools.product(range(_CELLS), repeat=2)), count):
        side = chance.randint(18, 22)
        left, top = (place * _CELL + chance.randint(1, _CELL - side - 1) for place in (column, row))
        chance.choice((pen.rectangle, pen.ellipse))(
            (left, top, left + side - 1, top + side - 1), fill=chance.choice(_COLOURS)
        )
    return image


def make_images(total: int, seed: int) -> list[tuple[Image.Image, int]]:
    """Distinct images with their counts, each count equally often."""
    chance = random.Random(seed)
    examples: dict[bytes, tuple[Image.Image, int]] = {}
    while len(examples) < total:
        count = COUNTS[len(examples) % len(COUNTS)]
        image = draw_shapes(count, chance)
        examples.setdefault(image.tobytes(), (image, count))
    return list(examples.values())


def write_rows(path: Path, examples: Iterable[tuple[Image.Image, int]], question: str = QUESTION) -> None:
    """Writes Parquet in verl's schema."""
    rows = []
    for image, count in examples:
        image.save(file := io.BytesIO(), "PNG")
        rows.append(
            {
                "data_source": "counting",
                "prompt": [{"role": "user", "content": f"<image>{question}"}],
                "images": [{"bytes": file.getvalue(), "path": None}],
                "reward_model": {"style": "rule", "ground_truth": str(count)},
            }
        )
    pq.write_table(pa.Table.from_pylist(rows), path)


def write_inputs(folder: Path) -> None:
    examples = make_images(4200, seed=0)
    validation, training = examples[:200], examples[200:]
    write_rows(folder / "train.parquet", training)
    write_rows(folder / "val.parquet", validation)
    write_rows(folder / "blank.parquet", ((draw_shapes(0, random.Random()), count) for _, count in validation))

    answers = [f"Answer: {count}" for count in COUNTS]
    processor = tiny_processor([QUESTION, *answers])
    model = tiny_qwen(processor.tokenizer, seed=0)
    train_format(model, processor, [(image, QUESTION) for image, _ in training], answers, steps=60, lr=1e-2)
    model.save_pretrained(folder / "hf")
    processor.save_pretrained(folder / "hf")
    stages = [model.config.text_config.num_hidden_layers]
    write_megatron(folder / "hf", Assets(folder / "hf", folder / "hf"), folder / "megatron", 2, stages)
