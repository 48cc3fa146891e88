"""The model, the prompts and the reward that every contender gets."""

import json
import random
import zlib
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

PROMPTS, SAMPLES, LEARNING_RATE = 4, 8, 1e-5
IMAGE_AREA = 512 * 512
REWARD = f"{Path(__file__).resolve()}:checksum_reward"


@dataclass(frozen=True)
class Workload:
    images: bool
    trains_tower: bool
    prompt_tokens: int
    """With images, an upper bound."""
    response_tokens: int


WORKLOADS = {
    "vision": Workload(images=True, trains_tower=False, prompt_tokens=448, response_tokens=64),
    "vision_trained_tower": Workload(images=True, trains_tower=True, prompt_tokens=448, response_tokens=64),
    "long_text": Workload(images=False, trains_tower=False, prompt_tokens=64, response_tokens=512),
}


def checksum_reward(response: str) -> float:
    """Differs between any two responses, so that every sample has an advantage."""
    return zlib.crc32(response.encode()) / 2**32


def write_model(folder: Path, vocabulary: int = 320) -> None:
    """A random Qwen2.5-VL: decoder 6 x 256, tower 6 x 128."""
    from transformers.image_utils import SizeDict

    from mm_rl.demo.tiny_model import tiny_processor, tiny_qwen

    processor = tiny_processor(["Find the measure of the angle."])
    processor.image_processor.size = SizeDict(shortest_edge=IMAGE_AREA, longest_edge=IMAGE_AREA)
    text = {"vocab_size": vocabulary, "hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 6}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]}
    vision = {"depth": 6, "hidden_size": 128, "intermediate_size": 352, "num_heads": 4, "fullatt_block_indexes": [2, 5]}
    tiny_qwen(processor.tokenizer, seed=0, text=text, vision=vision).save_pretrained(folder)
    processor.save_pretrained(folder)


def write_rows(path: Path, workload: Workload, count: int, model: Path, diagrams: Path | None) -> None:
    """No two rows share an image or a text, so no cache helps from one step to the next."""
    from transformers import AutoProcessor

    processor, chance, rows = AutoProcessor.from_pretrained(model), random.Random(0), []
    empty = processor.apply_chat_template([{"role": "user", "content": ""}], add_generation_prompt=True)
    files = sorted(diagrams.glob("*.png")) if diagrams else []
    # Each digit is one token.
    digits = 48 if workload.images else workload.prompt_tokens - len(processor.tokenizer.encode(empty))
    for number in range(count):
        row = {"problem": "".join(chance.choices("0123456789", k=digits)), "answer": str(number), "images": []}
        if workload.images:
            image = Image.open(files[number]).convert("RGB") if number < len(files) else _drawing(chance)
            image.save(file := path.with_name(f"{number}.png"))
            row |= {"problem": "<image>" + row["problem"], "images": [str(file)]}
        rows.append(json.dumps(row) + "\n")
    path.write_text("".join(rows))


def _drawing(chance: random.Random) -> Image.Image:
    image = Image.new("RGB", (chance.randint(250, 600), chance.randint(200, 450)), "white")
    ImageDraw.Draw(image).polygon(
        [tuple(map(chance.randrange, image.size)) for _ in range(5)], outline="black", width=3
    )
    return image
