"""A random Qwen2.5-VL of any size with its own tokenizer, and the short SFT that replaces pretraining in demos."""

import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import transformers as hf
from PIL import Image
from torch import Tensor
from torch.nn import Module

_SPECIAL_TOKENS = [
    f"<|{name}|>" for name in ("im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")
]
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tiny_processor(sentences: Sequence[str]) -> Any:
    """A processor whose vocabulary has all bytes, and the merges that `sentences` need."""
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


def sft(layers: Iterable[Module], next_loss: Callable[[], Tensor], steps: int, lr: float) -> None:
    weights = [weight for layer in layers for weight in layer.parameters()]
    optimizer = torch.optim.AdamW(weights, lr, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, steps)
    for _ in range(steps):
        next_loss().backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def train_format(
    model: Any,
    processor: Any,
    prompts: Sequence[tuple[Image.Image, str]],
    answers: Sequence[str],
    steps: int,
    lr: float,
) -> None:
    """Each prompt is paired with every answer alike, so only the format can be learned.

    Only embedding and head are trained. The other layers would learn to ignore the image, which RL cannot undo.
    """
    shuffler, tokenizer = random.Random(0), processor.tokenizer
    endings = torch.tensor([[*tokenizer.encode(answer), tokenizer.eos_token_id] for answer in answers])

    def next_loss() -> Tensor:
        image, text = shuffler.choice(prompts)
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
        prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=[prompt] * len(answers), images=[image] * len(answers), return_tensors="pt")
        output = model(
            input_ids=torch.cat([inputs["input_ids"], endings], dim=1),
            mm_token_type_ids=torch.cat([inputs["mm_token_type_ids"], torch.zeros_like(endings)], dim=1),
            pixel_values=inputs["pixel_values"],
            image_grid_thw=inputs["image_grid_thw"],
            logits_to_keep=endings.shape[1] + 1,
        )
        return torch.nn.functional.cross_entropy(output.logits[:, :-1].flatten(0, 1), endings.flatten())

    model.requires_grad_(False)
    layers = [layer.requires_grad_(True) for layer in (model.get_input_embeddings(), model.get_output_embeddings())]
    sft(layers, next_loss, steps, lr)
    model.requires_grad_(True)
