"""One DP rank's samples of an iteration, as named per-token fields and packed micro-batches."""

import copy
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from mm_rl.batching.mini_batches import RankPlan, Splitter, fill_bins
from mm_rl.batching.packing import PackedGroup
from mm_rl.data.group import Group, GroupShape


class TokenBatch:
    """A rank's per-token fields. Each loss token has one slot in every field, however the passes are packed."""

    def __init__(self, plan: RankPlan, groups: Mapping[int, Group], device: torch.device) -> None:
        self.plan, self._groups = plan, groups
        shards = [shard for mini_batch in plan.mini_batches for shard in mini_batch]
        self.samples = [(shard.group, sample) for shard in shards for sample in shard.samples]
        responses = [groups[group].responses[sample] for group, sample in self.samples]
        logprobs = [response.logprobs[response.loss_mask] for response in responses]
        counts = np.array(list(map(len, logprobs)), np.int64)
        self._first_slots = dict(zip(self.samples, (counts.cumsum() - counts).tolist(), strict=True))
        samples = torch.from_numpy(np.repeat(np.arange(len(counts)), counts)).to(device)

        def per_token(per_sample: Iterable[float]) -> Tensor:
            return torch.tensor(list(per_sample), dtype=torch.float32, device=device)[samples]

        self.fields = {
            "samples": samples,
            "rollout_logprobs": torch.from_numpy(np.concatenate([np.empty(0, np.float32), *logprobs])).to(device),
            "advantages": per_token(value for shard in shards for value in shard.advantages),
            "weights": per_token(value for shard in shards for value in shard.token_weights),
            "weight_versions": per_token(groups[group].weight_version for group, _ in self.samples),
        }
        """Each is [slots], and "samples" indexes `samples`. The actor adds "old_logprobs" and "ref_logprobs"."""

    def with_plan(self, plan: RankPlan) -> Self:
        """The same fields and slots, under a plan that has some of these samples or another order."""
        other = copy.copy(self)
        other.plan = plan
        return other

    def only(self, groups: Container[int]) -> Self:
        kept = [[shard for shard in shards if shard.group in groups] for shards in self.plan.mini_batches]
        return self.with_plan(replace(self.plan, mini_batches=kept))

    def micro_batches(self, mini_batches: Iterable[int], splitter: Splitter, budget: int) -> list[list[PackedGroup]]:
        sized = []
        for shard in (shard for number in mini_batches for shard in self.plan.mini_batches[number]):
            group = self._groups[shard.group]
            shape = GroupShape.of(group)
            for samples in splitter.split(shape, shard.samples, budget):
                slots = tuple(self._first_slots[shard.group, sample] for sample in samples)
                sized.append((splitter.cost(shape, samples), PackedGroup(group, samples, slots)))
        return [[group for _, group in held] for held in fill_bins(sized, lambda pair: pair[0], budget)]
