"""The trainer's shards as whole HF tensors, a bounded bucket at a time. All ranks iterate together."""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from mm_rl.models.weight_map import Weight, place_in_stack, stage_weights


def _buckets(weights: dict[str, Weight], limit: float) -> Iterator[dict[str, Weight]]:
    bucket: dict[str, Weight] = {}
    size = 0
    for name, weight in weights.items():
        if bucket and size + weight.size > limit:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = weight
        size += weight.size
    if bucket:
        yield bucket


def stream_hf_tensors(
    shard_of: Callable[[str], Tensor],
    like: Tensor,
    weights: Sequence[Weight],
    stage_layers: Sequence[int],
    bucket_bytes: float,
    own_stage: bool = False,
) -> Iterator[tuple[str, Tensor]]:
    """`shard_of` gives this rank's tensor for a parameter's name. A weight larger than a bucket travels alone.

    With `own_stage`, the stages do not talk to each other, and each one's first rank alone gets all of its tensors.
    """
    tp_group, ep_group = (
        parallel_state.get_tensor_model_parallel_group(),
        parallel_state.get_expert_model_parallel_group(),
    )
    ep, limit = ep_group.size(), bucket_bytes / like.element_size()
    count = len({weight.expert for weight in weights} - {None}) // ep

    def expert_of(name: str) -> Tensor:
        stack, index = place_in_stack(name)
        return shard_of(stack).detach()[index]

    stage_ranks = dist.get_world_size() // len(stage_layers)

    def gathered(own: dict[str, Weight], stage: int, of_experts: bool) -> Iterator[tuple[str, list[Tensor]]]:
        """For each name, what each of the group's ranks on that stage holds under it."""
        group, read, most = (ep_group, expert_of, limit / ep) if of_experts else (tp_group, shard_of, limit)
        if own_stage and stage * stage_ranks not in dist.get_process_group_ranks(group):
            return
        for bucket in _buckets(own, most):
            yield from zip(bucket, _gather(bucket, read, like, stage, group, own_stage), strict=True)

    for stage in [dist.get_rank() // stage_ranks] if own_stage else range(len(stage_layers)):
        by_rank = [stage_weights(weights, stage_layers, stage, range(n * count, (n + 1) * count)) for n in range(ep)]
        # The last stage's copy of a tied embedding is not sent again.
        own = {name: weight for name, weight in by_rank[0].items() if stage == 0 or weight.stage != "first"}
        dense = {name: weight for name, weight in own.items() if weight.expert is None}
        for name, shards in gathered(dense, stage, of_experts=False):
            yield from zip(own[name].hf, own[name].unshard(shards), strict=True)
        for name, experts in gathered({name: own[name] for name in own if name not in dense}, stage, of_experts=True):
            for theirs, expert in zip(by_rank, experts, strict=True):
                yield from zip(theirs[name].hf, theirs[name].unshard([expert]), strict=True)


def _gather(
    bucket: dict[str, Weight],
    shard_of: Callable[[str], Tensor],
    like: Tensor,
    stage: int,
    group: dist.ProcessGroup,
    own_stage: bool,
) -> list[list[Tensor]]:
    pp_group, ranks = parallel_state.get_pipeline_model_parallel_group(), group.size()
    shapes = [torch.Size(weight.shard_shape(ranks)) for weight in bucket.values()]
    sizes = [shape.numel() for shape in shapes]
    if stage == pp_group.rank():
        flat = torch.cat([shard_of(name).detach().flatten() for name in bucket])
    else:
        flat = like.new_empty(sum(sizes))
    if pp_group.size() > 1 and not own_stage:
        dist.broadcast(flat, dist.get_global_rank(pp_group, stage), pp_group)
    if ranks > 1:
        shard, flat = flat, like.new_empty(ranks * len(flat))
        dist.all_gather_into_tensor(flat, shard, group)
    columns = flat.view(ranks, -1).split(sizes, 1)
    return [[shard.view(shape) for shard in shards] for shape, shards in zip(shapes, columns, strict=True)]
