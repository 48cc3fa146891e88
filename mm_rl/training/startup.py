"""The start-up steps that all of the trainer's ranks take together: kernels, process groups and communicators."""

import math
from collections.abc import Iterable
from dataclasses import fields, replace

import torch
import torch.distributed as dist
from megatron.core import parallel_state as state
from megatron.core import tensor_parallel

from mm_rl.config.roles import ActorConfig
from mm_rl.models.architecture import Architecture
from mm_rl.platform.base import Platform
from mm_rl.platform.kernels import Kernels, KernelSizes, kernel_faults


def select_kernels(config: ActorConfig, model: Architecture, platform: Platform) -> tuple[Kernels, list[str]]:
    """The fused kernels that the recipe wants and that pass their check on every rank, and this rank's warnings."""
    requested, tp, experts = config.model.requested_kernels, config.layout.tp, model.decoder.experts
    requested["experts"] = requested["experts"] and experts is not None
    wanted = platform.kernels.only(
        name for name, request in requested.items() if (platform.fuses_by_default if request is None else request)
    )
    specs = [spec for spec in (model.decoder, model.tower) if spec]
    sizes = KernelSizes(
        -(-model.vocabulary // tp),
        (2 * sum(model.mrope_section), *(spec.head_dim for spec in specs[1:])),
        tuple(spec.experts.ffn if spec.experts else spec.ffn // tp for spec in specs),
    )
    if net := model.decoder.delta_net:
        ranks = tp * config.layout.cp
        sizes = replace(sizes, delta_net=(net.key_heads // ranks, net.value_heads // ranks, net.key_dim, net.value_dim))
    if experts:
        sizes = replace(sizes, experts=(experts.count // config.layout.ep, 2 * experts.ffn, model.decoder.hidden))
    wanted = wanted.needed_for(sizes)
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


def initialize_parallelism(config: ActorConfig, models: Iterable[Architecture]) -> None:
    state.destroy_model_parallel()
    state.initialize_model_parallel(
        config.layout.tp,
        config.layout.pp,
        context_parallel_size=config.layout.cp,
        expert_model_parallel_size=config.layout.ep,
        expert_tensor_parallel_size=1 if any(model.decoder.experts for model in models) else None,
        # Longer than the driver waits, so that it is the driver that names a hung rank.
        distributed_timeout_minutes=math.ceil(config.timeout / 60) + 5,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(config.seed % 2**31)


def _groups_in_use(config: ActorConfig, model: Architecture) -> list[dist.ProcessGroup]:
    """The process groups that training uses. Megatron makes twice as many, and each used one costs hundreds of MiB."""
    groups = [
        dist.group.WORLD,
        state.get_tensor_model_parallel_group(),
        state.get_pipeline_model_parallel_group(),
        state.get_context_parallel_group(),
        state.get_data_parallel_group(),
        state.get_data_parallel_group(with_context_parallel=True),
    ]
    # The gradient's norm is summed over these.
    if config.optimizer.distributed:
        groups.append(state.get_intra_distributed_optimizer_instance_group())
    else:
        groups.append(state.get_model_parallel_group())
        groups += [state.get_expert_tensor_model_pipeline_parallel_group()] if model.decoder.experts else []
    if model.tied:
        groups.append(state.get_embedding_group(check_initialized=False))
    if model.decoder.experts:
        groups += [
            state.get_expert_model_parallel_group(),
            state.get_expert_data_parallel_group(),
            state.get_tensor_and_context_parallel_group(),
        ]
    return [group for group in groups if group is not None and group.size() > 1]


def warm_up_communicators(config: ActorConfig, model: Architecture, device: torch.device) -> None:
    """Uses each process group once, so that NCCL or HCCL takes its memory before the engine sizes its cache."""
    # Exchanges between pairs of ranks have buffers of their own.
    pairwise = (
        state.get_pipeline_model_parallel_group(),
        state.get_context_parallel_group(),
        state.get_expert_model_parallel_group(),
    )
    for group in _groups_in_use(config, model):
        values = torch.zeros(group.size(), device=device)
        dist.all_reduce(values, group=group)
        if group in pairwise:
            dist.all_to_all_single(torch.empty_like(values), values, group=group)
