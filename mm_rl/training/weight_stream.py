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
) -> Iterator[tuple[str, Tensor]]:
    """`shard_of` gives this rank's tensor for a parameter's name. A weight larger than a bucket travels alone."""
    tp_group, ep_group = (
        parallel_state.get_tensor_model_parallel_group(),
        parallel_state.get_expert_model_parallel_group(),
    )
    ep, limit = ep_group.size(), bucket_bytes / like.element_size()
    count = len({weight.expert for weight in weights} - {None}) // ep

    def expert_of(name: str) -> Tensor:
        stack, index = place_in_stack(name)
        return shard_of(stack).detach()[index]

    for stage in range(len(stage_layers)):
        by_rank = [stage_weights(weights, stage_layers, stage, range(n * count, (n + 1) * count)) for n in range(ep)]
        # The last stage's copy of a tied embedding is not sent again.
        own = {name: weight for name, weight in by_rank[0].items() if stage == 0 or weight.stage != "first"}
        for bucket in _buckets({name: weight for name, weight in own.items() if weight.expert is None}, limit):
            for weight, shards in zip(bucket.values(), _gather(bucket, shard_of, like, stage, tp_group), strict=True):
                yield from zip(weight.hf, weight.unshard(shards), strict=True)
        for bucket in _buckets({name: weight for name, weight in own.items() if weight.expert is not None}, limit / ep):
            for name, experts in zip(bucket, _gather(bucket, expert_of, like, stage, ep_group), strict=True):
                for theirs, expert in zip(by_rank, experts, strict=True):
                    yield from zip(theirs[name].hf, theirs[name].unshard([expert]), strict=True)


def _gather(
    bucket: dict[str, Weight], shard_of: Callable[[str], Tensor], like: Tensor, stage: int, group: dist.ProcessGroup
) -> list[list[Tensor]]:
    """For each name, what each of the group's ranks on that stage holds under it."""
    pp_group, ranks = parallel_state.get_pipeline_model_parallel_group(), group.size()
    shapes = [torch.Size(weight.shard_shape(ranks)) for weight in bucket.values()]
    sizes = [shape.numel() for shape in shapes]
    if stage == pp_group.rank():
        flat = torch.cat([shard_of(name).detach().flatten() for name in bucket])
    else:
        flat = like.new_empty(sum(sizes))
    if pp_group.size() > 1:
        dist.broadcast(flat, dist.get_global_rank(pp_group, stage), pp_group)
    if ranks > 1:
        shard, flat = flat, like.new_empty(ranks * len(flat))
        dist.all_gather_into_tensor(flat, shard, group)
    columns = flat.view(ranks, -1).split(sizes, 1)
    return [[shard.view(shape) for shard in shards] for shape, shards in zip(shapes, columns, strict=True)]
