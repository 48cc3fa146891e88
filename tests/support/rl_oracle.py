"""verl's losses over any Hugging Face or PEFT model, one sample at a time. It uses nothing of mm_rl."""

import contextlib
import functools

import numpy as np
import torch

from support import oracle
from support.updates import _REWARDS, Update

_KL = {"k1": lambda d: d, "k3": lambda d: ((-d).exp() + d - 1).clamp(max=10)}


def samples_of(case, model):
    """A fixed rollout's groups, as Hugging Face's processor makes their prompts."""
    scaling = {"min_pixels": 56 * 56, "max_pixels": 224 * 224} if hasattr(model.config, "video_token_id") else {}
    prompts = oracle.processed_prompts(case.values["load"], case.values["data_path"], **scaling)
    return [
        [oracle.Sample(inputs, response.token_ids.tolist()) for response in group.responses]
        for inputs, group in zip(prompts, case.groups, strict=True)
    ]


def train(
    model,
    groups,
    *,
    lr,
    rename,
    reference=None,
    clips=(0.2, 0.28),
    gspo=False,
    dual_clip=None,
    aggregation="token-mean",
    kl=0.0,
    reward_kl=0.0,
    divide_by_std=True,
    sampled_logprobs=None,
    optimize=None,
):
    """Two mini-batches of three groups. `reference` is a context in which `model` is the reference."""
    rows = []
    for number, (group, rewards) in enumerate(zip(groups, _REWARDS, strict=True)):
        with torch.no_grad():
            olds = [oracle.token_logprobs(model, sample)[0] for sample in group]
            with (reference or contextlib.nullcontext)():
                references = [oracle.token_logprobs(model, sample)[0] for sample in group]
        rewards = np.array(rewards) - [
            reward_kl * float(_KL["k1"](o - r).sum()) for o, r in zip(olds, references, strict=True)
        ]
        advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6 if divide_by_std else 1)
        sampled = sampled_logprobs[number] if sampled_logprobs else olds
        rows += zip(group, olds, references, sampled, advantages.tolist(), strict=True)

    active = {"clip": 0, "dual": 0}

    def loss_of(number, new):
        (_, old, fixed, sampled, advantage), batch = rows[number], rows[:12] if number < 12 else rows[12:]
        ratio = (new - old).mean().exp().expand(len(new)) if gspo else (new - old).exp()
        loss = -torch.min(ratio * advantage, ratio.clamp(1 - clips[0], 1 + clips[1]) * advantage)
        active["clip"] += int((loss > -ratio * advantage).sum())
        if dual_clip and advantage < 0:
            active["dual"] += int((ratio > dual_clip).sum())
            loss = loss.clamp(max=-advantage * dual_clip)
        loss = loss * (old - sampled).exp().clamp(max=2) + kl * _KL["k3"](new - fixed)
        divisor = {
            "token-mean": sum(len(other.response) for other, *_ in batch),
            "seq-mean-token-mean": len(batch) * len(new),
            "seq-mean-token-sum": len(batch),
            "seq-mean-token-sum-norm": 12,
        }[aggregation]
        return loss.sum() / divisor

    losses = [functools.partial(loss_of, number) for number in range(len(rows))]
    return take_steps(model, [row[0] for row in rows], losses, lr, rename, optimize), active


def take_steps(model, samples, losses, lr, rename, optimize=None):
    """Two steps of twelve samples. Each of `losses` maps a sample's log-probs to its part of its step's loss."""
    trained = {name: weight for name, weight in (optimize or model).named_parameters() if weight.requires_grad}
    decays = [{"params": [weight], "weight_decay": 0.01 * (weight.ndim > 1)} for weight in trained.values()]
    optimizer, update = torch.optim.AdamW(decays, lr, eps=0.01), Update([], [], {})
    for batch in (slice(12), slice(12, None)):
        for weight in trained.values():
            weight.grad = torch.zeros_like(weight)
        for sample, loss in zip(samples[batch], losses[batch], strict=True):
            loss(oracle.token_logprobs(model, sample)[0]).backward()
        update.gradients.append({rename(name): weight.grad.clone() for name, weight in trained.items()})
        update.norms.append(float(torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)))
        optimizer.step()
    update.weights = {rename(name): weight.detach() for name, weight in (optimize or model).named_parameters()}
    return update


def published(architecture):
    def rename(name):
        name = name.removeprefix("base_model.model.").replace(".default.", ".")
        old = next((old for old in architecture.hf_renames if name.startswith(old)), None)
        return architecture.hf_renames[old] + name.removeprefix(old) if old else name

    return rename
