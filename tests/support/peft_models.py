"""Models with PEFT's adapters, as the oracle for LoRA."""

import peft
import torch

from support import oracle, rl_oracle


def with_adapters(folder, targets="all-linear", lora_alpha=8, **options):
    settings = peft.LoraConfig(r=4, lora_alpha=lora_alpha, target_modules=targets, **options)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        adapted = peft.get_peft_model(oracle.load_model(folder), settings)
        for name, weight in adapted.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.03)
    return adapted


def trained_tensors(adapted, architecture):
    rename = rl_oracle.published(architecture)
    return {
        rename(name): weight.detach().clone() for name, weight in adapted.named_parameters() if weight.requires_grad
    }


def saved_adapter(base, folder, **options):
    adapted = with_adapters(base, r".*(q_proj|down_proj|attn\.qkv)", lora_alpha=6, **options)
    adapted.save_pretrained(folder)
    return adapted
