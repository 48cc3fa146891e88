"""The trainer's shards as whole HF tensors, a bounded bucket at a time. All ranks iterate together."""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from mm_rl.models.weight_map import Weight, stage_weights


def _buckets(weights: dict[str, Weight], limit: float) -> Iterator[dict[str, Weight]]:
    bucket: dict[str, Weight] = {}
    size = 0
    for name, weight in weights.items():
        if bucket and size + weight.size > limit:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = weight
        size += weight.size
    yield bucket


def stream_hf_tensors(
    shard_of: Callable[[str], Tensor],
    like: Tensor,
    weights: Sequence[Weight],
    stage_layers: Sequence[int],
    bucket_bytes: float,
) -> Iterator[tuple[str, Tensor]]:
    """`shard_of` gives this rank's tensor for a name on its stage. A weight larger than a bucket travels alone."""
    tp_group, pp_group = (
        parallel_state.get_tensor_model_parallel_group(),
        parallel_state.get_pipeline_model_parallel_group(),
    )
    tp = tp_group.size()
    for stage in range(len(stage_layers)):
        own = stage_weights(weights, stage_layers, stage)
        # The last stage's copy of a tied embedding is not sent again.
        own = {name: weight for name, weight in own.items() if stage == 0 or weight.stage != "first"}
        for bucket in _buckets(own, bucket_bytes / like.element_size()):
            shapes = [torch.Size(weight.shard_shape(tp)) for weight in bucket.values()]
            sizes = [shape.numel() for shape in shapes]
            if stage == pp_group.rank():
                flat = torch.cat([shard_of(name).detach().flatten() for name in bucket])
            else:
                flat = like.new_empty(sum(sizes))
            if pp_group.size() > 1:
                dist.broadcast(flat, dist.get_global_rank(pp_group, stage), pp_group)
            if tp > 1:
                shard, flat = flat, like.new_empty(tp * len(flat))
                dist.all_gather_into_tensor(flat, shard, tp_group)
            for weight, shape, shards in zip(bucket.values(), shapes, flat.view(tp, -1).split(sizes, 1), strict=True):
                yield from zip(weight.hf, weight.unshard([shard.view(shape) for shard in shards]), strict=True)
