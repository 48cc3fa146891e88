"""What training a model adds to it: gradient buffers and their reduction, Adam's state and the schedule."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch import Tensor, nn

from mm_rl.checkpoint.run_format import MOMENTS, Kind
from mm_rl.config.roles import ActorConfig
from mm_rl.errors import SelfCheckError
from mm_rl.models.layers.model import VisionLanguageModel
from mm_rl.platform.detect import current_platform
from mm_rl.training.host_adam import HostAdam
from mm_rl.training.startup import on_all_ranks


class DataParallel(DistributedDataParallel):
    """DDP with overlapped reduction. Megatron's overlap needs every parameter's gradient, which a tower may lack.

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


@dataclass(frozen=True)
class OwnedState:
    """The range of a flattened parameter that this rank updates."""

    name: str
    span: slice
    tensors: dict[Kind, Tensor]
    """The fp32 master and Adam's moments, flat."""
    on_host: bool = False


class Optimizer:
    def __init__(self, model: VisionLanguageModel, config: ActorConfig) -> None:
        settings = self._settings = config.optimizer
        self._model = model
        self.ddp = DataParallel(model, config)
        model.config.finalize_model_grads_func = finalize_model_grads
        min_lr = min(settings.min_lr, settings.lr)
        optimizer_config = OptimizerConfig(
            lr=settings.lr,
            min_lr=min_lr,
            weight_decay=settings.weight_decay,
            adam_beta1=settings.beta1,
            adam_beta2=settings.beta2,
            adam_eps=settings.eps,
            bf16=config.model.bf16,
            params_dtype=model.config.params_dtype,
            use_distributed_optimizer=settings.distributed,
        )
        platform = current_platform()
        if settings.host_share:
            # Megatron makes all masters on the device, so they borrow the gradients' room until they have moved.
            self.ddp.offload_grad_buffers(synchronize=False, empty_cache=False)
            platform.release_memory()
        with torch.no_grad():
            self._megatron = get_megatron_optimizer(optimizer_config, [self.ddp])
        # Experts have an optimizer of their own, since fewer ranks hold copies of them.
        self._parts = self._megatron.chained_optimizers
        # The first part's Adam. The other part's is of the same class, and follows the same schedule.
        self._adam = self._parts[0].optimizer
        self.host = HostAdam(settings, (master for *_, master in self._masters()), platform.pins_host_memory)
        if settings.host_share:
            self._lay_masters_over_gradients()
        total_steps = (settings.decay_iterations or config.iterations) * config.steps_per_iteration
        warmup_steps = settings.warmup_iterations * config.steps_per_iteration
        warmup_steps = warmup_steps or int(settings.warmup_share * total_steps)
        self._schedule = OptimizerParamScheduler(
            self._megatron,
            init_lr=0.0,
            max_lr=settings.lr,
            min_lr=min_lr,
            lr_warmup_steps=warmup_steps,
            lr_decay_steps=max(total_steps, warmup_steps + 1),
            lr_decay_style=settings.decay,
            start_wd=settings.weight_decay,
            end_wd=settings.weight_decay,
            wd_incr_steps=total_steps,
            wd_incr_style="constant",
        )
        # Made now and not at the first step, so that the first iteration needs the memory of all later ones.
        for part in self._parts:
            for master in part.get_parameters():
                if master not in self.host.state:
                    part.optimizer.state[master].update({moment: torch.zeros_like(master) for moment in MOMENTS})
        self.set_steps(0)

    def _lay_masters_over_gradients(self) -> None:
        """Makes Megatron's master of each parameter on the host a view of its gradient, so that it takes no memory.

        A step leaves the new values there, from where Megatron copies them. An fp32 parameter is its own master.
        """
        moved = [
            (parameter, span, master)
            for _, parameter, span, _, master in self._masters()
            if master in self.host.state and parameter.dtype != master.dtype
        ]
        for *_, master in moved:
            master.data = master.new_empty(0)
        current_platform().release_memory()
        self.ddp.restore_grad_buffers(synchronize=False)
        for parameter, span, master in moved:
            gradient = vars(parameter)["main_grad"]
            master.data = gradient.view(-1)[span] if self._settings.distributed else gradient

    @property
    def steps(self) -> int:
        return int(self._schedule.num_steps)

    @property
    def lr(self) -> float:
        return float(self._adam.param_groups[0]["lr"])

    def set_steps(self, steps: int) -> None:
        self._schedule.step(steps - self.steps)
        for adam, group in ((part.optimizer, group) for part in self._parts for group in part.optimizer.param_groups):
            if isinstance(adam, torch.optim.AdamW):
                # On a device, torch's default form needs a temporary as large as all the masters.
                group["fused"] = True
                for master in group["params"]:
                    adam.state[master]["step"] = master.new_tensor(steps)
            else:
                # Apex, Transformer Engine and MindSpeed count per group, and the last needs a tensor.
                group["step"] = torch.tensor(steps)

    def clear_gradients(self) -> None:
        self.ddp.zero_grad_buffer()

    @torch.no_grad()
    def step(self) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, on all ranks alike, nothing changes."""
        self._megatron.prepare_grads()
        norm = math.sqrt(float(sum(map(self._squared_norm, self._parts))))
        if math.isfinite(norm):
            gradients = [master.grad for part in self._parts for master in part.get_parameters()]
            if gradients and 0 < (scale := (self._settings.max_grad_norm or 0) / (norm + 1e-6)) < 1:
                torch._foreach_mul_(gradients, scale)
            self.host.step(self._megatron.param_groups, self.steps)
            self._megatron.step_with_ready_grads()
            self._schedule.step(1)
        self._megatron.zero_grad()
        return norm

    def _squared_norm(self, part: Any) -> Tensor:
        """Replaces Megatron's norm, which without Apex reads each parameter's norm to the host."""
        total = torch.zeros(1, device=next(self._model.parameters()).device)
        if gradients := part.get_main_grads_for_grad_norm():
            total += torch.stack(torch._foreach_norm(gradients)).square().sum()
        dist.all_reduce(total, group=part.get_grad_stats_parallel_group())
        return total

    def owned_state(self) -> Iterator[OwnedState]:
        for name, _, span, part, master in self._masters():
            if master in self.host.state:
                yield OwnedState(name, span, self.host.state[master], on_host=True)
                continue
            tensors: dict[Kind, Tensor] = {
                "weight": master,
                **{kind: part.optimizer.state[master][kind] for kind in MOMENTS},
            }
            yield OwnedState(name, span, {kind: tensor.detach().view(-1) for kind, tensor in tensors.items()})

    def _masters(self) -> Iterator[tuple[str, nn.Parameter, slice, Any, Tensor]]:
        """For each parameter that this rank updates: its name, itself, the range, Megatron's optimizer and master."""
        for name, parameter in self._model.named_parameters():
            if not parameter.requires_grad:
                continue
            part = self._parts[0 if getattr(parameter, "allreduce", True) else -1]
            span, master = slice(0, parameter.numel()), getattr(parameter, "main_param", parameter)
            if self._settings.distributed:
                if parameter not in part.model_param_group_index_map:
                    continue
                owned = part._get_model_param_range_map(parameter)["param"]
                group, place = part.model_param_group_index_map[parameter]
                span, master = slice(owned.start, owned.end), part.optimizer.param_groups[group]["params"][place]
            yield name, parameter, span, part, master
