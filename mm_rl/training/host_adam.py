"""AdamW for parameters whose fp32 masters and moments stay on the host.

Megatron's `HybridDeviceOptimizer` also keeps each gradient on the host, needs CUDA's streams, and replaces its state
at each step. Here gradients pass through one small buffer, and Megatron's own optimizer does the rest of the step.
"""

from collections.abc import Iterable
from concurrent import futures
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from mm_rl.checkpoint.run_format import MOMENTS, Kind
from mm_rl.config.settings.learning import OptimizerSettings
from mm_rl.metrics import note_progress
from mm_rl.platform.memory import HOST_STEP_ENTRIES


class HostAdam:
    def __init__(self, settings: OptimizerSettings, masters: Iterable[Tensor], pinned: bool) -> None:
        """Takes whole masters, in their order, until it has the share of their entries that `settings` asks for."""
        self._settings, masters = settings, list(masters)
        self.state: dict[Tensor, dict[Kind, Tensor]] = {}
        """The flat master and moments on the host, by Megatron's master on the device."""
        self.readers: list[futures.Future[None]] = []
        """Writes that read `state` in place. The next step waits for them."""
        missing = settings.host_share * sum(master.numel() for master in masters)
        for master in masters:
            if missing > 0:
                weight = master.detach().view(-1).to("cpu", copy=True)
                self.state[master] = {"weight": weight, **{kind: torch.zeros_like(weight) for kind in MOMENTS}}
                missing -= master.numel()
        entries = min(max((master.numel() for master in self.state), default=0), HOST_STEP_ENTRIES)
        self._gradient = torch.empty(entries, device="cpu", pin_memory=pinned and entries > 0)

    def step(self, groups: Iterable[dict[str, Any]], steps_done: int) -> None:
        """Writes the new values into Megatron's masters, and drops their gradients so that its Adam skips them."""
        if self.state:
            futures.wait(self.readers)
        self.readers = []
        for group in groups:
            for master in filter(self.state.__contains__, group["params"]):
                state = self.state[master]
                tensors = master.detach().view(-1), master.grad.view(-1), *(state[k] for k in ("weight", *MOMENTS))
                for on_device, gradient, *own in zip(*(one.split(len(self._gradient)) for one in tensors), strict=True):
                    self._update(self._gradient[: len(gradient)].copy_(gradient), own, group, steps_done)
                    on_device.copy_(own[0])
                master.grad = None
                note_progress()

    def _update(self, gradient: Tensor, state: list[Tensor], group: dict[str, Any], steps_done: int) -> None:
        (weight, mean, square), settings = state, self._settings
        adamw(
            params=[weight],
            grads=[gradient],
            exp_avgs=[mean],
            exp_avg_sqs=[square],
            max_exp_avg_sqs=[],
            state_steps=[weight.new_tensor(steps_done)],
            fused=True,
            amsgrad=False,
            beta1=settings.beta1,
            beta2=settings.beta2,
            lr=float(group["lr"]),
            weight_decay=group["weight_decay"],
            eps=settings.eps,
            maximize=False,
        )
