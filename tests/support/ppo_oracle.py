"""PPO with a critic, and on-policy distillation, over Hugging Face's models. It uses nothing of mm_rl.

A sample is a pair of an `oracle.Sample` and its mask, which is false for what a tool wrote. There are two mini-batches.
"""

import torch

from support import oracle
from support.updates import Update


class Trainer:
    """AdamW on named weights, which records each step as `Update` does."""

    def __init__(self, weights, lr):
        self._weights, self.update = weights, Update([], [], {name: one.detach() for name, one in weights.items()})
        decays = [{"params": [weight], "weight_decay": 0.01 * (weight.ndim > 1)} for weight in weights.values()]
        self._optimizer = torch.optim.AdamW(decays, lr, eps=0.01)

    def epoch(self, samples, token_losses):
        """`token_losses(n)` gives the terms of sample n. Returns the mini-batches' mean loss."""
        half, total = len(samples) // 2, 0.0
        for batch in (range(half), range(half, len(samples))):
            for weight in self._weights.values():
                weight.grad = torch.zeros_like(weight)
            for number in batch:
                (loss := token_losses(number).sum() / sum(int(samples[n][1].sum()) for n in batch)).backward()
                total += float(loss.detach()) / 2
            self.update.gradients.append({name: weight.grad.clone() for name, weight in self._weights.items()})
            self.update.norms.append(float(torch.nn.utils.clip_grad_norm_(self._weights.values(), 1.0)))
            self._optimizer.step()
        return total


def _at_the_head(model, sample, mask):
    """The output layer's input and logits, where each of the model's own tokens is predicted."""
    seen = []
    with model.lm_head.register_forward_hook(lambda _, inputs, logits: seen.extend([inputs[0], logits])):
        oracle.token_logprobs(model, sample)
    return [tensor[0, -len(sample.response) - 1 : -1][mask] for tensor in seen]


def _logprobs(model, sample, mask, temperature=1.0):
    return oracle.token_logprobs(model, sample, temperature)[0][mask]


def _clipped(new, old, advantages, low, high):
    ratio = (new - old).exp()
    return -torch.min(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def _gae(rewards, values, gamma, lam):
    advantages, later, next_value = [], 0.0, 0.0
    for reward, value in zip(reversed(rewards.tolist()), reversed(values.tolist()), strict=True):
        later, next_value = reward + gamma * next_value - value + gamma * lam * later, value
        advantages.insert(0, later)
    return torch.tensor(advantages)


def ppo(actor, critic, samples, rewards, rename, *, lr, critic_lr, gamma, lam, value_clip, reward_kl, critic_epochs):
    """Two iterations on the same samples. Returns both updates; the critic's has the last iteration's metrics."""
    head = torch.nn.Linear(critic.lm_head.in_features, 1)
    torch.nn.init.zeros_(head.weight), torch.nn.init.zeros_(head.bias)
    body = {rename(name): weight for name, weight in critic.named_parameters() if "lm_head" not in name}
    values_trainer = Trainer(body | dict(head.named_parameters("score")), critic_lr)
    policy_trainer = Trainer({rename(name): weight for name, weight in actor.named_parameters()}, lr)

    def values_of(number):
        return head(_at_the_head(critic, *samples[number])[0])[:, 0]

    def iterate(references):
        with torch.no_grad():
            olds, values = [_logprobs(actor, *pair) for pair in samples], list(map(values_of, range(len(samples))))
        advantages, clipped = [], []
        for reward, old, reference, value in zip(rewards, olds, references or olds, values, strict=True):
            per_token = -reward_kl * (old - reference)
            per_token[-1] += reward
            advantages.append(_gae(per_token, value, gamma, lam))
        flat = torch.cat(advantages)
        whitened = [(own - flat.mean()) / (flat.var() + 1e-8).sqrt() for own in advantages]
        policy_trainer.epoch(
            samples, lambda n: _clipped(_logprobs(actor, *samples[n]), olds[n], whitened[n], 0.2, 0.28)
        )

        def value_losses(n):
            new, target = values_of(n), advantages[n] + values[n]
            near = values[n] + (new - values[n]).clamp(-value_clip, value_clip)
            clipped.append(int(((near - target) ** 2 > (new - target) ** 2 + 1e-6).sum()))
            return 0.5 * torch.max((new - target) ** 2, (near - target) ** 2)

        losses = [values_trainer.epoch(samples, value_losses) for _ in range(critic_epochs)]
        assert sum(clipped), "the value clip must act"
        returns = flat + torch.cat(values)
        values_trainer.update.metrics = {
            "critic/vf_loss": sum(losses) / critic_epochs,
            "critic/returns/mean": float(returns.mean()),
            "critic/values/mean": float(torch.cat(values).mean()),
            "critic/vf_explained_var": float(1 - flat.var() / (returns.var() + 1e-5)),
        }
        return olds

    iterate(iterate(None))
    return policy_trainer.update, values_trainer.update


def _distribution(model, pair, student, temperature=1.0):
    """Log-probs [tokens, vocabulary] over what the student may write."""
    config = student.config
    logits = _at_the_head(model, *pair)[1][:, : config.text_config.vocab_size] / temperature
    banned = torch.tensor([config.image_token_id, config.video_token_id, config.vision_start_token_id])
    return logits.index_fill(1, banned, -1e9).log_softmax(1)


def distil(student, teachers, samples, advantages, rename, *, lr, mode, temperature=1.0, **options):
    """`teachers` has each sample's. `options` have the names of verl's `distillation_loss` keys."""
    trainer = Trainer({rename(name): weight for name, weight in student.named_parameters()}, lr)
    with torch.no_grad():
        olds = [_logprobs(student, *pair, temperature) for pair in samples]
        taught = [_distribution(teacher, pair, student) for teacher, pair in zip(teachers, samples, strict=True)]

    def token_losses(n):
        p, q = _distribution(student, samples[n], student, temperature), taught[n]
        sampled = torch.tensor(samples[n][0].response)[samples[n][1], None]
        new = p.gather(1, sampled)[:, 0]
        d = new - q.gather(1, sampled)[:, 0]
        if mode == "forward_kl_topk":
            top, least = q.topk(options["topk"]), options.get("log_prob_min_clamp", -torch.inf)
            log_q, log_p = top.values.clamp(min=least), p.gather(1, top.indices).clamp(min=least)
            term = (log_q.exp() * (log_q - log_p)).sum(1).clamp(min=0)
        else:
            term = {"k1": d, "k2": d**2 / 2, "k3": ((-d).exp() + d - 1).clamp(max=10)}[mode]
        term = term.clamp(-(most := options.get("loss_max_clamp", torch.inf)), most)
        loss = _clipped(new, olds[n], -term.detach(), 0.2, 0.2) if options.get("use_policy_gradient") else term
        if not options.get("use_task_rewards", True):
            return loss
        return _clipped(new, olds[n], advantages[n], 0.2, 0.28) + options.get("distillation_loss_coef", 1) * loss

    trainer.epoch(samples, token_losses)
    return trainer.update
