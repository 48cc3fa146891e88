"""The advantage estimators, listed in `ESTIMATORS`, and the filter that keeps the groups that have any advantage."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from mm_rl.algorithms.user_functions import NO_SOURCES, FunctionFailed, Sources, UserEstimator
from mm_rl.config.settings.learning import LossSettings

FilterResult = Literal["kept", "all_right", "all_wrong", "all_equal"]
Parts = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class TurnRewards:
    """For each of the model's turns in an episode: its step's weighted reward, and the tokens that it sampled."""

    rewards: Sequence[float]
    lengths: Sequence[int]


@dataclass(frozen=True)
class BatchRewards:
    """An iteration's rewards, each as [groups][samples]. NaN marks a response without that score."""

    totals: Sequence[Sequence[float]] | np.ndarray
    lengths: Sequence[Sequence[int]] | np.ndarray
    """The tokens that the loss counts."""
    parts: Mapping[str, Sequence[Sequence[float]]] = field(default_factory=dict)
    """The verifiers' own scores, and the further numbers that they returned."""
    turns: Sequence[Sequence[TurnRewards]] = ()
    """With an environment, the part of each total that its steps gave."""

    def turn_rewards(self, group: int, sample: int) -> np.ndarray:
        return np.array(self.turns[group][sample].rewards if self.turns else (), np.float64)

    def by_token(self, group: int, sample: int) -> np.ndarray:
        """Each step's reward on the last token of its turn, and the rest of the total on the last token of all."""
        rewards = np.zeros(self.lengths[group][sample])
        if len(rewards) and not np.isnan(total := self.totals[group][sample]):
            if self.turns:
                rewards[np.cumsum(self.turns[group][sample].lengths) - 1] = self.turn_rewards(group, sample)
            rewards[-1] = total - rewards[:-1].sum()
        return rewards


def group_advantages(rewards: Sequence[float] | np.ndarray, divide_by_std: bool = True) -> np.ndarray:
    """rewards [samples] or [groups, samples]"""
    values = np.asarray(rewards, np.float64)
    # The mean of equal floats can differ from them by a rounding error, which the division would blow up.
    differ = np.ptp(values, axis=-1, keepdims=True) > 0
    if not differ.any():
        return np.zeros_like(values)
    scale = values.std(axis=-1, ddof=1, keepdims=True) + 1e-6 if divide_by_std else 1
    return np.where(differ, (values - values.mean(axis=-1, keepdims=True)) / scale, 0.0)


def rloo(rewards: np.ndarray, parts: Parts, settings: LossSettings) -> np.ndarray:
    """Each reward minus the mean of the others."""
    return group_advantages(rewards, divide_by_std=False) * rewards.shape[-1] / max(rewards.shape[-1] - 1, 1)


def gdpo(rewards: np.ndarray, parts: Parts, settings: LossSettings) -> np.ndarray:
    """The weighted sum of each part's own GRPO advantage."""
    total = np.zeros(len(rewards))
    for name, weight in settings.gdpo_parts.items():
        if name not in parts:
            raise FunctionFailed(
                f"{settings.key_of('gdpo_keys')} names {name!r}, which no verifier returned in this iteration. "
                f"They returned {', '.join(parts)}."
            )
        if (scored := ~np.isnan(parts[name])).any():
            total[scored] += weight * group_advantages(parts[name][scored], settings.divide_by_std)
    return total


ESTIMATORS: dict[str, Callable[[np.ndarray, Parts, LossSettings], np.ndarray]] = {
    "grpo": lambda rewards, parts, settings: group_advantages(rewards, settings.divide_by_std),
    "rloo": rloo,
    "reinforce_plus_plus": lambda rewards, parts, settings: rewards,
    "reinforce_plus_plus_baseline": lambda rewards, parts, settings: group_advantages(rewards, divide_by_std=False),
    "gdpo": gdpo,
    "gae": lambda rewards, parts, settings: rewards,
}
"""Each maps one group's rewards to its samples' advantages. The trainer discounts and whitens them."""
BY_TOTALS = ESTIMATORS.keys() - {"gdpo"}
"""These read no parts, and also take many groups at once."""


class Estimator:
    """The recipe's estimator. As in TRL, a response without a score has no advantage, and no part in the others'."""

    def __init__(self, settings: LossSettings, sources: Sources = NO_SOURCES) -> None:
        self._settings = settings
        self._own = None if settings.estimator in ESTIMATORS else UserEstimator(settings, sources)

    def __call__(self, batch: BatchRewards) -> list[np.ndarray]:
        name, totals = self._settings.estimator, batch.totals
        if name in BY_TOTALS and isinstance(totals, np.ndarray) and totals.size and not np.isnan(totals).any():
            return list(ESTIMATORS[name](totals, {}, self._settings))
        advantages = [np.zeros(len(group)) for group in batch.totals]
        scored = {number: mask for number, group in enumerate(batch.totals) if (mask := ~np.isnan(group)).any()}

        def of_scored(values: Sequence[Sequence[float]] | np.ndarray, dtype: type = np.float64) -> list[np.ndarray]:
            return [np.asarray(values[number], dtype)[mask] for number, mask in scored.items()]

        rewards, parts = of_scored(batch.totals), {key: of_scored(part) for key, part in batch.parts.items()}
        if self._own and rewards:
            turns = [[batch.turn_rewards(number, n) for n in np.flatnonzero(mask)] for number, mask in scored.items()]
            lengths = of_scored(batch.lengths, np.int64)
            found = self._own({"rewards": rewards, "lengths": lengths, "parts": parts, "turn_rewards": turns})
        else:
            by_group = ((group, {key: part[n] for key, part in parts.items()}) for n, group in enumerate(rewards))
            found = [ESTIMATORS[name](*group, self._settings) for group in by_group]
        for (number, mask), values in zip(scored.items(), found, strict=True):
            advantages[number][mask] = values
        return advantages


def judge_group(scores: Sequence[float], correct: Sequence[bool], min_spread: float = 0.0) -> FilterResult:
    """Whether the filter keeps a group. `scores` exclude the length penalty, which makes wrong answers differ."""
    if max(scores) - min(scores) > min_spread:
        return "kept"
    return "all_right" if all(correct) else "all_equal" if any(correct) else "all_wrong"
