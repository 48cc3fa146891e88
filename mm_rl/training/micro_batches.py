"""One rank's share of an iteration, as per-token arrays and packed micro-batches."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mm_rl.batching.mini_batches import RankPlan, Splitter, fill_bins
from mm_rl.batching.packing import Packed, PackedGroup, pack
from mm_rl.config.roles import ActorConfig
from mm_rl.data.group import Group, GroupShape
from mm_rl.models.architecture import Architecture


class RankBatch:
    """Each loss token has one slot in the arrays, however the passes are packed."""

    def __init__(
        self,
        plan: RankPlan,
        groups: Mapping[int, Group],
        config: ActorConfig,
        model: Architecture,
        device: torch.device,
    ) -> None:
        self.plan, self._groups, self._model = plan, groups, model
        self._splitter = Splitter(model.decoder, config.batch.share_prompt)
        self._multiple = config.layout.cp * (config.layout.tp if config.layout.sequence_parallel else 1)
        shares = [share for mini_batch in plan.mini_batches for share in mini_batch]
        self.samples = [(share.group, sample) for share in shares for sample in share.samples]
        responses = [groups[group].responses[sample] for group, sample in self.samples]
        logprobs = [response.logprobs[response.loss_mask] for response in responses]
        counts = np.array(list(map(len, logprobs)), np.int64)
        self._first_slots = dict(zip(self.samples, (counts.cumsum() - counts).tolist(), strict=True))

        def per_sample(values: Iterable[float]) -> Tensor:
            return torch.tensor(list(values), dtype=torch.float32, device=device)

        self.sample_of = torch.from_numpy(np.repeat(np.arange(len(counts)), counts)).to(device)
        """Each slot's place in `samples`."""
        self.lengths = per_sample(counts.tolist())
        self.rollout_logprobs = torch.from_numpy(np.concatenate([np.empty(0, np.float32), *logprobs])).to(device)
        self.advantages = per_sample(value for share in shares for value in share.advantages)[self.sample_of]
        self.weights = per_sample(value for share in shares for value in share.token_weights)[self.sample_of]
        self.weight_versions = per_sample(groups[group].weight_version for group, _ in self.samples)[self.sample_of]
        self.old_logprobs = torch.zeros_like(self.weights)
        self.reference_logprobs = torch.zeros_like(self.weights)

    def micro_batches(self, mini_batches: Sequence[int], budget: int) -> list[Packed]:
        sized = []
        for share in (share for number in mini_batches for share in self.plan.mini_batches[number]):
            group = self._groups[share.group]
            shape = GroupShape.of(group)
            for samples in self._splitter.split(shape, share.samples, budget):
                slots = tuple(self._first_slots[share.group, sample] for sample in samples)
                sized.append((self._splitter.cost(shape, samples), PackedGroup(group, samples, slots)))
        return [self._pack([piece for _, piece in held]) for held in fill_bins(sized, lambda pair: pair[0], budget)]

    def filler(self) -> Packed:
        return self._pack([])

    def _pack(self, pieces: list[PackedGroup]) -> Packed:
        return pack(pieces, self._model.positions, self._model.image_token_id, self._multiple)
