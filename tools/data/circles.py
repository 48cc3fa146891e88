"""Draw images of two to nine circles, and write them as train.parquet and val.parquet."""

import argparse
import itertools
import random
from pathlib import Path

from PIL import Image, ImageDraw

from mm_rl.demo.counting import write_rows

QUESTION = "How many circles are in the image?"
COUNTS = range(2, 10)
CELL, CELLS, DIAMETER = 128, 4, 80
COLOURS = ("red", "green", "blue", "orange", "purple", "black")


def draw_circles(count: int, chance: random.Random) -> Image.Image:
    image = Image.new("RGB", (CELL * CELLS,) * 2, "white")
    for cell in chance.sample(list(itertools.product(range(CELLS), repeat=2)), count):
        left, top = (place * CELL + chance.randint(8, CELL - DIAMETER - 8) for place in cell)
        ImageDraw.Draw(image).ellipse((left, top, left + DIAMETER, top + DIAMETER), fill=chance.choice(COLOURS))
    return image


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("data/circles"), help="folder for the two files")
    folder = parser.parse_args().out
    folder.mkdir(parents=True, exist_ok=True)
    # Few training images, since a CPU takes seconds to encode one and the run keeps their features.
    for split, rows in (("train", 96), ("val", 200)):
        chance = random.Random(split)
        counts = itertools.islice(itertools.cycle(COUNTS), rows)
        write_rows(folder / f"{split}.parquet", ((draw_circles(n, chance), n) for n in counts), QUESTION)
        print(f"{folder / split}.parquet: {rows} rows")
