"""The names of estimators, losses and rejection masks, and their values as users type them."""

import difflib
import math
import re
from collections.abc import Sequence
from typing import Any

ESTIMATOR_NAMES = ("grpo", "rloo", "reinforce_plus_plus", "reinforce_plus_plus_baseline", "gdpo", "gae")
LOSS_NAMES = ("vanilla", "gspo", "reinforce", "cispo", "sapo", "dppo_tv", "dppo_kl")
MASK_NAMES = tuple(
    f"{scope}_{statistic}"
    for scope in ("token", "seq_sum", "seq_mean", "seq_max")
    for statistic in ("k1", "k2", "k3")
    if (scope, statistic) != ("seq_max", "k1")
)
# MindSpeed-RL's and verl's other names.
_SYNONYMS = {"group_norm": "grpo", "grpo_vectorized": "grpo", "rloo_vectorized": "rloo", "ppo_clip": "vanilla"}


def plain_name(typed: Any) -> str:
    """`REINFORCE++-baseline` as `reinforce_plus_plus_baseline`."""
    name = re.sub(r"[-_ ]+", "_", str(typed).strip().lower().replace("++", "_plus_plus_")).strip("_")
    return _SYNONYMS.get(name, name)


def known_name(typed: Any, names: Sequence[str], other: str = "") -> str:
    if (name := plain_name(typed)) in names:
        return name
    nearest = difflib.get_close_matches(name[:80], names, n=1)
    raise ValueError(f"choose from {', '.join(names)}{other}" + (f"; perhaps {nearest[0]}" if nearest else ""))


def name_or_function(typed: Any, names: Sequence[str]) -> str:
    file, _, function = str(typed).rpartition(":")
    if file.endswith(".py") and function.isidentifier():
        return str(typed)
    return known_name(typed, names, ", or write file.py:function")


def bounds_of(typed: Any) -> tuple[float, ...]:
    """The numbers of `2`, `[0.5, 2]` or verl's `0.5_2.0`."""
    parts = typed if isinstance(typed, list | tuple) else re.split(r"[_,]", str(typed).strip("[]() "))
    try:
        bounds = tuple(float(str(part)) for part in parts)
    except ValueError:
        bounds = ()
    if len(bounds) not in (1, 2) or not all(0 <= bound < math.inf for bound in bounds):
        raise ValueError(f"{typed!r} is not a bound or [low, high], in finite numbers from 0")
    return bounds


def ratio_bounds(typed: Any) -> tuple[float, float]:
    """One number h means [1 / h, h]."""
    bounds = bounds_of(typed)
    low, high = bounds if len(bounds) == 2 else (1 / max(bounds[0], 1e-9), bounds[0])
    # This also catches `0.5_2`, which YAML reads as 0.52.
    if not low <= 1 <= high or low == high:
        raise ValueError(f"the bounds {typed!r} of a ratio must enclose 1, as [0.5, 2] does")
    return low, high


def mask_bounds(name: str, typed: Any) -> tuple[float, ...]:
    if name.endswith("k1"):
        return ratio_bounds(typed)
    if len(bounds := bounds_of(typed)) > 1 or not bounds[0]:
        raise ValueError(f"{name} takes one upper bound above 0")
    return bounds
