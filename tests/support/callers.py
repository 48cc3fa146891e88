"""A random model that often calls tools, and tools for it."""

import json

import numpy as np
import torch
from transformers import AutoProcessor

from support import oracle
from support.material import write_qwen

TOOLS = __file__.replace("callers.py", "episode_tools.py")


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def write_caller(folder, calls, copies=60):
    return make_caller(write_qwen(folder, vocab_size=401), calls, copies)


def make_caller(folder, calls, copies=60):
    """Some of its 401 tokens become whole calls, and one token in six ends a turn."""
    processor = AutoProcessor.from_pretrained(folder)
    getattr(processor, "tokenizer", processor).add_tokens([f"{calls[n % len(calls)]}{n}" for n in range(copies)])
    processor.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(130, 196))}))
    return folder


@torch.no_grad()
def assert_logprobs_as_in_transformers(folder, prompt, response):
    """For the model's own tokens in an episode with images."""
    model, images = oracle.load_model(folder), AutoProcessor.from_pretrained(folder).image_processor
    whole = response.after(prompt)
    ids = torch.from_numpy(whole.token_ids).long()[None]
    pixels = images([torch.tensor(image) for image in whole.images], do_resize=False, return_tensors="pt")
    logits = model(input_ids=ids, mm_token_type_ids=(ids == model.config.image_token_id).int(), **pixels).logits
    banned = [model.config.image_token_id, model.config.video_token_id, model.config.vision_start_token_id]
    logprobs = logits[0, :-1].index_fill(1, torch.tensor(banned), -1e9).log_softmax(-1).gather(1, ids[0, 1:, None])
    wanted = logprobs[-len(response.token_ids) :, 0].numpy()
    np.testing.assert_allclose(response.logprobs[response.loss_mask], wanted[response.loss_mask], atol=1e-3)
