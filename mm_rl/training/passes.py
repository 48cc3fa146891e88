"""Running packed micro-batches through Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from mm_rl.batching.packing import Packed
from mm_rl.config.roles import ActorConfig
from mm_rl.metrics import note_progress
from mm_rl.models.architecture import Architecture
from mm_rl.models.layers.model import VisionLanguageModel
from mm_rl.platform.attention import Segments
from mm_rl.platform.kernels import Kernels
from mm_rl.platform.upload import upload
from mm_rl.training.data_parallel import DataParallel
from mm_rl.training.image_features import ImageFeatures
from mm_rl.training.logprobs import Distribution, logprobs_across
from mm_rl.training.micro_batches import RankBatch
from mm_rl.training.routes import Routes

TokenLoss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""slots [L], log-probs [L], entropies [L] -> a micro-batch's part of the mini-batch's loss"""


class Passes:
    def __init__(
        self,
        config: ActorConfig,
        model: Architecture,
        features: ImageFeatures,
        routes: Routes | None,
        kernels: Kernels,
        device: torch.device,
    ) -> None:
        self._features, self._device, self._dp = features, device, config.layout.dp
        self._routes, self._context = routes, parallel_state.get_context_parallel_group()
        rows = -(-model.vocabulary // config.layout.tp)
        first = rows * parallel_state.get_tensor_model_parallel_rank()
        excluded = (*model.banned_ids, *range(model.vocabulary, rows * config.layout.tp))
        self._policy = Distribution(
            config.sampling.temperature,
            first,
            torch.tensor([n - first for n in excluded if 0 <= n - first < rows], dtype=torch.long, device=device),
            parallel_state.get_tensor_model_parallel_group() if config.layout.tp > 1 else None,
            config.chunk_logits,
            kernels,
        )

    @torch.no_grad()
    def fill_logprobs(
        self,
        model: VisionLanguageModel,
        batch: RankBatch,
        mini_batches: list[int],
        budget: int,
        into: Tensor,
        of_policy: bool = True,
    ) -> None:
        """Only the last pipeline stage gets the values."""

        def record(slots: Tensor, logprobs: Tensor, _: Tensor) -> Tensor:
            into[slots] = logprobs
            return logprobs.new_zeros(())

        self._run(model, model, self._level(batch, mini_batches, budget), record, of_policy)

    def backward(
        self,
        model: VisionLanguageModel,
        ddp: DataParallel,
        batch: RankBatch,
        mini_batch: int,
        budget: int,
        loss: TokenLoss,
    ) -> None:
        """Leaves the gradient of the loss, summed over micro-batches and DP and CP ranks."""
        micro_batches = self._level(batch, [mini_batch], budget)
        ddp.begin_pass(len(micro_batches))
        self._run(model, ddp, micro_batches, loss, of_policy=True)

    def _level(self, batch: RankBatch, mini_batches: list[int], budget: int) -> list[Packed]:
        """The same number of micro-batches on every rank."""
        packed = batch.micro_batches(mini_batches, budget)
        most = torch.tensor([max(len(packed), 1)], device=self._device)
        if self._dp > 1:
            dist.all_reduce(most, dist.ReduceOp.MAX, parallel_state.get_data_parallel_group())
        return packed + [batch.filler() for _ in range(int(most) - len(packed))]

    def _run(
        self,
        model: VisionLanguageModel,
        wrapped: nn.Module,
        micro_batches: list[Packed],
        loss: TokenLoss,
        of_policy: bool,
    ) -> None:
        # Megatron averages over micro-batches and DP ranks; the token weights already hold the denominator.
        undo_averaging = len(micro_batches) * self._dp

        def forward_step(remaining: Iterator[Packed], module: nn.Module) -> tuple[Tensor, Callable[[Tensor], Any]]:
            packed = next(remaining)

            note_progress()

            def on_device(field: str) -> Tensor:
                return upload(getattr(packed, field), self._device)

            def finish(hidden: Tensor) -> tuple[Tensor, None]:
                head = model.shared_embedding_or_output_weight()
                logprobs, entropy = logprobs_across(
                    self._context, hidden, on_device("predictors"), head, on_device("targets"), self._policy
                )
                return loss(on_device("slots"), logprobs, entropy) * undo_averaging, None

            features = self._features.of(packed.image_runs, model.image_encoder)
            segments = Segments(packed.query_lengths, packed.key_lengths, causal=True, key_index=packed.key_index)
            inputs = on_device("token_ids"), on_device("position_ids"), segments, features, on_device("image_places")
            if self._routes is None:
                return module(*inputs), finish
            output = module(*inputs, routing := self._routes.routing(packed, of_policy))
            if of_policy:
                self._routes.record(packed, routing)
            if torch.is_grad_enabled():
                self._routes.count(packed, routing)
                # A device rounds differently each time, so recompute might choose other experts.
                routing.recorded.copy_(routing.used())
            return output, finish

        model.train(torch.is_grad_enabled())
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
