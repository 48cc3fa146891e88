"""Finding a model's files other than its weights: config, tokenizer and processor."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mm_rl.config.files import user_path
from mm_rl.config.settings.data import DataSettings
from mm_rl.config.settings.model import ModelSettings
from mm_rl.errors import InputError
from mm_rl.models.architecture import Architecture
from mm_rl.models.families import read_architecture, read_json

if TYPE_CHECKING:
    from mm_rl.data.prompts import PromptEncoder

ASSET_PATTERNS = ("*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model", "*.py")


def find_folder(name: str, what: str, *, weights: bool) -> Path:
    """A local folder, or the download of the hub model of that name."""
    path = user_path(name)
    if path.is_dir():
        return path
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or path.parent.exists():
        raise InputError(f"{what}: {name} is not a folder. Correct the path.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()

    try:
        return Path(snapshot_download(name, allow_patterns=[*ASSET_PATTERNS, *(["*.safetensors"] if weights else [])]))
    except Exception as error:  # The hub client raises its transport's errors as well as its own.
        cause = str(error).partition("\n")[0]
        raise InputError(f"{what}: {name} is neither a folder nor a hub model that can be had ({cause}).") from None


def initial_weights_folder(settings: ModelSettings) -> Path:
    if not settings.weights:
        raise InputError(f"Set {settings.key_of('weights')} to an HF folder, a hub name or a Megatron folder.")
    return find_folder(settings.weights, settings.key_of("weights"), weights=True)


@dataclass(frozen=True)
class Assets:
    config_folder: Path
    tokenizer_folder: Path

    @cached_property
    def architecture(self) -> Architecture:
        return read_architecture(self.config_folder)

    def stop_token_ids(self, tokenizer_eos: int | None) -> list[int]:
        path = self.tokenizer_folder / "generation_config.json"
        listed = read_json(path).get("eos_token_id") if path.exists() else None
        ids = {*(listed if isinstance(listed, list) else [listed]), tokenizer_eos}
        return sorted(token for token in ids if token is not None)


def find_assets(settings: ModelSettings, *, weights_may_be_absent: bool = False) -> Assets:
    """Finds the model's folders and config. The weights' config wins over the tokenizer folder's."""
    tokenizer = weights = None
    if settings.tokenizer:
        tokenizer = find_folder(settings.tokenizer, settings.key_of("tokenizer"), weights=False)
    if settings.weights and not (weights_may_be_absent and tokenizer and not user_path(settings.weights).exists()):
        weights = find_folder(settings.weights, settings.key_of("weights"), weights=False)
    for folder in (weights, tokenizer):
        if folder and (folder / "config.json").exists():
            return Assets(folder, tokenizer or folder)
    raise InputError(
        f"No config.json in {weights or tokenizer}. Set {settings.key_of('tokenizer')} to the model's HF folder."
    )


def load_prompt_encoder(
    settings: ModelSettings, data: DataSettings, assets: Assets | None = None, tools: Sequence[dict[str, Any]] = ()
) -> "PromptEncoder":
    from transformers import AutoProcessor, AutoTokenizer
    from transformers.utils import logging

    from mm_rl.data.prompts import PromptEncoder

    logging.set_verbosity_error()
    assets = assets or find_assets(settings, weights_may_be_absent=True)
    model, folder = assets.architecture, assets.tokenizer_folder
    cure = f"Set {settings.key_of('tokenizer')} to the model's HF folder."
    loader = AutoProcessor if model.tower else AutoTokenizer
    try:
        processor = loader.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    except Exception as error:  # transformers and tokenizers raise anything, down to the bare Exception.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"Cannot load a processor from {folder}: {cause} {cure}") from None
    if model.tower and not hasattr(processor, "image_processor"):
        raise InputError(f"{folder} has no image processor. {cure}")
    if data.chat_template and not processor.chat_template:
        raise InputError(f"{folder} has no chat template. {cure} Or set {data.key_of('chat_template')} to false.")
    tokens = len(getattr(processor, "tokenizer", processor))
    if not max(model.banned_ids, default=0) < tokens <= model.vocabulary:
        image = f" and the image token {model.image_token_id}" if model.tower else ""
        raise InputError(
            f"The tokenizer in {folder} has {tokens} tokens, which does not suit a model with "
            f"{model.vocabulary}{image}. {cure}"
        )
    images = model.image_format(processor, data)
    return PromptEncoder(processor, images, model.image_token_id, data, tools, model.video)
