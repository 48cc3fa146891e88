"""The fused kernels of a run: those that the recipe wants and that pass their check on every rank."""

from dataclasses import fields

import torch
import torch.distributed as dist

from mm_rl.config.roles import ActorConfig
from mm_rl.models.architecture import Architecture
from mm_rl.platform.base import Platform
from mm_rl.platform.kernels import Kernels, KernelSizes, kernel_faults


def select_kernels(config: ActorConfig, model: Architecture, platform: Platform) -> tuple[Kernels, list[str]]:
    """With this rank's warnings. All ranks call this together, and get the same kernels."""
    wishes, tp = config.model.kernel_wishes, config.layout.tp
    wanted = platform.kernels.only(
        name for name, wish in wishes.items() if (platform.fuses_by_default if wish is None else wish)
    )
    stacks = [stack for stack in (model.decoder, model.tower) if stack]
    sizes = KernelSizes(
        -(-model.vocabulary // tp),
        tuple(stack.head_dim for stack in stacks),
        tuple(stack.experts.ffn if stack.experts else stack.ffn // tp for stack in stacks),
    )
    faults = kernel_faults(wanted, platform.device, torch.bfloat16 if config.model.bf16 else torch.float32, sizes)
    names = [field.name for field in fields(Kernels)]
    kept = on_all_ranks([name in wanted.fused and name not in faults for name in names], platform.device)
    kernels = wanted.only(name for name, keep in zip(names, kept, strict=True) if keep)
    return kernels, [f"{fault} All ranks use its portable form, which is slower." for fault in faults.values()]


def on_all_ranks(conditions: list[bool], device: torch.device) -> list[bool]:
    """Whether each condition holds on every rank."""
    agreed = torch.tensor(conditions, dtype=torch.int32, device=device)
    dist.all_reduce(agreed, dist.ReduceOp.MIN)
    return list(map(bool, agreed.tolist()))
