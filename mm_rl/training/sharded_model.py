"""A model that is split over the ranks, and its passes through Megatron's pipeline schedule."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from mm_rl.batching.mini_batches import Splitter
from mm_rl.batching.packing import Packed, pack
from mm_rl.batching.token_batch import TokenBatch
from mm_rl.config.roles import ActorConfig
from mm_rl.metrics import note_progress
from mm_rl.models.architecture import Architecture
from mm_rl.models.layers.model import VisionLanguageModel
from mm_rl.platform.attention import Segments
from mm_rl.platform.upload import upload
from mm_rl.training.image_features import ImageFeatures
from mm_rl.training.optimizer import DataParallel
from mm_rl.training.routes import Routes

MicroBatchLoss = Callable[[Tensor, dict[str, Tensor]], Tensor]
"""slots [L] and the head's outputs -> a micro-batch's part of the mini-batch's loss"""


class Head(Protocol):
    """What a pass computes from the last stage's hidden states, such as log-probs."""

    outputs: dict[str, tuple[int, ...]]
    """Each output's shape for one token."""

    def __call__(self, module: Any, hidden: Tensor, targets: Tensor, slots: Tensor) -> dict[str, Tensor]:
        """The hidden states [L, H] that predict the targets [L] -> fp32 [L, ...] for each output"""


class ShardedModel:
    """The policy, the reference, the critic or a teacher, without optimizer. All ranks call its passes together."""

    def __init__(
        self,
        module: VisionLanguageModel,
        architecture: Architecture,
        config: ActorConfig,
        features: ImageFeatures,
        replays_routes: bool = False,
        active: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """`infer` runs inside `active`, in which a frozen model is onloaded or LoRA's adapters are switched off."""
        self.module, self._architecture, self._features, self._active = module, architecture, features, active
        self._layout, self._device = config.layout, next(module.parameters()).device
        decoder = architecture.decoder
        self._splitter = Splitter(decoder, config.batch.share_prompt)
        self.routes: Routes | None = None
        if decoder.experts:
            self.routes = Routes(decoder, module.layer_span, config.model, replays_routes, self._device)

    @torch.no_grad()
    def infer(self, batch: TokenBatch, mini_batches: Iterable[int], budget: int, head: Head) -> dict[str, Tensor]:
        """The head's outputs [slots, ...]. They are zero in other mini-batches, and before the last pipeline stage."""
        weights = batch.fields["weights"]
        fields = {name: weights.new_zeros(len(weights), *shape) for name, shape in head.outputs.items()}

        def record(slots: Tensor, outputs: dict[str, Tensor]) -> Tensor:
            for name, values in outputs.items():
                fields[name][slots] = values
            return torch.zeros((), device=self._device)

        with self._active():
            self._run(self.module, self._pack(batch, mini_batches, budget), head, record)
        return fields

    def backward(
        self, batch: TokenBatch, mini_batch: int, budget: int, head: Head, ddp: DataParallel, loss: MicroBatchLoss
    ) -> None:
        """Leaves in `ddp`'s buffers the gradient of the loss, summed over micro-batches and DP and CP ranks."""
        micro_batches = self._pack(batch, [mini_batch], budget)
        if balancing := self.routes and self.routes.balancing:
            balancing.begin_step(micro_batches)
            if balancing.needs_counts:
                with torch.no_grad(), balancing.counting():
                    self._run(self.module, micro_batches, None, loss)
        ddp.begin_pass(len(micro_batches))
        self._run(ddp, micro_batches, head, loss)

    def forget(self) -> None:
        """Drops the image features and routes that were kept for an iteration's groups."""
        self._features.forget()
        if self.routes:
            self.routes.forget()

    def _pack(self, batch: TokenBatch, mini_batches: Iterable[int], budget: int) -> list[Packed]:
        """Adds empty micro-batches until every DP rank has the same number."""
        layout, model, own = self._layout, self._architecture, batch.micro_batches(mini_batches, self._splitter, budget)
        most = torch.tensor([max(len(own), 1)], device=self._device)
        if layout.dp > 1:
            dist.all_reduce(most, dist.ReduceOp.MAX, parallel_state.get_data_parallel_group())
        own += [[]] * (int(most) - len(own))
        multiple = layout.cp * (layout.tp if layout.sequence_parallel else 1)
        packs = [pack(groups, model.positions, model.feature_ids, multiple) for groups in own]
        # The actor may sample a padding id that a critic or teacher lacks. That model's last row is padding too.
        for ids in (ids for packed in packs for ids in (packed.token_ids, packed.targets)):
            ids.clip(max=model.vocabulary - 1, out=ids)
        return packs

    def _predict(
        self, head: Head, hidden: Tensor, predictors: Tensor, targets: Tensor, slots: Tensor
    ) -> dict[str, Tensor]:
        """Every CP rank gets all L values, since a loss may need whole samples, but gradients only through its own."""
        group = parallel_state.get_context_parallel_group()
        if group.size() == 1:
            return head(self.module, hidden.index_select(0, predictors), targets, slots)
        (own,) = (predictors // len(hidden) == group.rank()).nonzero(as_tuple=True)
        outputs = head(self.module, hidden.index_select(0, predictors[own] % len(hidden)), targets[own], slots[own])
        for name, values in outputs.items():
            whole = values.new_zeros(len(predictors), *values.shape[1:]).index_copy_(0, own, values.detach())
            if len(predictors):
                dist.all_reduce(whole, group=group)
            outputs[name] = whole.index_copy(0, own, values)
        return outputs

    def _run(self, wrapped: nn.Module, micro_batches: list[Packed], head: Head | None, loss: MicroBatchLoss) -> None:
        """Without a head, the pass only runs the layers."""
        # Megatron averages over micro-batches and DP ranks; the token weights already hold the denominator.
        undo_averaging = len(micro_batches) * self._layout.dp

        def forward_step(remaining: Iterator[Packed], module: nn.Module) -> tuple[Tensor, Callable[[Tensor], Any]]:
            packed = next(remaining)
            note_progress()

            def on_device(field: str) -> Tensor:
                return upload(getattr(packed, field), self._device)

            def finish(hidden: Tensor) -> tuple[Tensor, None]:
                if head is None:
                    return hidden.new_zeros(()), None
                slots = on_device("slots")
                outputs = self._predict(head, hidden, on_device("predictors"), on_device("targets"), slots)
                return loss(slots, outputs) * undo_averaging, None

            features = self._features.of(packed.image_runs, self.module.image_encoder)
            segments = Segments(packed.query_lengths, packed.key_lengths, causal=True, key_index=packed.key_index)
            inputs = on_device("token_ids"), on_device("position_ids"), segments, features, on_device("image_places")
            if self.routes is None:
                return module(*inputs), finish
            output = module(*inputs, routing := self.routes.routing(packed))
            self.routes.record(packed, routing)
            if torch.is_grad_enabled():
                self.routes.count(packed, routing)
                # A device rounds differently each time, so recompute might choose other experts.
                routing.recorded.copy_(routing.used())
            return output, finish

        self.module.train(torch.is_grad_enabled())
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(micro_batches),
            model=wrapped,
            num_microbatches=len(micro_batches),
            # Unused: the stages tell each other their shapes.
            seq_length=len(micro_batches[0].token_ids),
            micro_batch_size=1,
            forward_only=not torch.is_grad_enabled(),
        )
