"""The game task: the rows, the model and the warm-up for `rooms.py`."""

import json
import random
import shutil
from pathlib import Path
from typing import Any

import torch

from mm_rl.demo import rooms
from mm_rl.demo.tiny_model import sft, tiny_processor, tiny_qwen

PROMPT = "Walk through the door."
_TURNS = 3


def write_inputs(folder: Path) -> None:
    # Each draw of a row has its own seed, and so its own rooms.
    for name, total in (("train", 1), ("val", 200)):
        (folder / f"{name}.jsonl").write_text((json.dumps({"prompt": PROMPT}) + "\n") * total)
    shutil.copyfile(rooms.__file__, folder / "rooms.py")

    processor = tiny_processor([PROMPT, *rooms.MOVES])
    model, chance = tiny_qwen(processor.tokenizer, seed=0), random.Random(0)
    # The other layers would learn to ignore the images, which RL cannot undo.
    model.requires_grad_(False)
    layers = [layer.requires_grad_(True) for layer in (model.get_input_embeddings(), model.get_output_embeddings())]
    sft(layers, lambda: _warm_up_loss(model, processor, chance), steps=60, lr=1e-2)
    model.requires_grad_(True)
    model.save_pretrained(folder / "hf")
    processor.save_pretrained(folder / "hf")


def _warm_up_loss(model: Any, processor: Any, chance: random.Random) -> torch.Tensor:
    """Trains the model to reply with one move. Each image is paired with all four alike, so no door is learned."""
    images = [rooms.Rooms().reset(chance.getrandbits(30)) for _ in range(_TURNS)]
    moves = [chance.sample(rooms.MOVES, len(rooms.MOVES)) for _ in images]
    texts = []
    for own in zip(*moves, strict=True):
        chat: list[dict[str, Any]] = []
        for move in own:
            opening = [] if chat else [{"type": "text", "text": f"{PROMPT}\n"}]
            chat += [{"role": "user", "content": [*opening, {"type": "image"}]}, {"role": "assistant", "content": move}]
        texts.append(processor.apply_chat_template(chat))
    inputs = processor(text=texts, images=images * len(texts), return_tensors="pt")
    is_move = torch.isin(inputs["input_ids"], torch.tensor(processor.tokenizer.convert_tokens_to_ids(rooms.MOVES)))
    # A move, and the token that ends its turn.
    labels = inputs["input_ids"].masked_fill(~(is_move | is_move.roll(1, 1)), -100)
    return model(**inputs, labels=labels).loss
