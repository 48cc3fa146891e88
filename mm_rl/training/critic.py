"""PPO's critic on one rank: its value pass and its optimizer steps."""

import itertools
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mm_rl.algorithms.gae import ValueLoss
from mm_rl.batching.token_batch import TokenBatch
from mm_rl.checkpoint.run_format import RunCheckpoint
from mm_rl.config.roles import ActorConfig
from mm_rl.config.schema import Purpose
from mm_rl.metrics import Metrics, mean_of
from mm_rl.training import state
from mm_rl.training.objective import Objective
from mm_rl.training.optimizer import Optimizer
from mm_rl.training.sharded_model import ShardedModel
from mm_rl.training.whole_batch import sum_over_ranks


class ValueHead:
    """The `Head` that gives the value of each position before a target."""

    def __init__(self) -> None:
        self.outputs: dict[str, tuple[int, ...]] = {"values": ()}

    def __call__(self, module: Any, hidden: Tensor, targets: Tensor, slots: Tensor) -> dict[str, Tensor]:
        # In fp32, since an advantage is the difference of two close values.
        head = module.value_head
        return {"values": functional.linear(hidden.float(), head.weight.float(), head.bias.float()).squeeze(1)}


class Critic:
    """The gradient buffers exist only for the critic's training passes, for which the actor frees its own."""

    def __init__(self, sharded: ShardedModel, config: ActorConfig) -> None:
        """`config` is the critic's own, from `ActorConfig.for_critic`."""
        self.sharded, self.model, self.config = sharded, sharded.module, config
        self._head, self._loss = ValueHead(), ValueLoss(config.critic.value_clip)
        self.optimizer = Optimizer(self.model, config)
        self.optimizer.ddp.offload_grad_buffers(synchronize=False, empty_cache=False)

    def values(self, batch: TokenBatch) -> Tensor:
        everything = range(len(batch.plan.mini_batches))
        return self.sharded.infer(batch, everything, self.config.token_budgets["logprob"], self._head)["values"]

    def update(self, batch: TokenBatch, reports: bool) -> Metrics:
        """Takes the mini-batches in the actor's order, for the critic's own number of epochs."""
        steps = len(batch.plan.mini_batches) * self.config.batch.epochs
        batch = batch.with_plan(
            replace(batch.plan, order=[*itertools.islice(itertools.cycle(batch.plan.order), steps)])
        )
        objective, metrics, norms = self._objective(batch, reports), _fit(batch.fields, reports), []
        for number in batch.plan.order:
            self._backward(batch, number, objective)
            metrics["critic/lr"] = self.optimizer.lr
            norms.append(self.optimizer.step())
        self.sharded.forget()
        finite = [norm for norm in norms if math.isfinite(norm)]
        counts = {"critic/optimizer_steps": self.optimizer.steps, "critic/skipped_steps": len(norms) - len(finite)}
        return metrics | mean_of("critic/grad_norm", finite) | counts | objective.statistics()

    def dry_run(self, purpose: Purpose, batch: TokenBatch) -> None:
        if purpose == "update":
            batch.fields |= dict.fromkeys(self._loss.needs, torch.zeros_like(batch.fields["weights"]))
            self._backward(batch, 0, self._objective(batch, reports=False))
        else:
            self.values(batch)
        self.sharded.forget()

    def load_optimizer(self, checkpoint: RunCheckpoint) -> None:
        state.load_optimizer(self.model, self.optimizer, checkpoint)

    def _objective(self, batch: TokenBatch, reports: bool) -> Objective:
        objective = Objective(batch, self._loss, self.config.loss, reports)
        # The critic's passes give no old log-probs.
        objective.weights_unchanged = False
        return objective

    def _backward(self, batch: TokenBatch, mini_batch: int, objective: Objective) -> None:
        self.optimizer.clear_gradients()
        budget = self.config.token_budgets["update"]
        self.sharded.backward(batch, mini_batch, budget, self._head, self.optimizer.ddp, objective)


def _fit(fields: dict[str, Tensor], reports: bool) -> Metrics:
    """How well the values before the update predict the returns, over all ranks' tokens."""
    scored, returns, values = fields["scored"], fields["returns"], fields["old_values"]
    count, *sums = sum_over_ranks([scored, returns * scored, values * scored], reports)
    mean_return, mean_value = (total / max(count, 1) for total in sums)
    deviations = returns - mean_return, returns - values - (mean_return - mean_value)
    spread, unexplained = sum_over_ranks([one.square() * scored for one in deviations], reports)
    explained = 1 - unexplained / (spread + 1e-5 * max(count - 1, 1))
    return {"critic/returns/mean": mean_return, "critic/values/mean": mean_value, "critic/vf_explained_var": explained}
