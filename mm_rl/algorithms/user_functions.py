"""A user's estimator or loss: loading it, calling it, and checking what it returns. Their forms are public."""

from __future__ import annotations

import inspect
import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from mm_rl.algorithms.per_sample import sample_mean, sample_sum
from mm_rl.config.settings.learning import LossSettings
from mm_rl.errors import InputError, RunError
from mm_rl.runtime.functions import describe, find_function, split_name

if TYPE_CHECKING:
    from torch import Tensor

Sources = Mapping[str, str]
"""The text of users' files, by `file.py:function`. Workers on other nodes run it without the file."""
NO_SOURCES: Sources = {}
"""With these, each file is read where it is used."""
ESTIMATOR_FIELDS = ("rewards", "lengths", "parts", "turn_rewards")
LOSS_FIELDS = (
    "logprobs",
    "old_logprobs",
    "advantages",
    "entropy",
    "rollout_logprobs",
    "ref_logprobs",
    "teacher_logprobs",
)
_REDUCTIONS = {"sample_sum": sample_sum, "sample_mean": sample_mean}
_TAKEN_METRICS = {"pg_loss", "ppo_kl", "entropy", "kl_loss", "reward_kl", "lr", "grad_norm"}


class FunctionFailed(RunError):
    """A user's estimator or loss raised, or returned something else than its form allows."""


class _UserFunction:
    """The function that the setting `field` names. It gets those of the `offered` values that its parameters name."""

    def __init__(self, field: str, offered: Collection[str], settings: LossSettings, sources: Sources) -> None:
        name, self._kwargs = getattr(settings, field), getattr(settings, f"{field}_kwargs")
        self._label, kwargs_key = f"{settings.key_of(field)}: {name}", settings.key_of(f"{field}_kwargs")
        target = split_name(name)
        assert target is not None
        self._function = find_function(*target, sources.get(name))
        if inspect.iscoroutinefunction(self._function):
            raise InputError(f"{self._label} is `async`. Make it a plain function.")
        if taken := [key for key in self._kwargs if key in offered]:
            raise InputError(f"{kwargs_key} has {taken[0]}, which the trainer fills. Give your setting another name.")
        signature = inspect.signature(self._function)
        self.reads = [parameter for parameter in signature.parameters if parameter in offered]
        try:
            signature.bind(**dict.fromkeys(self.reads) | self._kwargs)
        except TypeError as error:
            raise InputError(
                f"{self._label} cannot be called by keyword ({error}). Name its parameters from "
                f"{', '.join(offered)}, and give values for the others in {kwargs_key}."
            ) from None

    def _call(self, values: Mapping[str, Any]) -> Any:
        try:
            return self._function(**{name: values[name] for name in self.reads} | self._kwargs)
        except (Exception, SystemExit) as error:
            raise self.failure(f"raised {describe(error)}") from None

    def failure(self, what: str) -> FunctionFailed:
        return FunctionFailed(f"{self._label} {what}.")


class UserEstimator(_UserFunction):
    def __init__(self, settings: LossSettings, sources: Sources) -> None:
        super().__init__("estimator", ESTIMATOR_FIELDS, settings, sources)

    def __call__(self, fields: Mapping[str, Any]) -> Sequence[np.ndarray]:
        sizes, returned = [len(group) for group in fields["rewards"]], self._call(fields)
        form = "Return a list with one array for each group, of one number for each of its rewards"
        try:
            advantages = [np.asarray(group, np.float64) for group in returned]
        except (TypeError, ValueError):
            raise self.failure(f"returned {reprlib.repr(returned)}. {form}") from None
        if (shapes := [group.shape for group in advantages]) != [(size,) for size in sizes]:
            raise self.failure(f"returned shapes {reprlib.repr(shapes)} for groups of {reprlib.repr(sizes)}. {form}")
        for rewards, group in zip(fields["rewards"], advantages, strict=True):
            # The trainer holds advantages in fp32.
            if not (np.abs(group) <= np.finfo(np.float32).max).all():
                raise self.failure(f"returned {group}, which is not finite, for the rewards {rewards}")
        return advantages


class UserLoss(_UserFunction):
    def __init__(self, settings: LossSettings, sources: Sources) -> None:
        super().__init__("policy_loss", (*LOSS_FIELDS, *_REDUCTIONS), settings, sources)
        self.needs = set(self.reads).intersection(LOSS_FIELDS) - {"logprobs", "entropy", "old_logprobs"}
        if "ref_logprobs" in self.needs and not settings.needs_reference:
            raise InputError(f"{self._label} takes ref_logprobs. Set {settings.key_of('reference')} to true.")
        self._statistics: list[str] | None = None

    def __call__(
        self, tokens: Mapping[str, Tensor], rejected: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        logprobs = tokens["logprobs"]
        # A rank with fewer micro-batches than the others runs empty ones.
        if not len(logprobs) and self._statistics is not None:
            return logprobs * 0, dict.fromkeys(self._statistics, logprobs.detach())
        # Copies, since the function may write to its arguments.
        values: dict[str, Any] = {name: tokens[name].clone() for name in self.reads if name in LOSS_FIELDS}
        for name, reduction in _REDUCTIONS.items():
            values[name] = partial(reduction, samples=tokens["samples"], rejected=rejected)
        returned = self._call(values)
        is_pair = isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Mapping)
        loss, statistics = returned if is_pair else (returned, {})
        for name, value in [("loss", loss), *statistics.items()]:
            if not hasattr(value, "detach") or value.shape != logprobs.shape:
                found = f"shape {list(value.shape)}" if hasattr(value, "detach") else f"a {type(value).__name__}"
                raise self.failure(
                    f"returned {found} as its {name}, for {len(logprobs)} tokens. Return a tensor with one value "
                    "for each token, or such a tensor and a dict of such tensors. The trainer takes the mean"
                )
        if self._statistics is None:
            for name in statistics:
                if not (isinstance(name, str) and re.fullmatch(r"[\w./-]+", name)) or name in _TAKEN_METRICS:
                    raise self.failure(f"returned a statistic {name!r}, whose name is taken or no plain word")
            self._statistics = list(statistics)
        if statistics.keys() != set(self._statistics):
            raise self.failure(f"returned the statistics {list(statistics)} after {self._statistics}. Keep to one set")
        return loss.float(), {name: value.float() for name, value in statistics.items()}
