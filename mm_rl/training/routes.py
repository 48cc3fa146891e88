"""The experts of an iteration's tokens: kept for replay, and counted."""

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from mm_rl.batching.packing import Packed, TokenRun
from mm_rl.config.settings.model import ModelSettings
from mm_rl.models.architecture import TransformerSpec
from mm_rl.models.layers.blocks import own_tokens
from mm_rl.models.layers.experts import Routing
from mm_rl.platform.upload import upload
from mm_rl.training.balancing import Balancing


class Routes:
    """Routes are kept on the host, by sample and token, so that a later pass may pack and split the tokens another way.

    With replay a token keeps the experts that it was first given: by the engine, or else in the model's first pass.
    """

    def __init__(
        self, decoder: TransformerSpec, layers: slice, settings: ModelSettings, replay: bool, device: torch.device
    ) -> None:
        assert decoder.experts
        self.balancing = Balancing(settings, decoder, layers, device) if any(settings.router_loss_weights) else None
        self._layers, self._replay, self._device = layers, replay, device
        self._shape = (layers.stop - layers.start, decoder.experts.top_k)
        # Context and sequence parallelism both cut a micro-batch into runs, in the order of this group.
        self._group = parallel_state.get_tensor_and_context_parallel_group()
        self._kept: dict[tuple[int, int | None], np.ndarray] = {}
        self._load = torch.zeros(decoder.layers, decoder.experts.count, dtype=torch.int64, device=device)
        self._replayed_and_differing = torch.zeros(2, dtype=torch.int64, device=device)

    def routing(self, packed: Packed) -> Routing:
        recorded = np.full((len(packed.token_ids), *self._shape), -1, np.int16)
        for run in packed.token_runs() if self._replay else ():
            known = self._known(run)
            recorded[run.places][: len(known)] = known
        own = upload(recorded[own_tokens(len(recorded), self._group)].astype(np.int32), self._device)
        loss = self.balancing.loss(packed) if self.balancing and torch.is_grad_enabled() else None
        return Routing(preferred=torch.empty_like(own), recorded=own, loss=loss)

    def record(self, packed: Packed, routing: Routing) -> None:
        """Keeps the experts of a forward pass for replay. The ranks that hold the micro-batch call this together."""
        if self.balancing:
            self.balancing.count(packed, routing.used())
        if self._replay and (new := [run for run in packed.token_runs() if len(self._known(run)) < run.length]):
            used = routing.used().to(torch.uint8)
            whole = used.new_empty(len(packed.token_ids), *self._shape)
            dist.all_gather_into_tensor(whole, used, self._group)
            routes = whole.cpu().numpy()
            self._kept |= {(run.group.number, run.sample): routes[run.places].copy() for run in new}

    def count(self, packed: Packed, routing: Routing) -> None:
        """Adds a training pass's experts to the statistics, without the padding."""
        if self.balancing and routing.loss:
            self.balancing.add(routing.loss)
        first = own_tokens(len(packed.token_ids), self._group).start
        real = slice(max(sum(run.length for run in packed.token_runs()) - first, 0))
        used, preferred = routing.used()[real], routing.preferred[real]
        by_layer = used.transpose(0, 1).flatten(1).long()
        self._load[self._layers].scatter_add_(1, by_layer, torch.ones_like(by_layer))
        differing = (used[..., None] != preferred[..., None, :]).all(3).any(2)
        self._replayed_and_differing += torch.stack([(routing.recorded[real, :, 0] >= 0).sum(), differing.sum()])

    def statistics(self) -> dict[str, float]:
        """The experts' metrics. All ranks call this together."""
        load, (replayed, differing) = _summed(self._load), _summed(self._replayed_and_differing).tolist()
        if not (routes := float(load.sum()) / self._shape[1]):
            return {}
        metrics = {
            "moe/load_imbalance": float((load.amax(1) / load.mean(1)).mean()),
            "moe/idle_experts": float((load == 0).double().mean()),
        }
        if self.balancing:
            metrics |= self.balancing.statistics()
        if self._replay:
            metrics["moe/replayed_routes"] = replayed / routes
        return metrics | ({"moe/differing_routes": differing / replayed} if replayed else {})

    def forget(self) -> None:
        if self.balancing:
            self.balancing.forget()
        self._kept.clear()
        self._load.zero_()
        self._replayed_and_differing.zero_()

    def _known(self, run: TokenRun) -> np.ndarray:
        """uint8 [tokens, this stage's layers, top_k], for as many of the run's first tokens as have any."""
        if (kept := self._kept.get((run.group.number, run.sample))) is not None:
            return kept
        engine = run.group.prompt_routes if run.sample is None else run.group.responses[run.sample].routes
        return np.empty((0, *self._shape), np.uint8) if engine is None else engine[: run.length, self._layers]


def _summed(counts: Tensor) -> Tensor:
    total = counts.clone()
    dist.all_reduce(total)
    return total.cpu().double()
