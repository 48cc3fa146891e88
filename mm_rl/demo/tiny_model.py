"""A randomly initialised Qwen2.5-VL of any size, with a tokenizer made on the spot."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers as hf

_SPECIAL_TOKENS = [
    f"<|{name}|>" for name in ("im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")
]
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tiny_processor(sentences: Sequence[str]) -> Any:
    """Its tokenizer knows all bytes, and the words of `sentences`."""
    corpus = [[*sentences, "user", "assistant"]]
    tokenizer = hf.Qwen2Tokenizer().train_new_from_iterator(
        corpus, vocab_size=512, new_special_tokens=_SPECIAL_TOKENS, show_progress=False
    )
    tokenizer.eos_token = "<|im_end|>"
    images = hf.Qwen2VLImageProcessor(size={"shortest_edge": 56 * 56, "longest_edge": 448 * 448})
    return hf.Qwen2_5_VLProcessor(images, tokenizer, hf.Qwen2VLVideoProcessor(), chat_template=_CHAT_TEMPLATE)


def tiny_qwen(
    tokenizer: Any,
    seed: int,
    text: dict[str, Any] | None = None,
    vision: dict[str, Any] | None = None,
    tied: bool = False,
) -> Any:
    """`text` and `vision` replace entries of the HF config. Attention heads have size 32, the least that vLLM takes."""
    token = tokenizer.convert_tokens_to_ids
    text_config = {
        "vocab_size": len(tokenizer),
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 8192,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 6, 6]},
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
    } | (text or {})
    vision_config = {
        "depth": 2,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_heads": 2,
        "out_hidden_size": text_config["hidden_size"],
        "fullatt_block_indexes": [1],
    } | (vision or {})
    config = hf.Qwen2_5_VLConfig(
        text_config=text_config,
        vision_config=vision_config,
        image_token_id=token("<|image_pad|>"),
        video_token_id=token("<|video_pad|>"),
        vision_start_token_id=token("<|vision_start|>"),
        vision_end_token_id=token("<|vision_end|>"),
        tie_word_embeddings=tied,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return hf.Qwen2_5_VLForConditionalGeneration(config)
