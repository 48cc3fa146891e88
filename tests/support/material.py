"""Models, rows and recipes for tests."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from mm_rl.config.loading import build_config
from mm_rl.config.schema import SETTING_KEYS
from mm_rl.demo.tiny_model import tiny_processor, tiny_qwen

ROOT = Path(__file__).parents[2]
REFERENCE = Path(os.environ.get("MM_RL_TEST_MATERIAL") or ROOT.parent / "shared")
COIN = f"{Path(__file__).with_name('rewards.py')}:coin"


def reference(name):
    """A file that is not ours to ship. Skips the test where it is absent."""
    if not (REFERENCE / name).exists():
        pytest.skip(f"needs {name} of the reference material (MM_RL_TEST_MATERIAL)")
    return REFERENCE / name


def write_qwen(folder, seed=0, tied=False, vision=None, **text):
    """A tiny Qwen2.5-VL in which every tensor matters: norms are not all 1, and biases not 0."""
    processor = tiny_processor(["Find x.", "How many shapes are there?"])
    # Odd, so that TP needs padding, and beyond the tokenizer, as in the published models.
    text = {"vocab_size": len(processor.tokenizer) + 6 | 1, **text}
    model = tiny_qwen(processor.tokenizer, seed, text, vision, tied)
    roughen(model, seed)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return Path(folder)


@torch.no_grad()
def roughen(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter += torch.randn(parameter.shape, generator=generator) * (0.1 if parameter.ndim == 1 else 0.04)


def write_mixed_rows(folder, image_counts=(1, 0, 2, 1, 1, 0)):
    """Geometry3K's diagrams where they are at hand, else noise of unequal sizes."""
    diagrams = sorted((REFERENCE / "data/geometry3k/images").glob("*.png"))
    noise, rows, used = np.random.default_rng(0), [], 0
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, count in enumerate(image_counts):
        names = [f"{used + offset}.png" for offset in range(count)]
        for name in names:
            pixels = noise.integers(0, 256, (*noise.integers(90, 400, 2), 3), np.uint8)
            (Image.open(diagrams[used]).convert("RGB") if diagrams else Image.fromarray(pixels)).save(folder / name)
            used += 1
        rows.append({"problem": "<image> and " * count + "Find x." * (1 + number % 3), "answer": "1", "images": names})
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


# Of several keys with one last part, the first declared.
_KEY_OF = {key.rpartition(".")[2]: key for key in reversed(SETTING_KEYS)} | {"seed": "megatron_training.seed"}
_SMALL = {
    "bf16": False,
    "global_batch_size": 4,
    "n_samples_per_prompt": 4,
    "max_prompt_length": 192,
    "max_tokens": 12,
    "max_pixels": 224 * 224,
    "max_num_seqs": 16,
    "train_iters": 2,
}


def settings(**values):
    """A small fp32 recipe as dotted keys, from the keys' last parts."""
    named = {_KEY_OF.get(name, name): value for name, value in (_SMALL | values).items()}
    return {key: str(value) if isinstance(value, Path) else value for key, value in named.items()}


def recipe(**values):
    return build_config({}, changes=settings(**values))


def chain_file(folder, shared, stages):
    (path := folder / "chain.yaml").write_text(yaml.safe_dump(shared | {"stages": stages}, sort_keys=False))
    return path
