"""The supported families, by the `model_type` of their HF config."""

import json
from pathlib import Path
from typing import Any

from mm_rl.errors import InputError
from mm_rl.models.architecture import Architecture
from mm_rl.models.idefics3.architecture import Idefics3
from mm_rl.models.mistral3.architecture import Mistral3
from mm_rl.models.qwen2_5_vl.architecture import Qwen25VL
from mm_rl.models.qwen3_5.architecture import Qwen35, Qwen35Moe
from mm_rl.models.qwen3_vl.architecture import Qwen3VL, Qwen3VLMoe
from mm_rl.models.text import Llama, Qwen2, Qwen3, Qwen3Moe

FAMILIES: dict[str, type[Architecture]] = {
    "qwen2_5_vl": Qwen25VL,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VLMoe,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "idefics3": Idefics3,
    "mistral3": Mistral3,
    "llama": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}. Restore the file."
        ) from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object. Restore the file.")
    return content


def read_architecture(folder: Path) -> Architecture:
    path = folder / "config.json"
    config = read_json(path)
    if str(config.get("model_type")) not in FAMILIES:
        raise InputError(f"{path} is of the type {config.get('model_type')!r}. Supported: {', '.join(FAMILIES)}.")
    try:
        if config.get("quantization_config"):
            raise ValueError("the model is quantized, and training needs the full-precision one")
        model = FAMILIES[config["model_type"]].from_hf(config)
        for weight in model.weights:
            if not all(isinstance(size, int) and size > 0 for shape in weight.hf.values() for size in shape):
                raise ValueError(f"the sizes of {next(iter(weight.hf))} are not positive integers")
        return model
    except KeyError as error:
        raise InputError(f"{path} lacks the entry {error}. Use the model's published config.") from None
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{path} cannot be used: {error}. Use the model's published config.") from None
