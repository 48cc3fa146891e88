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
    prompts: int = PROMPTS
    samples: int = SAMPLES
    updates: int = 1
    on_device: bool = False
    """In bf16 on the accelerator, and not in fp32 on the CPU."""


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


def write_model_3b(folder: Path, tiny: bool = False) -> int:
    """A random Qwen2.5-VL-3B, or with `tiny` a narrow one with its head sizes. Returns the number of parameters."""
    import torch
    from transformers.image_utils import SizeDict

    from mm_rl.demo.tiny_model import tiny_processor, tiny_qwen

    text = {"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36}
    text |= {"num_attention_heads": 16, "num_key_value_heads": 2}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    vision = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}
    vision["fullatt_block_indexes"] = [7, 15, 23, 31]
    if tiny:
        text |= {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
        text["num_attention_heads"] = 2
        vision = {"hidden_size": 160}
    processor = tiny_processor(["Find the measure of the angle."])
    processor.image_processor.size = SizeDict(shortest_edge=IMAGE_AREA, longest_edge=IMAGE_AREA)
    with torch.device("meta"):
        model = tiny_qwen(processor.tokenizer, 0, text, vision, tied=True)
    model = model.to(torch.bfloat16).to_empty(device="cpu").requires_grad_(False)
    model.tie_weights()
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        weight.normal_(std=0.02, generator=generator) if weight.ndim > 1 else weight.fill_(not name.endswith("bias"))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    # Every id must decode to text, or all responses would earn the same reward.
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {f"w{id_}": id_ for id_ in range(len(processor.tokenizer), text["vocab_size"])}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return sum(weight.numel() for weight in model.parameters())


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
