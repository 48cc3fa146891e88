"""One rank's share of an iteration, as per-token arrays and packed micro-batches."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mm_rl.config.schema import Config
from mm_rl.data.group import Group, GroupShape
from mm_rl.data.packing import Packed, Piece, pack
from mm_rl.models.architecture import Architecture
from mm_rl.planning.batches import RankPlan, Splitter, fill_bins


class RankBatch:
    """Each loss token has one slot in the arrays, however the passes are packed."""

    def __init__(
        self, plan: RankPlan, groups: Mapping[int, Group], config: Config, model: Architecture, device: torch.device
    ) -> None:
        self._plan, self._groups, self._model = plan, groups, model
        self._splitter = Splitter(model.decoder, config.batch.share_prompt)
        self._multiple = config.layout.tp if config.layout.sequence_parallel else 1
        self._first_slots: dict[tuple[int, int], int] = {}
        columns, slots = [np.empty((3, 0), np.float32)], 0
        for share in (share for mini_batch in plan.mini_batches for share in mini_batch):
            for sample, advantage, weight in zip(share.samples, share.advantages, share.token_weights, strict=True):
                response = groups[share.group].responses[sample]
                logprobs = response.logprobs[response.loss_mask]
                columns.append(np.stack(np.broadcast_arrays(logprobs, advantage, weight), dtype=np.float32))
                self._first_slots[share.group, sample] = slots
                slots += len(logprobs)
        table = torch.from_numpy(np.concatenate(columns, axis=1)).to(device)
        self.engine_logprobs: Tensor = table[0]
        self.advantages: Tensor = table[1]
        self.weights: Tensor = table[2]
        self.old_logprobs = torch.zeros(slots, device=device)
        self.reference_logprobs = torch.zeros(slots, device=device)

    def micro_batches(self, mini_batches: Sequence[int], budget: int) -> list[Packed]:
        sized = []
        for share in (share for number in mini_batches for share in self._plan.mini_batches[number]):
            group = self._groups[share.group]
            shape = GroupShape.of(group)
            for samples in self._splitter.split(shape, share.samples, budget):
                slots = tuple(self._first_slots[share.group, sample] for sample in samples)
                sized.append((self._splitter.cost(shape, samples), Piece(group, samples, slots)))
        return [self._pack([piece for _, piece in held]) for held in fill_bins(sized, lambda pair: pair[0], budget)]

    def filler(self) -> Packed:
        return self._pack([])

    def _pack(self, pieces: list[Piece]) -> Packed:
        return pack(pieces, self._model.positions, self._model.image_token_id, self._multiple)
