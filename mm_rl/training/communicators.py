"""NCCL and HCCL take device memory at a group's first use, which must come before the engine takes its share."""

import torch
import torch.distributed as dist
from megatron.core import parallel_state as state

from mm_rl.config.roles import ActorConfig
from mm_rl.models.architecture import Architecture


def _groups_in_use(config: ActorConfig, model: Architecture) -> list[dist.ProcessGroup]:
    """Megatron makes twice as many, and each one that is used costs hundreds of MiB."""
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
            state.get_expert_tensor_and_model_parallel_group(),
            state.get_expert_data_parallel_group(),
            state.get_tensor_and_context_parallel_group(),
        ]
    return [group for group in groups if group is not None and group.size() > 1]


def warm_up_communicators(config: ActorConfig, model: Architecture, device: torch.device) -> None:
    """All of the trainer's ranks call this together."""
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
