"""Megatron's DDP, with a gradient reduction that overlaps the backward pass although ranks see different inputs."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from torch import nn

from mm_rl.config.roles import ActorConfig
from mm_rl.errors import SelfCheckError
from mm_rl.models.layers.model import VisionLanguageModel
from mm_rl.training.kernel_selection import on_all_ranks


class DataParallel(DistributedDataParallel):
    """Megatron's own overlap needs every parameter to get a gradient in every step, which a tower does not.

    Here all ranks start their buckets in one fixed order. A bucket starts once each of its parameters has a gradient
    from every micro-batch. Those of the image encoder, and any others still waiting, start after the pass.
    """

    def __init__(self, model: VisionLanguageModel, config: ActorConfig) -> None:
        copies = parallel_state.get_data_parallel_world_size(with_context_parallel=True)
        settings = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=config.model.overlap_reduction and copies > 1,
            bucket_size=config.model.bucket_size,
            use_distributed_optimizer=config.optimizer.distributed,
        )
        super().__init__(model.config, settings, model)
        place = {parameter: number for number, parameter in enumerate(model.parameters())}
        self._order = sorted(
            self.bucket_groups + self.expert_parallel_bucket_groups,
            key=lambda bucket: -min(map(place.__getitem__, bucket.params)),
        )
        self._needs_images = set(model.image_encoder.parameters()) if model.image_encoder else set()
        self.begin_pass(0)
        self.warnings: list[str] = []
        if self.ddp_config.overlap_grad_reduce:
            self._check_overlap()

    def begin_pass(self, micro_batches: int) -> None:
        self._micro_batches = micro_batches
        self._gradients: Counter[nn.Parameter] = Counter()
        self._incomplete = {bucket: len(bucket.params) for bucket in self._order}
        self._waiting = list(self._order)

    def finish_grad_sync(self, *arguments: Any, **options: Any) -> None:
        while self._waiting and self.ddp_config.overlap_grad_reduce:
            self._waiting.pop(0).start_grad_sync()
        super().finish_grad_sync(*arguments, **options)

    def _make_backward_post_hook(self, parameter: nn.Parameter) -> Callable[..., None]:
        own = vars(parameter)

        def hook(*_: Any) -> None:
            # A fused layer has added its gradient already, and leaves an uninitialised tensor here.
            if parameter.grad is not None and not own["grad_added_to_main_grad"]:
                own["main_grad"].add_(parameter.grad)
            parameter.grad = None
            if self.ddp_config.overlap_grad_reduce and parameter not in self._needs_images:
                self._count_gradient(parameter)

        return hook

    def _count_gradient(self, parameter: nn.Parameter) -> None:
        self._gradients[parameter] += 1
        if self._gradients[parameter] > self._micro_batches:
            raise SelfCheckError("A parameter got two gradients in one micro-batch. Set overlap_grad_reduce to false.")
        if self._gradients[parameter] == self._micro_batches:
            self._incomplete[self.param_to_bucket_group[parameter]] -= 1
            while self._waiting and not self._incomplete[self._waiting[0]]:
                self._waiting.pop(0).start_grad_sync()

    def _check_overlap(self) -> None:
        """Reduces known values in the real buckets. If that fails anywhere, all ranks reduce after the pass."""
        buffers, fault = self.buffers + self.expert_parallel_buffers, None
        try:
            for buffer in buffers:
                buffer.grad_data.fill_(buffer.data_parallel_group.rank() + 1)
            self.finish_grad_sync()
            for buffer in buffers:
                rank, ranks = buffer.data_parallel_group.rank(), buffer.data_parallel_group.size()
                for bucket in buffer.buckets:
                    own = bucket.grad_data
                    own = own.chunk(ranks)[rank] if self.ddp_config.use_distributed_optimizer else own
                    total = bucket.gradient_scaling_factor * ranks * (ranks + 1) / 2
                    if not all(abs(float(extreme) / total - 1) < 1e-4 for extreme in torch.aminmax(own)):
                        fault = "gives wrong sums"
        except (RuntimeError, AssertionError) as error:
            fault = f"does not run ({error})"
        if fault:
            self.warnings.append(f"The overlapped gradient reduction {fault}. All ranks reduce after the pass instead.")
        (self.ddp_config.overlap_grad_reduce,) = on_all_ranks([not fault], next(self.parameters()).device)
        for bucket in self._order:
            bucket.grad_reduce_handle = None
        self.zero_grad_buffer()
