"""The routers' losses on Hugging Face's model, with transformers' own balancing loss. It uses nothing of mm_rl."""

import torch
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func


def router_losses(model, samples, per_sample):
    """[layers, 2]: the balancing loss of the whole batch or else the mean of the samples', and the z loss"""
    experts, top_k = model.config.num_experts, model.config.num_experts_per_tok

    def logits_by_layer(sample):
        inputs = torch.cat([sample.inputs["input_ids"], torch.tensor([sample.response[:-1]]).long()], 1)
        # transformers records the routers' probabilities, and not their logits.
        logits, routers = [], [layer.mlp.gate for layer in model.model.layers]
        hooks = [one.register_forward_pre_hook(lambda gate, x: logits.append(x[0] @ gate.weight.T)) for one in routers]
        model(inputs, use_cache=False)
        for hook in hooks:
            hook.remove()
        return logits

    def losses(by_sample):
        whole = torch.cat(by_sample)
        # Megatron's definition is 1 in balance, and transformers' is top_k.
        scopes = by_sample if per_sample else [whole]
        balancing = sum(load_balancing_loss_func((own,), experts, top_k) / top_k for own in scopes) / len(scopes)
        return torch.stack([balancing, whole.logsumexp(1).square().mean()])

    return torch.stack([losses(layer) for layer in zip(*map(logits_by_layer, samples), strict=True)])
