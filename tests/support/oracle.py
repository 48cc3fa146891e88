"""DAPO over Hugging Face's model and processor, one sample at a time. It uses nothing of mm_rl."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from PIL import Image

from support import videos
from support.router_oracle import router_losses


@dataclass
class Sample:
    inputs: dict
    response: list[int]
    advantage: float = 0.0


def processed_prompts(folder, rows_file, **processor_arguments):
    processor, prompts = transformers.AutoProcessor.from_pretrained(folder), []
    for row in map(json.loads, Path(rows_file).read_text().splitlines()):
        if not hasattr(processor, "image_processor"):
            chat = [{"role": "user", "content": row["problem"]}]
            prompts.append(dict(processor.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")))
            continue
        if row.get("videos"):
            prompts.append(videos.processed_prompt(processor, row, Path(rows_file).parent, **processor_arguments))
            continue
        first, *rest = row["problem"].split("<image>")
        parts = [{"type": "text", "text": first}]
        parts += [part for text in rest for part in ({"type": "image"}, {"type": "text", "text": text})]
        chat = [{"role": "user", "content": [part for part in parts if part.get("text") != ""]}]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        images = [Image.open(Path(rows_file).parent / name).convert("RGB") for name in row["images"]]
        prompts.append(dict(processor(text=[text], images=images or None, return_tensors="pt", **processor_arguments)))
    return prompts


def load_model(folder):
    has_tower = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    kind = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32)


def token_logprobs(model, sample, temperature=1.0):
    """Each response token's log-prob, and the entropy there."""
    response, inputs = torch.tensor([sample.response]), dict(sample.inputs)
    inputs["input_ids"] = torch.cat([inputs["input_ids"], response], 1)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    if "mm_token_type_ids" in inputs:
        inputs["mm_token_type_ids"] = torch.cat([inputs["mm_token_type_ids"], torch.zeros_like(response)], 1)
    if "second_per_grid_ts" in inputs:
        inputs["position_ids"] = videos.qwen2_5_positions(model.config, inputs)
    # Left from the sample before, it would shift a text-only row's positions.
    model.model.rope_deltas = None
    logits = model(**inputs, use_cache=False).logits[0, -len(sample.response) - 1 : -1] / temperature
    names = ("image_token_id", "video_token_id", "vision_start_token_id")
    banned = torch.tensor([getattr(model.config, name) for name in names if hasattr(model.config, name)]).long()
    logprobs = logits.index_fill(1, banned, -1e9).log_softmax(-1)
    return logprobs.gather(1, response.T)[:, 0], -(logprobs.exp() * logprobs).sum(-1)


@dataclass
class Step:
    gradients: dict
    norm: float
    clipped_low: int
    clipped_high: int
    router_losses: torch.Tensor | None


def dapo_steps(
    model,
    mini_batches,
    *,
    lr,
    adam_eps,
    adam_beta1=0.9,
    adam_beta2=0.999,
    weight_decay=0.01,
    clip_grad=1.0,
    clip_ratio_low=0.2,
    clip_ratio_high=0.28,
    temperature=1.0,
    token_level_loss=True,
    entropy_coeff=0.0,
    init_kl_coef=0.0,
    epochs=1,
    moe_aux_loss_coeff=0.0,
    moe_z_loss_coeff=0.0,
    moe_router_load_balancing_type="none",
):
    """Trains `model`, which is also the reference at the start. Gradients are those before clipping."""
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    matrices, vectors = ([w for w in trained.values() if (w.ndim > 1) == kind] for kind in (True, False))
    groups = [{"params": matrices, "weight_decay": weight_decay}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr, (adam_beta1, adam_beta2), adam_eps)
    with torch.no_grad():
        olds = [[token_logprobs(model, sample, temperature)[0] for sample in batch] for batch in mini_batches]
    steps = []
    for batch, batch_olds in list(zip(mini_batches, olds, strict=True)) * epochs:
        for weight in trained.values():
            weight.grad = torch.zeros_like(weight)
        low = high = 0
        for sample, old in zip(batch, batch_olds, strict=True):
            new, entropy = token_logprobs(model, sample, temperature)
            ratio, advantage = (new - old).exp(), sample.advantage
            loss = -torch.min(ratio * advantage, ratio.clamp(1 - clip_ratio_low, 1 + clip_ratio_high) * advantage)
            kl = ((old - new).exp() - (old - new) - 1).clamp(max=10)
            loss = loss - entropy_coeff * entropy + init_kl_coef * kl
            tokens = sum(len(other.response) for other in batch)
            (loss.sum() / tokens if token_level_loss else loss.mean() / len(batch)).backward()
            low += int((ratio < 1 - clip_ratio_low).sum()) * (advantage < 0)
            high += int((ratio > 1 + clip_ratio_high).sum()) * (advantage > 0)
        routers = None
        if moe_aux_loss_coeff or moe_z_loss_coeff:
            routers = router_losses(model, batch, per_sample=moe_router_load_balancing_type == "seq_aux_loss")
            balancing = moe_aux_loss_coeff * (moe_router_load_balancing_type != "none")
            (routers.sum(0) @ torch.tensor([balancing, moe_z_loss_coeff])).backward()
        gradients = {name: weight.grad.clone() for name, weight in trained.items()}
        norm = float(torch.nn.utils.clip_grad_norm_(trained.values(), clip_grad))
        steps.append(Step(gradients, norm, low, high, routers))
        optimizer.step()
    return steps
