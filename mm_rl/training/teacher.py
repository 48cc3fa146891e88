"""The frozen teachers of on-policy distillation. Each is on the device only while it scores the actor's samples."""

from typing import Any

from torch import Tensor

from mm_rl.batching.token_batch import TokenBatch
from mm_rl.training.logprobs import Distribution, likeliest_tokens, token_logprobs
from mm_rl.training.sharded_model import ShardedModel


class TeacherHead:
    """The `Head` that gives the sampled token's log-prob, or else the teacher's `candidates` likeliest tokens."""

    def __init__(self, distribution: Distribution, candidates: int) -> None:
        self._distribution, self._candidates = distribution, candidates
        self.outputs: dict[str, tuple[int, ...]] = {"teacher_logprobs": ()}
        if candidates:
            self.outputs = dict.fromkeys(("teacher_top_ids", "teacher_top_logprobs"), (candidates,))

    def __call__(self, module: Any, hidden: Tensor, targets: Tensor, slots: Tensor) -> dict[str, Tensor]:
        head = module.shared_embedding_or_output_weight()
        if not self._candidates:
            return {"teacher_logprobs": token_logprobs(hidden, head, targets, self._distribution)[0]}
        likeliest = likeliest_tokens(hidden, head, self._candidates, self._distribution)
        return dict(zip(self.outputs, likeliest, strict=True))


class Teachers:
    def __init__(self, models: dict[str, tuple[ShardedModel, TeacherHead]], budget: int) -> None:
        self._models, self._budget = models, budget

    def __bool__(self) -> bool:
        return bool(self._models)

    def score(self, batch: TokenBatch) -> None:
        """Adds the teachers' fields to the batch. Each teacher scores its own groups, and without any stays away."""
        for name, (model, head) in self._models.items():
            if groups := {group for group, teacher in enumerate(batch.plan.teachers) if teacher == name}:
                everything = range(len(batch.plan.mini_batches))
                for field, values in model.infer(batch.only(groups), everything, self._budget, head).items():
                    batch.fields[field] = values.add_(batch.fields.get(field, 0))
                model.forget()

    def dry_run(self, batch: TokenBatch) -> None:
        for model, head in self._models.values():
            model.infer(batch, [0], self._budget, head)
            model.forget()

    def fill_with_zeros(self, batch: TokenBatch) -> None:
        """Gives the batch the teachers' fields without a pass, for a dry run of the update."""
        weights = batch.fields["weights"]
        for _, head in self._models.values():
            batch.fields |= {name: weights.new_zeros(len(weights), *shape) for name, shape in head.outputs.items()}
