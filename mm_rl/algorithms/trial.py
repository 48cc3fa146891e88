"""Trying a user's estimator and loss on made-up values, before any worker starts."""

from __future__ import annotations

import tokenize
from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np

from mm_rl.algorithms.losses import example_tokens
from mm_rl.algorithms.user_functions import FunctionFailed, Sources, UserEstimator, UserLoss
from mm_rl.config.schema import Config
from mm_rl.config.settings.learning import LossSettings
from mm_rl.errors import InputError
from mm_rl.runtime.functions import split_name

if TYPE_CHECKING:
    from torch import Tensor


def check_user_functions(config: Config) -> dict[str, str]:
    """Returns the text of the files that were checked, which the run then uses."""
    settings, teacher, sources = config.loss, config.distillation, {}
    for field in ("estimator", "policy_loss"):
        if target := split_name(name := getattr(settings, field)):
            try:
                with tokenize.open(target[0]) as file:
                    sources[name] = file.read()
            except (OSError, SyntaxError, ValueError) as error:
                raise InputError(
                    f"{settings.key_of(field)}: cannot read {target[0].absolute()} ({error}). "
                    "Paths start at the working directory."
                ) from None
    try:
        if settings.estimator in sources:
            _try_estimator(settings, sources, config.batch.samples_per_prompt, config.filter.enabled)
        if settings.policy_loss in sources:
            loss = UserLoss(settings, sources)
            if "teacher_logprobs" in loss.needs and (not teacher.teachers or teacher.candidates):
                raise InputError(
                    f"{settings.key_of('policy_loss')} takes teacher_logprobs. Set {teacher.key_of('weights')}, "
                    "with any loss_mode but forward_kl_topk."
                )
            _try_loss(loss)
    except FunctionFailed as error:
        raise InputError(f"{error} This was a trial on made-up values.") from None
    return sources


def _try_estimator(settings: LossSettings, sources: Sources, size: int, filters_groups: bool) -> None:
    estimator, steps = UserEstimator(settings, sources), np.arange(size)
    rewards = [steps % 2 * 1.0, (steps == 0) * 1.0, 1 / (1 + steps)]
    rewards += [] if filters_groups else [np.zeros(size), np.ones(size)]
    # The names of the parts are known only once the verifiers have run.
    parts = defaultdict[str, list[np.ndarray]](lambda: [group.copy() for group in rewards])
    parts.update({name: parts[name] for name in ("score", "correct")})
    turns = [[np.full(1 + n % 3, total / (1 + n % 3)) for n, total in enumerate(group)] for group in rewards]
    with np.errstate(all="ignore"):
        estimator({"rewards": rewards, "lengths": [steps + 3 for _ in rewards], "parts": parts, "turn_rewards": turns})


def _try_loss(loss: UserLoss) -> None:
    import torch

    def run(chosen: slice, first_step: bool) -> Tensor:
        """The loss and its gradient, as [2, tokens]."""
        tokens = {name: values[chosen] for name, values in example_tokens().items()}
        if first_step:
            tokens |= {name: tokens["logprobs"].clone() for name in tokens if name.endswith("_logprobs")}
        outputs = [tokens[name].requires_grad_() for name in ("logprobs", "entropy")]
        terms, statistics = loss(tokens)
        if not terms.requires_grad:
            raise loss.failure("returned a loss without gradient. Compute it from `logprobs`, with torch")
        try:
            gradient = torch.autograd.grad(terms.sum(), outputs, materialize_grads=True)[0]
        except RuntimeError as error:
            raise loss.failure(f"fails in the backward pass: {error}") from None
        for name, values in [("loss", terms), ("gradient", gradient), *statistics.items()]:
            if not values.isfinite().all():
                token = int(values.isfinite().logical_not().nonzero()[0])
                given = ", ".join(f"{field} {tokens[field][token]:.3g}" for field in loss.reads if field in tokens)
                raise loss.failure(f"gives {values[token]} as its {name} for a token with {given}")
        return torch.stack([terms.detach(), gradient])

    run(slice(None), first_step=True)
    together, boundary = run(slice(None), False), int((example_tokens()["samples"] == 0).sum())
    apart = torch.cat([run(slice(boundary), False), run(slice(boundary, None), False)], 1)
    if not torch.allclose(together, apart, rtol=1e-4, atol=1e-6):
        raise loss.failure(
            "gives a sample another loss when other samples share its micro-batch, so the update would depend on the "
            "layout. Use `sample_mean` and `sample_sum` in the place of means and sums, and no random numbers"
        )
